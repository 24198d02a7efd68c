"""What a result shows to people, as plain values. The command line escapes them and lays them out."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable


def command_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


class Grid(NamedTuple):
    headings: Sequence[str]
    rows: Iterable[Sequence[object]]
    names: int = 1  # the first columns are text, and the rest are figures


@runtime_checkable
class Summarised(Protocol):
    def summary(self) -> Iterable[str | Grid]:
        """Lines and tables."""
