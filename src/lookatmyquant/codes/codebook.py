"""The nearest point of one of ggml's grids of 4 or 8 weights, for 64 rows at once.

The search is exhaustive, under a cost for each column. A point's cost is the sum of its two halves' costs, and a half
has at most 81 values. So the halves' costs are tabled, and the points that share a first half take one minimum each.
"""

from typing import NamedTuple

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
HALVES, FOUND = 81, 6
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
    plain: Array  # [2 · HALVES, LANES]: each second half's cost; then each first half's, but for its last column
    flipped: Array  # the same, with the one sign changed that costs least
    found: Array  # [2 · FOUND, LANES]: for each point of the run, the best (cost, first, second), plain then flipped


@njit
def new_search() -> Search:
    tables = aligned(16), aligned(2 * HALVES), aligned(2 * HALVES), aligned(2 * FOUND)
    return Search(aligned(RUN), aligned(RUN), aligned(RUN), *tables)


@inner
def keep(cost: Lanes, best: Lanes, source: Array, target: Array, start: int, stop: int) -> None:
    """Copy rows `start` to `stop` in the lanes where `cost` is below `best`."""
    for j in range(start, stop):
        store(target, j, if_less(cost, best, load(source, j), load(target, j)))


@inner
def _target(search: Search, j: int, inverse: Lanes) -> Lanes:
    return least(most(load(search.targets, j) * inverse, -FAR), FAR)


@inner
def _set_leaves(search: Search, book: Codebook, x: Lanes, cost: float) -> None:
    for digit in range(len(book.values)):
        near, far = x - book.values[digit], x + book.values[digit]
        store(search.leaves, digit, near * near * cost)
        if book.signs == EVEN:
            store(search.leaves, len(book.values) + digit, far * far * cost)


@inner
def _flipped(search: Search, old: int, digit: int, count: int) -> Lanes:
    """The cost of a table's entry followed by a digit, with a sign changed in one or the other."""
    before = load(search.flipped, old) + load(search.leaves, digit)
    return least(before, load(search.plain, old) + load(search.leaves, count + digit))


@inner
def _extend(search: Search, book: Codebook, base: int, size: int) -> None:
    """Append a digit to a table of `size` entries, in place, for the column whose costs are in the leaves."""
    count = len(book.values)
    for old in range(size - 1, -1, -1):
        for digit in range(count - 1, -1, -1):
            new = old * count + digit
            if book.signs == EVEN:
                store(search.flipped, base + new, tagged(_flipped(search, base + old, digit, count), new))
            store(search.plain, base + new, tagged(load(search.plain, base + old) + load(search.leaves, digit), new))


@inner
def _note(search: Search, place: int, cost: Lanes, first: int, second: Lanes) -> None:
    best = load(search.found, place)
    store(search.found, place, least(cost, best))
    store(search.found, place + 1, if_less(cost, best, first, load(search.found, place + 1)))
    store(search.found, place + 2, if_less(cost, best, second, load(search.found, place + 2)))


@inner
def _find(search: Search, book: Codebook, start: int, costs: Array, inverse: Lanes, shift: Lanes) -> None:
    """Note the best point for the columns from `start`, and the best with one sign changed."""
    count, span, place = len(book.values), book.width // 2, start // book.width * FOUND
    size = 1
    for base, first in ((0, start + span), (HALVES, start)):
        store(search.plain, base, splat(1e-20))  # a tag on zero would be a slow, subnormal number
        store(search.flipped, base, splat(1e30))
        size = 1
        for j in range(first, first + span):
            x = _target(search, j, inverse)
            _set_leaves(search, book, x - shift if book.signs == UNSIGNED else magnitude(x), costs[j])
            if j != start + span - 1:
                _extend(search, book, base, size)
                size *= count

    store(search.found, place, splat(np.inf))
    store(search.found, place + 3, splat(np.inf))
    for old in range(size):
        for digit in range(count):
            a, right, other = old * count + digit, splat(np.inf), splat(np.inf)
            points = range(np.uint64(book.starts[a]), np.uint64(book.starts[a + 1]))
            left = load(search.plain, HALVES + old) + load(search.leaves, digit)
            if book.signs == EVEN:
                for i in points:
                    right = least(right, load(search.plain, book.seconds[i]))
                    other = least(other, load(search.flipped, book.seconds[i]))
                one, two = _flipped(search, HALVES + old, digit, count) + right, left + other
                _note(search, place + 3, least(one, two), a, if_less(one, two, right, other))
            else:
                for i in points:
                    right = least(right, load(search.plain, book.seconds[i]))
            _note(search, place, left + right, a, right)


@inner
def _spell(search: Search, book: Codebook, start: int, costs: Array, inverse: Lanes, shift: Lanes, flip: Lanes) -> None:
    """Fill the trial with a point that was found: the flipped one where `flip` is 1, and elsewhere the plain one."""
    count, place = len(book.values), start // book.width * FOUND
    first = if_less(flip, 0.5, load(search.found, place + 1), load(search.found, place + 4))
    number = tag_of(if_less(flip, 0.5, load(search.found, place + 2), load(search.found, place + 5)))
    cheapest, where = splat(np.inf), splat(0.0)
    for j in range(start + book.width - 1, start - 1, -1):
        number = first if j == start + book.width // 2 - 1 else number
        rest = rint((number - (count - 1) / 2) * (1 / count))
        digit, number, level = number - rest * count, rest, splat(book.values[0])
        for i in range(1, count):
            level = if_less(digit, i, level, book.values[i])
        x = _target(search, j, inverse)
        level = level + shift if book.signs == UNSIGNED else if_less(x, 0.0, 0.0 - level, level)
        store(search.trial, j, level)
        price = x * level * costs[j]
        where, cheapest = if_less(price, cheapest, j, where), least(price, cheapest)
    for j in range(start, start + book.width if book.signs == EVEN else 0):
        store(search.trial, j, load(search.trial, j) * if_less(magnitude(where - j), flip, -1.0, 1.0))


@part
def nearest_run(search: Search, book: Codebook, costs: Array, scale: Lanes, shift: Lanes) -> None:
    """Set the levels for which Σ costs·(targets − scale·levels)² is least. Costs are from 10⁻¹² to 1.

    `shift` is ±1 where it is shared with other runs, and otherwise has no effect.
    """
    best, inverse, odd = splat(np.inf), 1.0 / scale, splat(0.0)
    for j in range(RUN if book.signs == EVEN else 0):
        odd = if_less(_target(search, j, inverse), 0.0, 1.0 - odd, odd)
    for choice in range(2 if book.shifted == RUN else 1):
        shift = splat(1 - 2 * choice) if book.shifted == RUN else shift
        for start in range(0, RUN, book.width):
            _find(search, book, start, costs, inverse, shift)
        flip, found = odd, search.found
        if book.width < RUN:  # of two points, the one that loses less mends the parity
            flip = if_less(load(found, 3) - load(found, 0), load(found, FOUND + 3) - load(found, FOUND), odd, 0.0)
        for start in range(0, RUN, book.width):
            _spell(search, book, start, costs, inverse, shift, odd - flip if start else flip)
        keep(load(found, 0), best, search.trial, search.levels, 0, RUN)
        best = load(found, 0)
