"""What a result shows to people, as plain values. The command line escapes them and lays them out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable


class Grid(NamedTuple):
    headings: Sequence[str]
    rows: Iterable[Sequence[object]]
    names: int = 1  # the first columns are text, and the rest are figures


@runtime_checkable
class Summarised(Protocol):
    def summary(self) -> Iterable[str | Grid]:
        """Lines and tables."""
