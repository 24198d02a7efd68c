"""ggml's grid types as codes: 4 or 8 adjacent weights take one point of a fixed grid, from the `gguf` package."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .base import Fields, Metric
from .blocks import Layout, laid_out
from .codebook import Codebook
from .feedback import floats, pull_of
from .lanes import LANES
from .threads import in_parallel
from .vector_search import BLOCK, Scaling, improve_vectors, settle_vectors

Array = np.ndarray

REACH = 1e8  # beyond what any float16 scale reaches, and its fourth power is still a float32


@dataclass(frozen=True)
class VectorCode:
    """Fields: `levels` for each weight, with their signs; a float16 `scale` for each block; and the odd integers
    `scales` that multiply it for each group. A value is step·scale·scales·level.

    IQ1's values are −1, 0 or 1, all shifted up or down by an eighth, so its levels count eighths.
    """

    name: str
    grid: Any  # the class in gguf.quants that has the points
    signs: int
    group: int
    top: int  # the largest of `scales`
    step: float
    layout: Layout  # as for BlockCode, but `levels` come as `points` and as `signs` of the values or of their shifts
    shifted: int = 0  # columns that share a shift
    tries: int = 32
    block: int = BLOCK

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        columns, rows = weights.shape
        levels, scales = (torch.empty(columns // size, rows, dtype=torch.int8) for size in (1, self.group))
        scale = torch.empty(columns // BLOCK, rows)
        problem = (
            floats(weights.clamp(-REACH, REACH)),
            pull_of(metric),
            _relative(metric.cost if metric else torch.ones(columns)),
        )
        found = levels.numpy(), scales.numpy(), scale.numpy()
        in_parallel(settle_vectors, -(-rows // LANES), problem, _codebook(self), _scaling(self), found)
        return {"levels": levels, "scale": scale.half(), "scales": scales}

    def improve(self, fields: Fields, slopes: Tensor, h: Tensor) -> Tensor:
        """As `BlockCode.improve`, a run of 8 columns at a time."""
        problem = slopes.numpy(), floats(h), _relative(h.diagonal())
        arrays = floats(self._per_group(fields)), fields["levels"].numpy()
        in_parallel(improve_vectors, -(-slopes.shape[1] // LANES), problem, _codebook(self), *arrays)
        return slopes

    def decode(self, fields: Fields) -> Tensor:
        values = fields["levels"].float().unflatten(0, (-1, self.group))
        return values.mul_(self._per_group(fields)[:, None]).flatten(0, 1)

    def pack(self, fields: Fields) -> Array:
        """The bytes of a GGUF tensor, [rows, bytes a row]."""
        return laid_out(self._layout, fields, fields["scale"].numel())

    def _per_group(self, fields: Fields) -> Tensor:
        return (fields["scale"].float() * self.step).repeat_interleave(BLOCK // self.group, 0) * fields["scales"]

    def _layout(self, levels: Array, scale: Array, scales: Array) -> list[Array]:
        values, numbers = _points(self.grid)
        sizes = (levels + 4) // 8 * 8 if self.shifted else abs(levels)
        table = np.searchsorted(values, np.arange(256).astype(np.int8)).astype(np.uint8)
        digits = table[sizes.view(np.uint8)].reshape(len(levels), -1, self.grid.grid_shape[1])
        index = np.zeros(numbers.max() + 1, np.uint16)
        index[numbers] = np.arange(len(numbers))
        signs = levels < sizes if self.shifted else levels < 0
        return self.layout(index[_number(digits, len(values))], signs.view(np.uint8), scale, scales)


def _relative(cost: Tensor) -> Array:
    return floats((cost / cost.max()).nan_to_num(1).clamp(min=1e-12))


def _number(digits: Array, base: int) -> Array:
    number = np.zeros(digits.shape[:-1], np.uint16)
    for i in range(digits.shape[-1]):
        number = number * base + digits[..., i].astype(np.uint16)
    return number


@cache
def _points(grid: Any) -> tuple[Array, Array]:
    """The levels that a grid uses, rising and unshifted, and each point as a number whose digits pick them."""
    values, digits = np.unique(_levels(grid), return_inverse=True)
    return values, _number(digits.reshape(grid.grid_shape), len(values))


def _levels(grid: Any) -> Array:
    grid.init_grid()
    return grid.grid / getattr(grid, "delta", 1)


@cache
def _codebook(code: VectorCode) -> Codebook:
    values, numbers = _points(code.grid)
    width = code.grid.grid_shape[1]
    halves = len(values) ** (width // 2)
    firsts, seconds = np.divmod(np.sort(numbers), halves)
    starts = np.searchsorted(firsts, np.arange(halves + 1))
    return Codebook(values, width, starts, seconds, code.signs, code.shifted)


@cache
def _scaling(code: VectorCode) -> Scaling:
    """The first unit is loose, because it rests on guesses. The rest spread evenly around the best so far.

    The ratios were measured on a model's weights. Far more candidates than the default's gain about 1%.
    """
    rms = float(np.sqrt((_levels(code.grid) ** 2).mean()))
    later = np.arange(max(code.tries // 32 - 1, 0))
    stretches = np.array([1.15, *0.94 + 0.18 * ((later + 1) * 0.618 % 1)], np.float32)
    counts = np.array([8 + code.tries // 64, *np.full(len(later), 3 + code.tries // 128)])
    counts = np.ceil(counts.clip(max=16) * (code.top + 1) / 32).astype(np.int64)
    typical = rms * (1.07 if code.grid.grid_shape[1] == 4 else 1.2)
    return Scaling(code.group, code.top, float(code.step), typical, stretches, counts)
