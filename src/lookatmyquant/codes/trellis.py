"""A bit-shift trellis (QTIP: Tseng, Sun, Hou and De Sa, 2024).

Each weight shifts `bits` new bits into a state, and takes that state's value from a fixed table. The stream of a run
of 256 weights is a loop, whose first states begin with its last bits, so nothing else is stored.

A run is a tile 64 rows tall (or 32 or 16, where 64 does not divide the rows), read down each of its columns in turn.
Error feedback passes from tile to tile but not within one, so the fewer columns a tile has, the more it helps.
"""

from dataclasses import dataclass
from functools import cache
from math import gcd

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .base import Fields, Metric
from .feedback import floats, pull_of
from .lanes import LANES
from .packing import BitFields
from .threads import in_parallel
from .viterbi import RUN, settle_runs

MULTIPLE = 16  # of rows and of columns
SPREAD = {1: 0.88, 2: 1.01, 3: 1.07, 4: 1.11}  # the table's standard deviation that suits a unit Gaussian, by bits

# Files depend on these. By bits: the best of 512 multipliers on unit Gaussians, and the size of the values.
COMPUTED = {1: (1861, 0.825), 2: (985, 0.945), 3: (1521, 0.981), 4: (249, 1.0), 5: (1665, 1.03), 6: (1081, 1.06)}
CEILING, LIFT = 2.0**62 + 2.0**51, (127 + 62) * 2**23 + 11 * 2**22


@dataclass(frozen=True)
class Trellis(BitFields):
    """Field: `steps`, the bits that each weight shifts in."""

    bits: int
    state_bits: int = 12
    height: int = LANES  # the most rows in a tile
    most_bits = 4
    extent = (-3.0, 3.0)  # a few states lie further out
    spread = 1.0

    def __post_init__(self) -> None:
        if self.bits not in range(1, self.most_bits + 1):
            raise InputError(
                f"A trellis has 1 to {self.most_bits} bits a weight, not {self.bits}. For more, use Lloyd–Max levels."
            )
        if self.state_bits not in range(8, 17):
            raise InputError(f"A trellis has 8 to 16 state bits, not {self.state_bits}.")

    @property
    def block(self) -> int:
        return MULTIPLE

    @property
    def widths(self) -> dict[str, int]:
        return {"steps": self.bits}

    @property
    def table(self) -> Tensor:
        """The value of each state, [2^state_bits]."""
        return _table(self.bits, self.state_bits)

    @property
    def reach(self) -> int:
        """How many weights from each end of a run are looked at to choose where its loop joins."""
        return min(8 * self.state_bits // self.bits, RUN // 2)

    def tile_height(self, columns: int, rows: int) -> int:
        if columns % MULTIPLE or rows % MULTIPLE:
            raise InputError(
                f"A trellis needs a multiple of {MULTIPLE} rows and of {MULTIPLE} columns, not {rows} rows and "
                f"{columns} columns. Lloyd–Max levels fit any shape."
            )
        return gcd(rows, self.height)

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        height, steps = self.tile_height(*weights.shape), torch.empty(weights.shape, dtype=torch.uint8)
        problem = floats(weights), pull_of(metric), self.table.numpy(), self.bits, height, self.reach
        in_parallel(settle_runs, weights.shape[1] // height, *problem, steps.numpy())
        return {"steps": steps}

    def decode(self, fields: Fields) -> Tensor:
        columns, rows = fields["steps"].shape
        height = self.tile_height(columns, rows)
        tiles = fields["steps"].reshape(-1, RUN // height, rows // height, height).transpose(1, 2)
        states, known = tiles.reshape(-1, RUN).int(), self.bits
        while known < self.state_bits:  # each turn doubles how far back a state remembers
            states = states | states.roll(known // self.bits, 1) << known
            known *= 2
        values = self.table.index_select(0, states.flatten() & 2**self.state_bits - 1)
        return values.view(tiles.shape).transpose(1, 2).reshape(columns, rows)


@dataclass(frozen=True)
class ComputedTrellis(Trellis):
    """A trellis whose values take a few instructions and no table, so that a CPU decodes it about twice as fast.

    Multiplying a state modulo 2^32 deals the states evenly over the signed integers h. With u = h / 2^31, the
    Gaussian quantile is near u·(a − b·log(1 − u²)), and a float's bits, read as an integer, are near its logarithm.
    So a value is h·(LIFT − bits(CEILING − h²))·unit.
    """

    most_bits = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.state_bits != 12:
            raise InputError(f"A computed trellis has 12 state bits, not {self.state_bits}.")

    @property
    def multiplier(self) -> int:
        return COMPUTED[self.bits][0] << 32 - self.state_bits

    @property
    def unit(self) -> float:
        return COMPUTED[self.bits][1] * 2.0**-56

    @property
    def table(self) -> Tensor:
        h = (np.arange(2**self.state_bits) * self.multiplier).astype(np.int32).astype(np.float64)
        logarithm = (CEILING - h * h).astype(np.float32).view(np.int32)  # the float32 is exact
        return torch.from_numpy(h * (LIFT - logarithm) * self.unit).float()


def _hash(x: np.ndarray) -> np.ndarray:
    """A one-to-one scramble of 32-bit integers: MurmurHash3's finalizer, after a multiplication."""
    x = (x.astype(np.uint32) + 1) * 0x9E3779B1
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@cache
def _table(bits: int, state_bits: int) -> Tensor:
    """Gaussian quantiles, dealt so that the 2^bits ways into a tail, and those out of it, each span the whole range.

    A state is (top, middle, new), with `bits` bits at each end. The ends pick one of 2^bits equally likely strata, by a
    Latin square, and the middle picks the place within it. The squared error is 2 to 10% below a random table's.
    """
    state, strata, tails = np.arange(2**state_bits), 2**bits, 2 ** (state_bits - bits)
    top, tail = np.divmod(state, tails)
    middle, new = np.divmod(tail, strata)
    stratum = (top ^ new ^ _hash(middle + 2**16)) % strata
    key = middle if tails // strata >= 64 else tail  # few middles would give too few values to reach outliers
    places = _hash(np.arange(key.max() + 1)).argsort()
    values = SPREAD[bits] * torch.special.ndtri(torch.tensor((stratum + (places[key] + 0.5) / len(places)) / strata))
    # Files depend on these values, so drop the digits in which maths libraries differ.
    return ((values * 2**12).round() / 2**12).float()
