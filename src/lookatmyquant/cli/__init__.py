"""The `lamq` command: argument parsing and display. Each verb is the API function of the same name."""

import os
import signal
import sys
from collections.abc import Sequence

import lookatmyquant

from ..errors import InputError
from .parser import make_parser

# torch reads these as it loads. Its idle threads soon yield to the encoders', and large tensors take fewer page faults.
TORCH_DEFAULTS = {"GOMP_SPINCOUNT": "5000", "THP_MEM_ALLOC_ENABLE": "1"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(arguments))
    verb, as_json = options.pop("verb"), options.pop("json", False)
    for name, value in TORCH_DEFAULTS.items():
        os.environ.setdefault(name, value)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill, like Ctrl-C, removes partial files

    from .. import progress
    from .display import printable, show

    try:
        with progress.shown():
            result = getattr(lookatmyquant, verb)(**options)
        show(result, options.get("output"), as_json)
    except InputError as error:
        print(f"lamq: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("lamq: interrupted; no file was changed.", file=sys.stderr)
        return 130
    return 0
