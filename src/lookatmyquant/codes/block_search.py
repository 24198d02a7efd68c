"""The kernel behind ggml's scalar types: value = scale·level + offset, with one scale and offset a group.

Each candidate scale is judged by really settling the group with error feedback, because feedback changes which
way later weights round. Rows are independent, so 64 of them run in the lanes of one vector.
"""

from typing import Any, NamedTuple

import numpy as np
from gguf.quants import IQ4_NL

from .feedback import pulled
from .kernels import kernel
from .lanes import (
    LANES,
    Lanes,
    aligned,
    binade,
    copy_rows,
    half,
    if_less,
    inner,
    least,
    load,
    magnitude,
    most,
    part,
    rint,
    splat,
    store,
)

Array = np.ndarray
Problem = tuple[Array, Array, Array]  # weights [columns, rows], and a Tile's pull and cost

_CURVE = tuple(float(level) for level in IQ4_NL.kvalues)


class Shape(NamedTuple):
    """A block type's arithmetic."""

    block: int  # columns that share a float16 scale and offset
    group: int  # columns that share an integer multiple of them; equal to `block` where there is none
    low: int  # lowest and highest level
    high: int
    curved: bool = False  # IQ4's uneven levels instead of every integer
    offset: bool = False
    multiples: tuple[int, int] = (1, 1)  # range of the groups' integers
    floating: bool = False  # MXFP4: levels have two significant bits, and the scale is a power of two


@inner
def _level(x: Lanes, shape: Shape) -> Lanes:
    if shape.floating:
        quantum = most(binade(x) * 0.5, 1.0)
        return least(most(rint(x / quantum) * quantum, shape.low), shape.high)
    if not shape.curved:
        return rint(least(most(x, shape.low), shape.high))
    level = splat(_CURVE[0])
    for i in range(1, len(_CURVE)):
        level = if_less(x, (_CURVE[i - 1] + _CURVE[i]) / 2, level, _CURVE[i])
    return level


@inner
def _storable(x: Lanes, unit: Lanes, shape: Shape) -> Lanes:
    """The nearest scale or offset that a group can store: a float16, or a multiple of its block's `unit`.

    A power of two is rounded down instead.
    """
    if shape.floating:
        return least(most(binade(x), 2.0**-126), 2.0**124)
    if shape.group == shape.block:
        return half(x)
    return rint(least(most(x / unit, shape.multiples[0]), shape.multiples[1])) * unit


class Tile(NamedTuple):
    """64 rows of the columns being settled."""

    targets: Array  # [columns, LANES]
    misses: Array  # [group, LANES]
    levels: Array  # [group, LANES]
    pull: Array  # [columns, columns]: feedback transposed; empty for none
    cost: Array  # [columns]


@inner
def _moved_pair(tile: Tile, j: int, start: int, count: int) -> Any:
    """Targets j and j + 1 after the first `count` misses of the group at `start`. Two keep the processor busy."""
    x, y = load(tile.targets, j), load(tile.targets, j + 1)
    if tile.pull.size:
        first, second = tile.pull[j, start:], tile.pull[j + 1, start:]
        for k in range(count):
            miss = load(tile.misses, k)
            x, y = x - miss * first[k], y - miss * second[k]
    return x, y


@inner
def _round(tile: Tile, j: int, x: Lanes, scale: Lanes, inverse: Lanes, shape: Shape) -> Lanes:
    level = _level(x * inverse, shape)
    miss = x - level * scale
    store(tile.levels, j, level)
    store(tile.misses, j, miss)
    return miss


@inner
def _settle_group(tile: Tile, start: int, scale: Lanes, offset: Lanes, shape: Shape) -> Lanes:
    """Round a group's columns in turn, leaving their levels and misses in the tile. Returns the cost."""
    inverse, total = 1.0 / scale, splat(0.0)
    for j in range(0, shape.group, 2):
        x, y = _moved_pair(tile, start + j, start, j)
        x = _round(tile, j, x - offset, scale, inverse, shape)
        between = tile.pull[start + j + 1, start + j] if tile.pull.size else np.float32(0)
        y = _round(tile, j + 1, y - offset - x * between, scale, inverse, shape)
        total += x * x * tile.cost[start + j] + y * y * tile.cost[start + j + 1]
    return total


@inner
def _search(tile: Tile, start: int, unit: Lanes, offset_unit: Lanes, tries: Array, shape: Shape, stored: bool) -> Any:
    """A group's best scale and offset among `tries`, as they can be stored or else unrounded."""
    bottom = top = load(tile.targets, start)
    for j in range(1, shape.group):
        bottom, top = least(bottom, load(tile.targets, start + j)), most(top, load(tile.targets, start + j))
    if not shape.offset:
        bottom, top = splat(0.0), if_less(magnitude(top), magnitude(bottom), bottom, top)
    elif shape.group < shape.block:
        bottom = least(bottom, 0.0)  # a block's offsets all have one sign

    best, best_scale, best_offset = splat(np.inf), splat(0.0), splat(0.0)
    best_low, best_high = splat(0.0), splat(0.0)
    for i in range(len(tries)):
        # The levels at which `bottom` and `top` land: given outright, or as a step from the best so far.
        low, high = best_low * tries[i, 2] + tries[i, 0], best_high * tries[i, 2] + tries[i, 1]
        scale = (top - bottom) / (high - low)
        scale = _storable(scale, unit, shape) if stored else scale
        offset = splat(0.0)
        if shape.offset:
            offset = (top + bottom - (high + low) * scale) * 0.5
            offset = _storable(offset, offset_unit, shape) if stored else offset
        total = _settle_group(tile, start, scale, offset, shape)
        best_scale, best_offset = if_less(total, best, scale, best_scale), if_less(total, best, offset, best_offset)
        best_low, best_high = if_less(total, best, low, best_low), if_less(total, best, high, best_high)
        best = least(total, best)
    return best_scale, best_offset


@inner
def _units(tile: Tile, start: int, tries: Array, shape: Shape) -> Any:
    """A block's float16 scale and offset, such that its most demanding groups get the largest multiple."""
    peak, deepest = splat(0.0), splat(0.0)
    for group in range(start, start + shape.block, shape.group):
        scale, offset = _search(tile, group, peak, peak, tries, shape, False)
        peak, deepest = if_less(magnitude(peak), magnitude(scale), scale, peak), least(deepest, offset)
    largest = shape.multiples[0] if shape.multiples[0] < 0 else shape.multiples[1]
    return _half_outward(peak / largest), _half_outward(deepest / largest)


@inner
def _half_outward(x: Lanes) -> Lanes:
    """A float16 that is not nearer zero than x by more than rounding, even where x is too small for one."""
    return half(x + if_less(x, 0.0, -(2.0**-25), 2.0**-25))


@part
def _settle_tile(tile: Tile, shape: Shape, rough: Array, tries: Array, out: Array) -> None:
    """Leaves the levels in place of the targets. `out` is [groups, 4, LANES]: scale, offset and their units."""
    columns = len(tile.targets)
    unit = offset_unit = splat(0.0)
    for start in range(0, columns, shape.group):
        if shape.group < shape.block and start % shape.block == 0:
            unit, offset_unit = _units(tile, start, rough, shape)
        scale, offset = _search(tile, start, unit, offset_unit, tries, shape, True)
        _settle_group(tile, start, scale, offset, shape)
        for j in range(shape.group):
            store(tile.targets, start + j, load(tile.levels, j))
        for j in range(start + shape.group, columns if tile.pull.size else 0, 2):
            x, y = _moved_pair(tile, j, start, shape.group)
            store(tile.targets, j, x)
            store(tile.targets, j + 1, y)
        row = start // shape.group * 4
        store(out, row, scale)
        store(out, row + 1, offset)
        store(out, row + 2, unit)
        store(out, row + 3, offset_unit)


@kernel("ggml's block types")
def settle_blocks(
    first: int, last: int, problem: Problem, shape: Shape, rough: Array, tries: Array, levels: Array, scales: Array
) -> None:
    """Fill int8 `levels` [columns, rows] and `scales` [groups · 4, rows], for tiles of rows `first` to `last`."""
    weights, pull, cost = problem
    tile = Tile(aligned(len(weights)), aligned(shape.group), aligned(shape.group), pull, cost)
    out = aligned(len(scales))
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, weights.shape[1] - row)
        copy_rows(weights, row, tile.targets, 0, count)
        _settle_tile(tile, shape, rough, tries, out)
        copy_rows(tile.targets, 0, levels, row, count)
        copy_rows(out, 0, scales, row, count)


@kernel("descent in block types", error_model="numpy")
def improve_blocks(first: int, last: int, slopes: Array, h: Array, shape: Shape, scales: Array, levels: Array) -> None:
    """Move each level in turn to its best value, given all the others. See `BlockCode.improve`."""
    moves, found, units = aligned(len(h)), aligned(len(h)), aligned(len(scales))
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, slopes.shape[1] - row)
        copy_rows(slopes, row, moves, 0, count)
        copy_rows(levels, row, found, 0, count)
        copy_rows(scales, row, units, 0, count)
        for j in range(len(h)):
            scale, old = load(units, j // shape.group), load(found, j)
            step = pulled(load(moves, j), j, moves, h, 0, j) / (scale * h[j, j])
            new = if_less(magnitude(step), np.inf, _level(old + step, shape), old)
            store(found, j, new)
            store(moves, j, (new - old) * scale)
        copy_rows(found, 0, levels, row, count)
        copy_rows(moves, 0, slopes, row, count)
