"""The `lamq` command: argument parsing and display. Each verb is the API function of the same name."""

import os
import signal
import sys
from collections.abc import Sequence

import lookatmyquant

from ..errors import InputError
from .parser import make_parser
from .streams import OutputError, printing, terminal_options

# torch reads these as it loads. Its idle threads soon yield to the encoders', and large tensors take fewer page faults.
TORCH_DEFAULTS = {"GOMP_SPINCOUNT": "5000", "THP_MEM_ALLOC_ENABLE": "1"}
# Where the system has them, these act as Ctrl-C does and leave no partial file.
STOPS = ("SIGTERM", "SIGHUP", "SIGBREAK")


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars((parser := make_parser()).parse_args(arguments))
    verb, as_json = options.pop("verb"), options.pop("json", False)
    if verb == "measure" and not options.keys() & {"output", "imatrix"}:
        parser.error("measure needs -o PROFILE, --imatrix FILE.gguf, or both")
    if verb == "plan" and not options.keys() & {"output", "overrides"}:
        parser.error("plan needs -o PLAN, --overrides FILE, or both")
    for name, value in TORCH_DEFAULTS.items():
        os.environ.setdefault(name, value)
    for stop in signal.Signals:
        if stop.name in STOPS and signal.getsignal(stop) == signal.SIG_DFL:  # under nohup, a hangup stays ignored
            signal.signal(stop, signal.default_int_handler)

    from .. import progress
    from .display import printable, show

    try:
        with progress.shown():
            result = getattr(lookatmyquant, verb)(**options, **terminal_options(verb, as_json))
        with printing():
            show(result, options.get("output"), as_json)
    except InputError as error:
        print(f"lamq: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("lamq: interrupted; no file was changed.", file=sys.stderr)
        return 130
    except OutputError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at exit
        if not isinstance(error.__cause__, BrokenPipeError):  # a reader such as `head` has seen enough
            print(f"lamq: Cannot print the result: {error}.", file=sys.stderr)
            return 1
    return 0
