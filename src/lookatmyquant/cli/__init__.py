"""The `lamq` command: argument parsing and display. Each verb is the API function of the same name."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import lookatmyquant

from ..errors import InputError
from .stopping import stoppable
from .streams import Expendable, OutputError, discard, printing, terminal_options

# torch reads these as it loads. Its idle threads soon yield to the encoders', and large tensors take fewer page faults.
TORCH_DEFAULTS = {"GOMP_SPINCOUNT": "5000", "THP_MEM_ALLOC_ENABLE": "1"}


def main(arguments: Sequence[str] | None = None) -> int:
    with redirect_stderr(Expendable(sys.stderr)):
        try:
            with stoppable():
                _run(**_options(arguments))
        except InputError as error:
            from .display import printable

            print(f"lamq: {printable(str(error))}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("lamq: interrupted. No unfinished file was left.", file=sys.stderr)
            return 130
        except OutputError as error:
            discard(sys.stdout)
            if not isinstance(error.__cause__, BrokenPipeError):  # a reader such as `head` has seen enough
                print(f"lamq: Cannot print the result: {error}.", file=sys.stderr)
                return 1
    return 0


def _options(arguments: Sequence[str] | None) -> dict[str, Any]:
    from .parser import make_parser

    with printing():  # the help
        options = vars((parser := make_parser()).parse_args(arguments))
    if options["verb"] == "measure" and not options.keys() & {"output", "imatrix"}:
        parser.error("measure needs -o PROFILE, --imatrix FILE.gguf, or both")
    if options["verb"] == "plan" and not options.keys() & {"output", "overrides"}:
        parser.error("plan needs -o PLAN, --overrides FILE, or both")
    return options


def _run(verb: str, json: bool = False, **options: Any) -> None:
    for name, value in TORCH_DEFAULTS.items():
        os.environ.setdefault(name, value)
    atexit.register(gc.freeze)  # or Python spends a second on leaving, collecting torch's and transformers' modules

    from .. import progress
    from ..api.replies import Conversation
    from .display import show

    result, talk = None, Conversation(replies=[])
    options |= terminal_options(verb, json) | ({"replied": talk.replies.append} if verb == "chat" and json else {})
    try:
        with progress.shown():
            result = getattr(lookatmyquant, verb)(**options)
    finally:
        if result or talk.replies:  # a chat that ends in an error, or by Ctrl-C, has still said these
            with printing():
                show(result or talk, options.get("output"), json)
