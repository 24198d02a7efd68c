"""A codebook of 2^16 points of the E8 lattice, for 8 adjacent columns (QuIP#: Tseng and others, 2024).

Let D be the vectors of half-integers whose sum is even. E8 is D together with D + ½, so D − ¼ and D + ¼ together are
E8, moved by a quarter. A point of D is a pattern of magnitudes and eight signs, of which the even sum fixes the last.
An entry is therefore 8 bits for one of the 256 shortest patterns, 1 for the side of the quarter, and 7 signs.
Given a side and a pattern the best signs are known, so the exact search tries 512 candidates, not 65,536.

A lattice is equally dense everywhere and a Gaussian is not. So at 2 bits the short patterns are drawn in and the long
ones pushed out, which takes the squared error from 0.0912 to 0.0889.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .base import Fields, Metric
from .feedback import Array, close_block, floats, open_block, pull_of
from .kernels import kernel
from .lanes import LANES, Lanes, aligned, copy_rows, if_less, inner, least, load, magnitude, splat, store
from .packing import BitFields
from .threads import in_parallel

# By bits a weight: each stage's field, the bits of an entry, and the scale that suits a unit Gaussian.
# A second stage codes what the first one missed. Entries of 8 bits are the points of the shortest pattern alone.
STAGES = {
    2: (("points", 16, 0.96875),),
    3: (("points", 16, 1.03125), ("residuals", 8, 0.46875)),
    4: (("points", 16, 1.125), ("residuals", 16, 0.296875)),
}
# At 2 bits, the factor on a pattern of each squared length, found by Lloyd's algorithm on a Gaussian.
STRETCH = {2: 0.82, 4: 0.85, 6: 0.895, 8: 0.92, 10: 1.05, 12: 1.065}


@dataclass(frozen=True)
class E8(BitFields):
    """Fields: `points`, an entry of the codebook for every 8 columns; and above 2 bits, `residuals`, another."""

    bits: int = 2
    columns_an_entry = 8
    extent = (-2.75, 2.75)
    spread = 1.0

    def __post_init__(self) -> None:
        if self.bits not in STAGES:
            raise InputError(f"The E8 code has 2, 3 or 4 bits a weight, not {self.bits}.")

    @property
    def block(self) -> int:
        return 8

    @property
    def widths(self) -> dict[str, int]:
        return {name: width for name, width, _ in STAGES[self.bits]}

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        columns, rows = weights.shape
        if columns % 8:
            raise InputError(f"The E8 code needs a multiple of 8 columns, not {columns}. Lloyd–Max levels fit any.")
        names, widths, scales = zip(*STAGES[self.bits], strict=True)
        stages = 2 ** (np.array(widths) - 8), np.array(scales, np.float32)
        entries = torch.empty(len(names), columns // 8, rows, dtype=torch.int32)
        problem = (
            floats(weights),
            pull_of(metric),
            _patterns(),
            _stretch(self.bits),
            codebook(self.bits).numpy(),
            *stages,
        )
        in_parallel(_settle, -(-rows // LANES), *problem, entries.numpy())
        return dict(zip(names, entries, strict=True))

    def decode(self, fields: Fields) -> Tensor:
        stages = [scale * codebook(self.bits)[fields[name].int()] for name, _, scale in STAGES[self.bits]]
        return sum(stages[1:], stages[0]).transpose(1, 2).flatten(0, 1)


@cache
def _patterns() -> Array:
    """[256, 8]: all 227 patterns of squared length up to 10, then 29 of length 12, which have three halves each.

    Those whose halves' places have an even sum come first, which spreads the 29 over all directions.
    """

    def rank(pattern: tuple[float, ...]) -> tuple[float, ...]:
        return sum(x * x for x in pattern), max(pattern), sum(i for i, x in enumerate(pattern) if x < 1) % 2, *pattern

    return np.array(sorted(product((0.5, 1.5, 2.5), repeat=8), key=rank)[:256], np.float32)


@cache
def _stretch(bits: int) -> Array:
    """[256]: the factor on each pattern. With a second stage, stretching gains next to nothing."""
    return np.array([STRETCH[int(pattern @ pattern)] if bits == 2 else 1 for pattern in _patterns()], np.float32)


@cache
def codebook(bits: int) -> Tensor:
    """[2^16, 8]: the point of each entry, which from its top bit down is pattern, side and signs 6 to 0."""
    entry = np.arange(2**16)[:, None]
    points = _patterns()[entry[:, 0] >> 8] * (1 - 2 * ((entry & 127) >> np.arange(8) & 1))
    points[:, 7] *= 1 - 2 * (points.sum(1) % 2)
    return torch.tensor(points * _stretch(bits)[entry >> 8] + (entry >> 7 & 1) / 2 - 0.25, dtype=torch.float32)


@inner
def _nearest(vectors: Array, sizes: Array, patterns: Array, stretch: Array) -> Lanes:
    """pattern·2 + side of the point nearest to each of `vectors` [8, LANES]. `sizes` is room for as many numbers."""
    best, chosen = splat(np.inf), splat(0.0)
    for side in range(2):
        length, odd = splat(0.0), splat(0.0)  # odd: 1 where an odd number of signs are negative
        for i in range(8):
            y = load(vectors, i) - (side / 2 - 0.25)
            length, odd = length + y * y, if_less(y, 0.0, 1.0 - odd, odd)
            store(sizes, i, magnitude(y))
        for p in range(len(patterns)):
            dot, weakest, own_length, total = splat(0.0), splat(np.inf), np.float32(0), np.float32(0)
            for i in range(8):
                term = load(sizes, i) * patterns[p, i]
                dot, weakest = dot + term, least(weakest, term)
                own_length, total = own_length + patterns[p, i] ** 2, total + patterns[p, i]
            # Signs follow the vector's. If the sum is then odd, the one that matters least flips.
            flips = 1.0 - odd if int(total) & 1 else odd
            distance = length + stretch[p] * (stretch[p] * own_length - 2.0 * dot + 4.0 * weakest * flips)
            chosen, best = if_less(distance, best, 2 * p + side, chosen), least(distance, best)
    return chosen


@inner
def _entry(vectors: Array, lane: int, chosen: int, patterns: Array) -> int:
    """One vector's whole entry, given its pattern and side."""
    signs, total, weakest, place = 0, 0.0, np.inf, 0
    for i in range(8):
        y, size = vectors[i, lane] - ((chosen & 1) / 2 - 0.25), patterns[chosen >> 1, i]
        signs, total = signs | (y < 0) << i, total + size + (y < 0)
        place, weakest = i if abs(y) * size < weakest else place, min(weakest, abs(y) * size)
    return chosen << 7 | (signs ^ (int(total) & 1) << place) & 127


@kernel("the E8 lattice", error_model="numpy")
def _settle(
    first: int,
    last: int,
    weights: Array,
    pull: Array,
    patterns: Array,
    stretch: Array,
    points: Array,
    counts: Array,
    scales: Array,
    entries: Array,
) -> None:
    """Fill `entries` [stages, columns / 8, rows] for tiles of rows `first` to `last`. Stages use `counts` patterns."""
    columns, rows = weights.shape
    tile, vectors, sizes, chosen = aligned(columns), aligned(8), aligned(8), aligned(1)
    for row in range(first * LANES, last * LANES, LANES):
        count = min(LANES, rows - row)
        copy_rows(weights, row, tile, 0, count)
        for start in range(0, columns, 8):
            open_block(tile, pull, start, start + 8)
            for stage, scale in enumerate(scales):
                for i in range(8):
                    store(vectors, i, load(tile, start + i) / scale)
                store(chosen, 0, _nearest(vectors, sizes, patterns[: counts[stage]], stretch))
                for lane in range(count):
                    entry = _entry(vectors, lane, int(chosen[0, lane]), patterns)
                    entries[stage, start // 8, row + lane] = entry
                    for i in range(8):
                        tile[start + i, lane] -= scale * points[entry, i]
            close_block(tile, pull, start, start + 8)
