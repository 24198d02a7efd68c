"""Finite sets of levels: any set, the integers, and the best set for a unit Gaussian (Max, 1960; Lloyd, 1982)."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from ..errors import InputError
from .base import Fields, Metric
from .packing import BitFields
from .scalar import settle_columns

MOST_LEVELS = 256  # unevenly spaced, since rounding looks at each


@dataclass(frozen=True)
class Levels(BitFields):
    """Field: `levels`, the place in `values` of each weight."""

    values: tuple[float, ...]
    most = MOST_LEVELS

    def __post_init__(self) -> None:
        if not 2 <= len(self.values) <= self.most:
            raise InputError(f"A set of levels needs 2 to {self.most} values, not {len(self.values)}.")
        if not (self.table.isfinite().all() and (self.table.diff() > 0).all()):
            raise InputError("Levels must be finite and distinct in float32. List them from lowest to highest.")

    @cached_property
    def table(self) -> Tensor:
        return torch.tensor(self.values, dtype=torch.float32)

    @property
    def block(self) -> int:
        return 1

    @property
    def widths(self) -> dict[str, int]:
        return {"levels": (len(self.values) - 1).bit_length()}

    @property
    def extent(self) -> tuple[float, float]:
        return self.values[0], self.values[-1]

    @cached_property
    def spread(self) -> float:
        quantiles = torch.special.ndtri((torch.arange(4096) + 0.5) / 4096)[:, None]
        widest = round(16 * math.log2(self.values[-1] - self.values[0]))
        spreads = 2 ** (torch.arange(widest - 64, widest)[None] / 16)
        found = self.decode(self.settle(quantiles * spreads, None)) / spreads
        return spreads[0, (found - quantiles).square().sum(0).argmin()].item()

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        return {"levels": settle_columns(weights, metric, self.table)}

    def decode(self, fields: Fields) -> Tensor:
        return self.table[fields["levels"].int()]


class Integers(Levels):
    """Consecutive integers, which need no table."""

    most = 2**16

    def decode(self, fields: Fields) -> Tensor:
        return fields["levels"].float().add_(self.values[0])


@cache
def signed_integers(bits: int) -> Integers:
    return Integers(tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1))))


@cache
def lloyd_max(bits: int) -> Levels:
    """The 2^bits levels of least squared error on a unit Gaussian: each is the mean of what rounds to it."""
    if bits not in range(1, 9):
        raise InputError(f"Lloyd–Max codes have 1 to 8 bits, not {bits}.")
    count = 2 ** (bits - 1)  # the positive half
    # Many levels lie with the density of a Gaussian of variance 3. Newton's method starts from there.
    levels = 3**0.5 * torch.special.ndtri(0.5 + (torch.arange(count, dtype=torch.float64) + 0.5) / (2 * count))
    to_edges = (torch.eye(count + 1, count) + torch.eye(count + 1, count).roll(1, 0)).double() / 2
    to_edges[[0, -1]] = 0  # the outer edges stay at 0 and (as good as) infinity
    for _ in range(10):
        edges = to_edges @ levels
        edges[-1] = 30
        density = torch.exp(-(edges**2) / 2) / (2 * torch.pi) ** 0.5
        mass = -torch.special.ndtr(-edges).diff()
        means = -density.diff() / mass
        by_lower, by_upper = density[:-1] * (means - edges[:-1]) / mass, density[1:] * (edges[1:] - means) / mass
        slope = by_lower[:, None] * to_edges[:-1] + by_upper[:, None] * to_edges[1:]  # of the means, by the levels
        levels = levels + torch.linalg.solve(torch.eye(count) - slope, means - levels)
    # Files depend on these values, so drop the digits in which maths libraries differ.
    levels = (levels * 2**16).round() / 2**16
    return Levels(tuple(torch.cat([-levels.flip(0), levels]).tolist()))
