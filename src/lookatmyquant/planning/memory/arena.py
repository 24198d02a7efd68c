"""The room that a graph's intermediate tensors take in one buffer. Gaps count, so the order of allocation matters."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..layout import padded


@dataclass(frozen=True, eq=False)
class Node:
    size: int
    reads: Sequence["Node"] = ()
    in_place: bool = False  # takes the room of the first that it reads, if that is as large and has no other reader


def extent(nodes: Sequence[Node], kept: Iterable[Node] = ()) -> int:
    """As ggml lays them out: each takes the smallest gap that holds it, until its last reader has run."""
    readers = Counter([*kept, *(read for node in nodes for read in node.reads)])
    offsets: dict[Node, int] = {}
    gaps: list[tuple[int, int]] = [(0, 2**62)]  # starts and ends, in order
    most = 0
    for node in nodes:
        if node.in_place and readers[first := node.reads[0]] == 1 and first.size == node.size:
            offsets[node] = offsets.pop(first)
        elif size := padded(node.size):
            _, at = min((end - start, -i) for i, (start, end) in enumerate(gaps) if end - start >= size)
            start, end = gaps[-at]
            gaps[-at : 1 - at] = [(start + size, end)] * (start + size < end)
            offsets[node], most = start, max(most, start + size)
        for read in node.reads:
            readers[read] -= 1
            if not readers[read] and read in offsets:
                _free(gaps, offsets[read], offsets[read] + padded(read.size))
    return most


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        start = gaps.pop(at := at - 1)[0]
    gaps.insert(at, (start, end))
