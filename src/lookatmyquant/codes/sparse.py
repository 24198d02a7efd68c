"""Sparse masks: the weights whose loss costs least become zero, and the rest stay as floats."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import Fields, Metric
from .feedback import Array, floats, open_block, pull_of, pulled
from .float_formats import WideFloat
from .kernels import kernel
from .lanes import LANES, aligned, copy_rows, if_less, inner, load, magnitude, splat, store
from .packing import pack_bits, packed_size, unpack_bits
from .threads import in_parallel


@dataclass(frozen=True)
class Sparse:
    """Field: `values`, zeros included. Stored as one bit for each weight, then those that are not zero."""

    survivors: WideFloat
    share: float = 0.0  # to remove, of all that is settled at once,
    by_row: bool = False  # or of each of its rows;
    removed: int = 0  # or else this many of every `block` adjacent columns
    block: int = 1

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        roots = metric.cost.sqrt() if metric else torch.ones(len(weights))
        kept = torch.ones(weights.shape) if self.removed else self._kept(weights.abs() * roots[:, None]).float()
        problem = floats(weights), pull_of(metric), floats(roots), self.removed, self.block
        values = floats(kept)
        in_parallel(_settle, -(-weights.shape[1] // LANES), *problem, values)
        return self.survivors.settle(torch.from_numpy(values), None)

    def _kept(self, scores: Tensor) -> Tensor:
        if self.by_row:
            lowest = scores.T.argsort(dim=1, stable=True)[:, : int(len(scores) * self.share)]
            return torch.ones(scores.shape, dtype=torch.bool).scatter_(0, lowest.T, False)
        place = int(scores.numel() * self.share)
        return scores > float(np.partition(floats(scores), place, axis=None)[place])

    def decode(self, fields: Fields) -> Tensor:
        return fields["values"].float()

    def stored_bytes(self, fields: Fields) -> int:
        values = fields["values"]
        return packed_size(values.numel(), 1) + int(values.count_nonzero()) * values.element_size()

    def pack(self, fields: Fields) -> np.ndarray:
        values = fields["values"].T.flatten()
        mask = values != 0
        return np.concatenate([pack_bits(mask.numpy(), 1), self.survivors.pack({"values": values[mask, None]})])

    def unpack(self, data: np.ndarray, columns: int, rows: int) -> Tensor:
        bits, rest = np.split(data, [packed_size(columns * rows, 1)])
        mask = torch.from_numpy(unpack_bits(bits, columns * rows, 1)).bool().view(rows, columns)
        return torch.zeros(rows, columns).masked_scatter_(mask, self.survivors.unpack(rest, int(mask.sum()), 1)).T


@inner
def _choose(tile: Array, roots: Array, start: int, stop: int, removed: int, kept: Array) -> None:
    """Mark as kept all but the `removed` lowest scores of a run. On a tie the earlier column goes."""
    for j in range(start, stop):
        score, lower = magnitude(load(tile, j)) * roots[j], splat(0.0)
        for k in range(start, stop):
            other = magnitude(load(tile, k)) * roots[k]
            lower += if_less(score, other, 0.0, 1.0) if k < j else if_less(other, score, 1.0, 0.0)
        store(kept, j, if_less(lower, removed, 0.0, 1.0))


@kernel("sparse masks", error_model="numpy")
def _settle(
    first: int, last: int, weights: Array, pull: Array, roots: Array, removed: int, run: int, values: Array
) -> None:
    """For tiles of rows `first` to `last`, turn `values` from a mask of ones and zeros into the survivors."""
    columns, rows = weights.shape
    tile, kept = aligned(columns), aligned(columns)
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, rows - row)
        copy_rows(weights, row, tile, 0, count)
        copy_rows(values, row, kept, 0, count)
        for start in range(0, columns, run):
            open_block(tile, pull, start, start + run)
            if removed:
                _choose(tile, roots, start, start + run, removed, kept)
            for j in range(start, start + run):
                target, keep = pulled(load(tile, j), j, tile, pull, start, j), load(kept, j)
                store(kept, j, if_less(0.0, keep, target, 0.0))
                store(tile, j, if_less(0.0, keep, 0.0, target))
        copy_rows(kept, 0, values, row, count)
