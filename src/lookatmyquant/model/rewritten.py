"""A checkpoint's weights as a program has rewritten them so far. Those that have changed are kept on disk."""

from collections.abc import Iterable, Mapping
from itertools import count, pairwise

import torch
from torch import Tensor

from ..machine.journal import Journal
from .shortcuts import neutral
from .source import Source
from .stored import Rows, indices, row_blocks


class Rewritten:
    def __init__(self, source: Source, shapes: Mapping[str, tuple[int, ...]], journal: Journal) -> None:
        """`shapes` are the source's, with any that `add_shortcuts` adds."""
        self.source, self.shapes = source, dict(shapes)
        self._journal, self._versions = journal, count()
        self._kept: dict[str, tuple[str, list[int]]] = {}  # a series, and the rows at which its records start and end

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        if name not in self._kept:
            added = None if name in self.source.shapes else neutral(name, self.source.config)
            return self.source.tensor(name, rows) if added is None else added[slice(None) if rows is None else rows]
        series, ends = self._kept[name]
        chosen = torch.from_numpy(indices(ends[-1], rows))
        values = torch.empty(len(chosen), *self.shapes[name][1:])
        for record, (start, end) in enumerate(pairwise(ends)):
            if (inside := (chosen >= start) & (chosen < end)).any():
                values[inside] = self._journal.get(series, record)[chosen[inside] - start]
        return values

    def put(self, name: str, blocks: Iterable[Tensor]) -> None:
        """Replace a weight by these blocks of rows, of any shape. Until the last is taken, the old one can be read."""
        series, ends = f"rewritten{next(self._versions)}", [0]
        for block in blocks:
            for rows in row_blocks(block.shape):
                self._journal.put(series, len(ends) - 1, block[rows])
                ends.append(ends[-1] + rows.stop - rows.start)
        self._journal.finish(series, drop=self._kept.get(name, ())[:1])
        self._kept[name], self.shapes[name] = (series, ends), (ends[-1], *block.shape[1:])
