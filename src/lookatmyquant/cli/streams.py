"""Standard input and output, while a model writes and afterwards."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from ..errors import InputError


class OutputError(Exception):
    """Standard output is closed or full."""


class Expendable:
    """Standard error. Hours of work do not end because its reader has gone, or its disk is full."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError:
            discard(self._stream)
        return len(text)


def discard(stream: TextIO) -> None:
    """What it still holds, which Python would flush again at exit, and all that follows."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def printing() -> Iterator[None]:
    sys.stdout = sys.stdout or open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115 (it may be closed)
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        raise OutputError(error.strerror) from error


def terminal_options(verb: str, as_json: bool) -> dict[str, Any]:
    """The arguments that join a verb to standard input and output."""
    options: dict[str, Any] = {"stream": write} if verb in ("generate", "chat") and not as_json else {}
    return options | {"messages": messages(not as_json)} if verb == "chat" else options


def write(text: str) -> None:
    """A model's text cannot drive the terminal."""
    from ..progress import SPELLED_OUT

    with printing():
        print(encodable(text.translate(SPELLED_OUT)), end="")


def encodable(text: str) -> str:
    """With what standard output's encoding lacks spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def messages(streamed: bool) -> Iterator[str]:
    """Each line of standard input that is not blank. A file or a pipe is UTF-8, as other text is, in any locale."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", newline=None)
    while sys.stdin:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise InputError(f"Standard input is not {sys.stdin.encoding} text. Convert it.") from None
        if not line:
            return
        if message := line.lstrip("\ufeff").strip():
            yield message
            if streamed:
                write("\n")
