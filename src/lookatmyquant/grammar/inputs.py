"""What a stage's matrices read, summed up for the words that are fitted to data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from ..codes.matmul import linear, product
from ..errors import InputError
from .curvature import Curvature, damped, importance_order
from .triangular import Factor, factor

SAMPLE = 512  # tokens are sampled at a stride that leaves at least this many
STRIP = 256  # rows of H in one product
SHRINKAGE = 0.25  # damping, as `curvature.damped` does it, where no held-out text has chosen one

Change = Callable[[Tensor], Tensor]
"""A linear map of the first axis of [columns, anything]."""


@dataclass(frozen=True)
class Sums:
    h: Tensor  # Σ x·xᵀ, [columns, columns]
    magnitude: Tensor  # the mean of |x|, [columns]
    sample: Tensor  # [columns, tokens]


class Summing:
    """Gathers the Sums of `tokens` inputs, which arrive in order, a batch at a time."""

    def __init__(self, columns: int, tokens: int) -> None:
        self._h, self._magnitude = torch.zeros(columns, columns), torch.zeros(columns)
        self._stride, self._seen = max(1, tokens // SAMPLE), 0
        self._strips = [slice(start, start + STRIP) for start in range(0, columns, STRIP)]
        self._samples: list[Tensor] = []

    def add(self, x: Tensor) -> None:
        """x is [tokens, columns]."""
        columns = x.T.contiguous()
        for strip in self._strips:  # H is symmetric, so what lies below the diagonal is copied at the end
            self._h[strip, strip.start :] += linear(columns[strip], columns[strip.start :])
            self._magnitude[strip] += columns[strip].abs().sum(1)
        self._samples.append(x[-self._seen % self._stride :: self._stride].clone())
        self._seen += len(x)

    def sums(self) -> Sums:
        if not self._h.diagonal().sum().isfinite():
            raise InputError("The squares of the inputs do not fit in float32. Check the inputs, or scale them down.")
        for strip in self._strips:
            self._h[strip.stop :, strip] = self._h[strip, strip.stop :].T
        return Sums(self._h, self._magnitude / self._seen, torch.cat(self._samples).T)


class Inputs:
    """Nothing is computed until a word asks, and then only once for all of the stage's matrices.

    `drift` gives Σ (the original model's x − x)·xᵀ, where these inputs come from a model that has been changed.
    """

    def __init__(self, gather: Callable[[], Sums], drift: Callable[[], Tensor] | None = None) -> None:
        self._gather, self._drift = gather, drift
        self._factors: dict[object, tuple[Tensor | None, Factor]] = {}

    @cached_property
    def sums(self) -> Sums:
        return self._gather()

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature(self.sums.h, SHRINKAGE)

    def cross(self, weights: Tensor) -> Tensor | None:
        """Σ (wanted output − weight·x)·xᵀ, [rows, columns], for `weights` [columns, rows]."""
        return product(weights.T, self._drift()) if self._drift else None

    def order(self, keep: tuple[int, ...] | None) -> Tensor | None:
        return None if keep is None else importance_order(self.curvature.h.diagonal(), keep)

    def factor(self, keep: tuple[int, ...] | None, damping: float | None) -> tuple[Tensor | None, Factor]:
        """The order, and H's factor in it. `damping` is a share of H's mean diagonal; None is the curvature's own."""
        if damping is None:
            columns, factored = self.curvature.sorted_factor(keep)
            return None if keep is None else columns, factored
        if (keep, damping) not in self._factors:
            order = self.order(keep)
            h = damped(self.curvature.h, 0, order)
            h.diagonal().add_(damping * (h.diagonal().mean() or 1))
            self._factors[keep, damping] = order, factor(h, overwrite=True)
        return self._factors[keep, damping]

    def through(self, change: Change, diagonal: bool = False, name: object = None) -> "Inputs":
        """The inputs in another basis. Unless the change is `diagonal`, their magnitude is taken from the sample.

        A basis that depends on nothing but the width has a `name`.
        """

        def both_sides(square: Tensor) -> Tensor:
            return change(change(square).T).T

        def gather() -> Sums:
            sample = change(self.sums.sample)
            magnitude = change(self.sums.magnitude[:, None])[:, 0].abs() if diagonal else sample.abs().mean(1)
            return Sums(both_sides(self.sums.h), magnitude, sample)

        drift = self._drift
        return Inputs(gather, cache(lambda: both_sides(drift())) if drift else None)
