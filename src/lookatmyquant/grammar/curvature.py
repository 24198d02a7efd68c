"""From H = Σ x·xᵀ to the metric that the sweep rounds in: column order, damping and the triangular factor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..codes.matmul import linear
from ..errors import InputError
from .triangular import Factor, factor

GGML_RUNS = (256, 32, 16)  # an order that keeps these together suits every ggml type, so all share one factor
DAMPINGS = (2.5, 0.8, 0.25, 0.08, 0.025)
OWN_SHARE = 1 / 64  # of the damping, that goes by each column's own size: enough to cover H's rounding
TRACE = 1e-4  # of damping, on an H that has had its own
SAMPLE = 256  # rows that are enough to judge a whole matrix by
WORTHWHILE = 0.98  # less damping must cut the held-out error to this share, since other text differs still more
OVERFLOW = "The model gives NaN or infinity when it runs, or values whose squares overflow. Use an undamaged copy."


@dataclass(frozen=True)
class Curvature:
    """An estimate of H for one stage, which remembers its factors because the stage's matrices all use them."""

    h: Tensor  # [columns, columns]
    damping: float
    _sorted: dict[object, tuple[Tensor, Factor]] = field(default_factory=dict, repr=False)
    _turned: dict[object, "Curvature"] = field(default_factory=dict, repr=False)

    def sorted_factor(self, keep: tuple[int, ...] | None = GGML_RUNS) -> tuple[Tensor, Factor]:
        """The columns by falling importance, or without `keep` as they are, and the factor in that order."""
        if keep not in self._sorted:
            order = torch.arange(len(self.h)) if keep is None else importance_order(self.h.diagonal().cpu(), keep)
            self._sorted[keep] = order, _damped_factor(self.h, order, self.damping)
        return self._sorted[keep]

    def turned(self, name: object, change: Callable[[Tensor], Tensor]) -> "Curvature":
        """In the basis of that name. It is damped first: a rotation spreads a few huge columns over all the rest."""
        if name not in self._turned:
            self._turned[name] = Curvature(change(change(damped(self.h, self.damping)).T).contiguous(), TRACE)
        return self._turned[name]

    @cached_property
    def _copy(self) -> "Curvature":
        return Curvature(self.h.cpu(), self.damping)

    def on_cpu(self) -> "Curvature":
        return self if self.h.is_cpu else self._copy

    def solve(self, rows: Tensor) -> Tensor:
        """rows·H⁻¹, with H damped."""
        order, h = self.sorted_factor()
        return h.divided(h.whitened(rows[:, order]) / h.cost.sqrt())[:, order.argsort()]

    def agreement(self, one: Tensor, other: Tensor) -> float:
        """How much of the regression (one + other)·H⁻¹ would hold on new text, when each half saw its own tokens.

        Noise is in the size of their sum but not in their inner product, so the ratio is the best shrinkage.
        """
        order, h = self.sorted_factor()
        one, other = (h.whitened(rows[:: -(-len(rows) // SAMPLE), order]) for rows in (one, other))
        return (4 * (one * other).sum() / (one + other).square().sum()).nan_to_num(0).clamp(0, 1).item()


def _damped_factor(h: Tensor, order: Tensor, damping: float) -> Factor:
    """H is summed from 16-bit products, whose rounding can outweigh a small damping. More is then needed."""
    try:
        return factor(damped(h, damping, order), overwrite=True)
    except torch.linalg.LinAlgError:
        if damping >= DAMPINGS[0]:  # then only an H that is not finite fails
            raise InputError(OVERFLOW) from None
        return _damped_factor(h, order, 4 * damping)


def importance_order(importance: Tensor, keep: Sequence[int] = ()) -> Tensor:
    """Columns by falling importance, with each aligned run of every size in `keep` left together."""
    order = torch.arange(len(importance))[None]  # [runs, columns in a run]
    for size in sorted({1, *(size for size in keep if len(importance) % size == 0)}, reverse=True):
        parts = order.unflatten(1, (-1, size))
        ranks = importance[parts].sum(-1).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks[..., None], 1).flatten(0, 1)
    return order.flatten()


def damped(h: Tensor, damping: float, order: Tensor | None = None) -> Tensor:
    """H + damping·(a typical column's size)·I: a shrunken estimate that holds up on unseen text.

    The size is a median, because a few columns can be thousands of times larger than the rest.
    """
    result, sizes = h.clone() if order is None else h[order[:, None], order], h.diagonal()
    typical = sizes[sizes > 0].median().clamp(min=1e-4 * sizes.mean()).nan_to_num(1)
    result.diagonal().add_(damping * (typical + OWN_SHARE * result.diagonal()))
    return result


def fitted_curvature(h: Tensor, held_out: Tensor) -> Curvature:
    """H with the damping at which error feedback leaves the least error on `held_out` inputs, [tokens, columns].

    Rounding misses are close to white noise, so one triangular solve imitates a sweep with no need to encode anything.
    """
    misses = torch.randn(64, len(h), generator=torch.Generator().manual_seed(0)).to(h.device)
    best, least = Curvature(h, DAMPINGS[0]), torch.inf
    for curvature in (Curvature(h, damping) for damping in DAMPINGS):
        order, factored = curvature.sorted_factor()
        errors = factored.divided(misses)[:, order.argsort()]
        error = linear(held_out, errors.to(held_out.dtype)).float().square().sum().item()
        if not error < WORTHWHILE * least:
            break
        best, least = curvature, error
    return best


def with_lookup(h: Tensor, share: float) -> Tensor:
    """A tied table is read as the head and looked up by row, so its H is the head's plus a multiple of the identity."""
    return h.diagonal_scatter(h.diagonal() + share * h.diagonal().mean())
