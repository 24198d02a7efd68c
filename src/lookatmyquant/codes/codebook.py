"""The nearest point of one of ggml's grids of 4 or 8 weights, for 64 rows at once.

The search is exhaustive, under a cost for each column. A point's cost is the sum of its two halves' costs, and a half
has at most 81 values. So each half gets a table, and the points that share a first half cost one minimum each.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from .lanes import (
    Lanes,
    aligned,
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
    tag_of,
    tagged,
)

Array = np.ndarray

UNSIGNED, FREE, EVEN = range(3)  # signs are part of the points; or stored; or stored, with an even number negative
RUN = 8  # columns that are searched together: one point, or two whose signs share a parity
HALVES = 81
FAR = 1e4  # targets are held within this many levels, so that costs stay finite


class Codebook(NamedTuple):
    """Each half of a point is a number, whose digits in base len(values) pick its values."""

    values: Array  # float32
    width: int  # columns in a point
    starts: Array  # the points with first half a are starts[a] to starts[a + 1]
    seconds: Array  # each point's second half
    signs: int
    shifted: int  # columns whose values all move up by one, or all down by one; or 0


class Search(NamedTuple):
    """Room to search one run."""

    targets: Array  # [RUN, LANES]
    levels: Array  # [RUN, LANES]: the result
    trial: Array  # [RUN, LANES]
    leaves: Array  # [2 · values, LANES]: one column's cost at each value, with the nearer sign and then the other
    plain: Array  # [2 · HALVES, LANES]: each first half's cost, then each second half's
    flipped: Array  # the same, with the one sign changed that costs least


@njit
def new_search() -> Search:
    return Search(aligned(RUN), aligned(RUN), aligned(RUN), aligned(16), aligned(2 * HALVES), aligned(2 * HALVES))


@inner
def keep(cost: Lanes, best: Lanes, source: Array, target: Array, start: int, stop: int) -> None:
    """Copy rows `start` to `stop` in the lanes where `cost` is below `best`."""
    for j in range(start, stop):
        store(target, j, if_less(cost, best, load(source, j), load(target, j)))


@inner
def _target(search: Search, j: int, inverse: Lanes) -> Lanes:
    return least(most(load(search.targets, j) * inverse, -FAR), FAR)


@inner
def _extend(search: Search, base: int, size: int, count: int, even: bool) -> None:
    """Append a digit to a table of `size` entries, in place, for the column whose costs are in the leaves."""
    for old in range(size - 1, -1, -1):
        plain, flipped = load(search.plain, base + old), load(search.flipped, base + old * even)
        for digit in range(count):
            new, leaf = old * count + digit, load(search.leaves, digit)
            store(search.plain, base + new, tagged(plain + leaf, new))
            if even:
                cost = least(flipped + leaf, plain + load(search.leaves, count + digit))
                store(search.flipped, base + new, tagged(cost, new))


@inner
def _best_halves(search: Search, book: Codebook) -> Any:
    """The least cost of any point, and its halves as tags."""
    best, first, second = splat(np.inf), splat(0.0), splat(0.0)
    for a in range(len(book.starts) - 1):
        left, right, other = load(search.plain, a), splat(np.inf), splat(np.inf)
        points = range(np.uint64(book.starts[a]), np.uint64(book.starts[a + 1]))
        if book.signs == EVEN:
            for i in points:
                right = least(right, load(search.plain, HALVES + book.seconds[i]))
                other = least(other, load(search.flipped, HALVES + book.seconds[i]))
            one, two = load(search.flipped, a) + right, left + other
            cost, right = least(one, two), if_less(one, two, right, other)
        else:
            for i in points:
                right = least(right, load(search.plain, HALVES + book.seconds[i]))
            cost = left + right
        first, second = if_less(cost, best, left, first), if_less(cost, best, right, second)
        best = least(cost, best)
    return best, tag_of(first), tag_of(second)


@inner
def _nearest_point(
    search: Search, book: Codebook, start: int, costs: Array, inverse: Lanes, shift: Lanes, parity: int
) -> Lanes:
    """Fill one point's columns of the trial, and return their cost. Even signs get this parity instead."""
    count, span, even = len(book.values), book.width // 2, book.signs == EVEN
    wrong = splat(parity)  # 1 where the nearer signs have the wrong parity
    for j in range(start, start + book.width * even):
        wrong = if_less(_target(search, j, inverse), 0.0, 1.0 - wrong, wrong)

    for side in range(2):
        store(search.plain, side * HALVES, splat(1e-20))  # a tag on zero would be a slow, subnormal number
        store(search.flipped, side * HALVES, splat(1e30))
        size = 1
        for j in range(start + side * span, start + (side + 1) * span):
            x = _target(search, j, inverse)
            x = x - shift if book.signs == UNSIGNED else magnitude(x)
            for digit in range(count):
                near, far = x - book.values[digit], x + (wrong * 2.0 - 1.0) * book.values[digit]
                store(search.leaves, digit, near * near * costs[j])
                store(search.leaves, count + digit, far * far * costs[j])
            _extend(search, side * HALVES, size, count, even)
            size *= count
    total, first, number = _best_halves(search, book)

    cheapest, where = splat(np.inf), splat(0.0)
    for j in range(start + book.width - 1, start - 1, -1):
        number = first if j == start + span - 1 else number
        rest = rint((number - (count - 1) / 2) * (1 / count))
        digit, number, level = number - rest * count, rest, splat(book.values[0])
        for i in range(1, count):
            level = if_less(digit, i, level, book.values[i])
        x = _target(search, j, inverse)
        level = level + shift if book.signs == UNSIGNED else if_less(x, 0.0, 0.0 - level, level)
        store(search.trial, j, level)
        price = x * level * costs[j]
        where, cheapest = if_less(price, cheapest, j, where), least(price, cheapest)
    for j in range(start, start + book.width * even):
        store(search.trial, j, load(search.trial, j) * if_less(magnitude(where - j), wrong, -1.0, 1.0))
    return total


@part
def nearest_run(search: Search, book: Codebook, costs: Array, scale: Lanes, shift: Lanes) -> None:
    """Set the levels for which Σ costs·(targets − scale·levels)² is least. Costs are from 10⁻¹² to 1.

    `shift` is ±1 where it is shared with other runs, and otherwise has no effect.
    """
    best, inverse = splat(np.inf), 1.0 / scale
    # A run may choose its own shift; and two points have even signs if both are even or both are odd.
    for choice in range(2 if book.shifted == RUN or (book.signs == EVEN and book.width < RUN) else 1):
        shift = splat(1 - 2 * choice) if book.shifted == RUN else shift
        total = splat(0.0)
        for start in range(0, RUN, book.width):
            total += _nearest_point(search, book, start, costs, inverse, shift, choice * (book.signs == EVEN))
        keep(total, best, search.trial, search.levels, 0, RUN)
        best = least(total, best)
