"""The column loop of every code that rounds one weight at a time: integer grids, sets of levels, small floats."""

import numpy as np
import torch
from torch import Tensor

from .base import Metric
from .feedback import Array, floats, pull_of, pulled
from .kernels import kernel
from .lanes import LANES, Lanes, aligned, copy_rows, if_less, inner, least, load, most, rint, splat, store
from .threads import in_parallel


def settle_columns(
    weights: Tensor, metric: Metric | None, levels: Tensor, scale: Tensor | None = None, zero: Tensor | None = None
) -> Tensor:
    """Indices [columns, rows] such that scale·(levels[index] − zero) is nearest to each column's target in turn.

    `levels` rise strictly. `scale` and `zero` are [groups, rows or 1], for equal groups of adjacent columns: one group
    for a scale a row, or one a column where groups are uneven or out of order. Indices are uint8, or int32 past 256
    levels. Ties go to the level an even number of places from the one nearest 0, as in floating point. Consecutive
    integers take a quicker way, which is GPTQ's for a whole `zero`: clamp(round_half_even(x / scale) + zero).
    """
    columns, rows = weights.shape
    scale = torch.ones(1, 1) if scale is None else scale
    zero = torch.zeros(1, 1) if zero is None else zero
    if columns % len(scale) or columns % len(zero):
        raise ValueError(f"{len(scale)} scales and {len(zero)} zero points do not divide {columns} columns evenly")
    values = floats(levels)
    integers = np.array_equal(values, np.rint(values[0]) + np.arange(len(values)))
    grid = values, _edges(values[:1] if integers else values), *(floats(x.expand(-1, rows)) for x in (scale, zero))
    indices = torch.empty(columns, rows, dtype=torch.uint8 if len(values) <= 256 else torch.int32)
    in_parallel(_settle, -(-rows // LANES), floats(weights), pull_of(metric), grid, indices.numpy())
    return indices


def _edges(levels: Array) -> Array:
    """The least number that rounds to each level after the first."""
    middles = (levels[:-1] + levels[1:]) / 2
    tie_goes_down = (np.arange(len(middles)) - np.abs(levels).argmin()) % 2 == 0
    return np.where(tie_goes_down, np.nextafter(middles, np.float32(np.inf)), middles)


@inner
def _nearest(x: Lanes, zero: Lanes, levels: Array, edges: Array) -> tuple[Lanes, Lanes]:
    """The index and the level nearest to x + zero. No edges means consecutive integers."""
    if not edges.size:
        whole = rint(zero)
        level = least(most(rint(x + (zero - whole)) + whole, levels[0]), levels[-1])
        return level - levels[0], level
    x, index, level = x + zero, splat(0.0), splat(levels[0])
    for i in range(len(edges)):
        index, level = if_less(x, edges[i], index, i + 1), if_less(x, edges[i], level, levels[i + 1])
    return index, level


@kernel("rounding to levels", error_model="numpy")
def _settle(first: int, last: int, weights: Array, pull: Array, grid: tuple[Array, ...], indices: Array) -> None:
    """Fill `indices` for tiles of rows `first` to `last`."""
    levels, edges, scales, zeros = grid
    columns, rows = weights.shape
    tile, found = aligned(columns), aligned(columns)  # in the tile, each column's miss replaces its weight
    tile_scales, tile_zeros = aligned(len(scales)), aligned(len(zeros))
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, rows - row)
        copy_rows(weights, row, tile, 0, count)
        copy_rows(scales, row, tile_scales, 0, count)
        copy_rows(zeros, row, tile_zeros, 0, count)
        for j in range(columns):
            scale, zero = load(tile_scales, j * len(scales) // columns), load(tile_zeros, j * len(zeros) // columns)
            target = pulled(load(tile, j), j, tile, pull, 0, j)
            index, level = _nearest(target / scale, zero, levels, edges)
            store(found, j, index)
            store(tile, j, target - scale * (level - zero))
        copy_rows(found, 0, indices, row, count)
