"""The kernel behind ggml's grid types: value = unit·multiple·level, with an odd multiple for each group.

Each candidate unit is judged by really settling the block, and each candidate multiple by really settling the group.
Errors are fed forward from run to run. Inside a run they are counted, but the choice of a point ignores them.
"""

from typing import NamedTuple

import numpy as np

from .codebook import RUN, Codebook, Search, keep, nearest_run, new_search
from .feedback import close_block, open_block, pulled
from .kernels import kernel
from .lanes import (
    HALF_MIN,
    LANES,
    Lanes,
    aligned,
    copy_rows,
    half,
    if_less,
    inner,
    least,
    load,
    most,
    part,
    rint,
    root,
    splat,
    store,
)

Array = np.ndarray

BLOCK = 256
FINITE = 3e38  # a cost that overflows is held here, so that the first candidate is always taken


class Scaling(NamedTuple):
    """A type's scales, and which to try."""

    group: int  # columns that share a multiple
    top: int  # the largest multiple
    step: float  # the unit is a float16 times this
    typical: float  # the ratio of a group's 4-norm to its best scale
    stretches: Array  # for each candidate unit: its top multiple, over the largest scale that a group wants
    counts: Array  # for each candidate unit: the multiples to try for a group


class Tile(NamedTuple):
    """64 rows of the columns being settled. Unless said, arrays are [columns, LANES]."""

    pull: Array  # [columns, columns]: feedback transposed; empty for none
    cost: Array  # [columns]
    targets: Array  # as the block opens; for earlier blocks, their misses
    aims: Array  # targets as the group opens
    trial_levels: Array  # under one multiple
    trial_misses: Array
    levels: Array  # under one unit
    misses: Array
    multiples: Array  # [groups, LANES]
    wanted: Array  # [groups, LANES]: the scale around which to search


@inner
def _settle_group(tile: Tile, search: Search, book: Codebook, start: int, stop: int, scale: Lanes, shift: int) -> Lanes:
    """Leaves the trial's levels and misses in the tile. Returns the cost."""
    total = splat(0.0)
    for run in range(start, stop, RUN):
        for j in range(run, run + RUN):
            store(search.targets, j - run, pulled(load(tile.aims, j), j, tile.trial_misses, tile.pull, start, run))
        nearest_run(search, book, tile.cost[run:], scale, splat(shift))
        for j in range(run, run + RUN):
            level = load(search.levels, j - run)
            miss = pulled(load(search.targets, j - run), j, tile.trial_misses, tile.pull, run, j) - level * scale
            store(tile.trial_levels, j, level)
            store(tile.trial_misses, j, miss)
            total += miss * miss * tile.cost[j]
    return least(total, FINITE)


@inner
def _settle_block(
    tile: Tile, search: Search, book: Codebook, scaling: Scaling, first: int, unit: Lanes, count: int
) -> Lanes:
    """Leaves the levels, misses and multiples in the tile. Returns the cost."""
    total = splat(0.0)
    for start in range(first, first + BLOCK, scaling.group):
        stop, group = start + scaling.group, start // scaling.group
        for j in range(start, stop):
            store(tile.aims, j, pulled(load(tile.targets, j), j, tile.misses, tile.pull, first, start))
        centre = least(most(load(tile.wanted, group) / unit, 1.0), scaling.top)
        best, multiple = splat(np.inf), rint(centre * 0.5 - 0.5) * 2.0 + 1.0
        low = high = chosen = multiple
        for _ in range(count):
            for shift in range(1, -2 if book.shifted > RUN else 0, -2):
                cost = _settle_group(tile, search, book, start, stop, unit * multiple, shift)
                keep(cost, best, tile.trial_levels, tile.levels, start, stop)
                keep(cost, best, tile.trial_misses, tile.misses, start, stop)
                chosen, best = if_less(cost, best, multiple, chosen), least(cost, best)
            # The multiples tried so far are a range, which grows at the end nearer to the best of them.
            multiple = if_less(low + high, chosen * 1.5 + centre * 0.5, high + 2.0, low - 2.0)
            multiple = if_less(multiple, 1.0, high + 2.0, multiple)
            multiple = most(if_less(scaling.top, multiple, low - 2.0, multiple), 1.0)
            low, high = least(low, multiple), most(high, multiple)
        store(tile.multiples, group, chosen)
        total += best
    return least(total, FINITE)


@inner
def _guess(tile: Tile, scaling: Scaling, start: int) -> Lanes:
    """A group's scale from its weighted 4-norm, which heeds an outlier more than the root mean square does."""
    total, weight = splat(0.0), 0.0
    for j in range(start, start + scaling.group):
        square = load(tile.targets, j) * load(tile.targets, j)
        total, weight = total + square * square * tile.cost[j], weight + tile.cost[j]
    return root(root(total / weight)) / scaling.typical


@part
def _settle_tile(tile: Tile, search: Search, book: Codebook, scaling: Scaling, out: tuple[Array, Array, Array]) -> None:
    """`out` is the levels, the multiples and each block's float16."""
    levels, multiples, halves = out
    columns = len(tile.targets)
    for first in range(0, columns, BLOCK):
        last = first + BLOCK
        groups = first // scaling.group, last // scaling.group
        open_block(tile.targets, tile.pull, first, last)
        for group in range(groups[0], groups[1]):
            store(tile.wanted, group, _guess(tile, scaling, group * scaling.group))

        best, chosen = splat(np.inf), splat(0.0)
        for i in range(len(scaling.stretches)):
            peak = splat(0.0)
            for group in range(groups[0], groups[1]):
                peak = most(load(tile.wanted, group), peak)
            peak = peak / scaling.step
            stored = if_less(peak, HALF_MIN, 0.0, most(half(peak * scaling.stretches[i] / scaling.top), HALF_MIN))
            cost = _settle_block(tile, search, book, scaling, first, stored * scaling.step, scaling.counts[i])
            keep(cost, best, tile.levels, levels, first, last)
            keep(cost, best, tile.multiples, multiples, groups[0], groups[1])
            chosen, best = if_less(cost, best, stored, chosen), least(cost, best)
            for group in range(groups[0], groups[1]):
                store(tile.wanted, group, load(multiples, group) * chosen * scaling.step)
        store(halves, first // BLOCK, chosen)

        if tile.pull.size and last < columns:
            for j in range(first, last):
                store(tile.targets, j, load(tile.targets, j) - load(levels, j) * load(tile.wanted, j // scaling.group))
            close_block(tile.targets, tile.pull, first, last)


@kernel("the IQ1, IQ2 and IQ3 types")
def settle_vectors(
    first: int, last: int, problem: tuple[Array, ...], book: Codebook, scaling: Scaling, fields: tuple[Array, ...]
) -> None:
    """Fill the int8 levels and multiples and the float32 scales in `fields`, for tiles of rows `first` to `last`."""
    weights, pull, cost = problem
    n, groups = len(weights), len(weights) // scaling.group
    arrays = aligned(n), aligned(n), aligned(n), aligned(n), aligned(n), aligned(n), aligned(groups), aligned(groups)
    tile, search, out = Tile(pull, cost, *arrays), new_search(), (aligned(n), aligned(groups), aligned(n // BLOCK))
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, weights.shape[1] - row)
        copy_rows(weights, row, tile.targets, 0, count)
        _settle_tile(tile, search, book, scaling, out)
        copy_rows(out[0], 0, fields[0], row, count)
        copy_rows(out[1], 0, fields[1], row, count)
        copy_rows(out[2], 0, fields[2], row, count)


@part
def _improve_tile(search: Search, book: Codebook, h: Array, cost: Array, tiles: tuple[Array, Array, Array]) -> None:
    """A run's nearest point, if its columns were unrelated, is taken where it truly costs less."""
    moves, levels, scales = tiles
    for run in range(0, len(h), RUN):
        scale, level = load(scales, run * len(scales) // len(h)), load(levels, run)
        for j in range(run, run + RUN):
            store(moves, j, pulled(load(moves, j), j, moves, h, 0, run))
            store(search.targets, j - run, load(levels, j) * scale + load(moves, j) / h[j, j])
        nearest_run(search, book, cost[run:], scale, level - rint(level * 0.125) * 8.0)
        change = splat(0.0)
        for j in range(run, run + RUN):
            move = (load(search.levels, j - run) - load(levels, j)) * scale
            change += move * (move * h[j, j] - pulled(load(moves, j), j, moves, h, run, j) * 2.0)
            store(moves, j, move)
        for j in range(run, run + RUN):
            store(levels, j, if_less(change, 0.0, load(search.levels, j - run), load(levels, j)))
            store(moves, j, if_less(change, 0.0, load(moves, j), 0.0))


@kernel("descent in the IQ1, IQ2 and IQ3 types")
def improve_vectors(
    first: int, last: int, problem: tuple[Array, ...], book: Codebook, scales: Array, levels: Array
) -> None:
    """Move each run in turn to a better point, given all the others. See `BlockCode.improve`."""
    slopes, h, cost = problem
    search, tiles = new_search(), (aligned(len(h)), aligned(len(h)), aligned(len(scales)))
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, slopes.shape[1] - row)
        copy_rows(slopes, row, tiles[0], 0, count)
        copy_rows(levels, row, tiles[1], 0, count)
        copy_rows(scales, row, tiles[2], 0, count)
        _improve_tile(search, book, h, cost, tiles)
        copy_rows(tiles[0], 0, slopes, row, count)
        copy_rows(tiles[1], 0, levels, row, count)
