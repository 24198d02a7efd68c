"""From H = Σ x·xᵀ to the metric that the sweep rounds in: column order, damping and the triangular factor."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..codes.base import Metric
from ..codes.matmul import linear
from .triangular import factor

GGML_RUNS = (256, 32, 16)  # an order that keeps these together suits every ggml type, so all share one factor
DAMPINGS = (2.0, 0.5, 0.125, 0.03, 0.008)
WORTHWHILE = 0.98  # less damping must cut the held-out error to this share, since other text differs still more


@dataclass(frozen=True)
class Curvature:
    """An estimate of H for one stage, which remembers its factors because the stage's matrices all use them."""

    h: Tensor  # [columns, columns]
    damping: float
    _sorted: dict[tuple[int, ...], tuple[Tensor, Metric]] = field(default_factory=dict, repr=False)

    def sorted_metric(self, keep: tuple[int, ...] = GGML_RUNS) -> tuple[Tensor, Metric]:
        """The columns by falling importance, and the metric in that order."""
        if keep not in self._sorted:
            order = importance_order(self.h.diagonal(), keep)
            self._sorted[keep] = order, _damped_factor(self.h[order][:, order], self.damping)
        return self._sorted[keep]

    def solve(self, rows: Tensor) -> Tensor:
        """rows·H⁻¹, with H damped."""
        order, metric = self.sorted_metric()
        return linear(self._whitened(rows) / metric.cost.sqrt(), metric.feedback.T)[:, order.argsort()]

    def agreement(self, one: Tensor, other: Tensor) -> float:
        """How much of the regression (one + other)·H⁻¹ would hold on new text, when each half saw its own tokens.

        Noise is in the size of their sum but not in their inner product, so the ratio is the best shrinkage.
        """
        one, other = self._whitened(one), self._whitened(other)
        return (4 * (one * other).sum() / (one + other).square().sum()).nan_to_num(0).clamp(0, 1).item()

    def _whitened(self, rows: Tensor) -> Tensor:
        order, metric = self.sorted_metric()
        return linear(rows[:, order], metric.feedback) / metric.cost.sqrt()


def _damped_factor(h: Tensor, damping: float) -> Metric:
    """H is summed from 16-bit products, whose rounding can outweigh a small damping. More is then needed."""
    try:
        return factor(damped(h, damping))
    except torch.linalg.LinAlgError:
        if damping >= DAMPINGS[0]:
            raise
        return _damped_factor(h, 4 * damping)


def importance_order(importance: Tensor, keep: Sequence[int] = ()) -> Tensor:
    """Columns by falling importance, with each aligned run of every size in `keep` left together."""
    order = torch.arange(len(importance))[None]  # [runs, columns in a run]
    for size in sorted({1, *(size for size in keep if len(importance) % size == 0)}, reverse=True):
        parts = order.unflatten(1, (-1, size))
        ranks = importance[parts].sum(-1).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks[..., None], 1).flatten(0, 1)
    return order.flatten()


def damped(h: Tensor, damping: float) -> Tensor:
    """H + damping·(its diagonal + the diagonal's mean) / 2: a shrunken estimate that holds up on unseen text."""
    result = h.clone()
    result.diagonal().add_(damping * (h.diagonal() + (h.diagonal().mean() or 1)) / 2)
    return result


def choose_damping(h: Tensor, held_out: Tensor) -> float:
    """The damping at which error feedback leaves the least error on `held_out` inputs, [tokens, columns].

    Rounding misses are close to white noise, and the sweep turns them into errors by misses·feedback. That takes
    one triangular solve to imitate, with no need to encode anything.
    """
    order = importance_order(h.diagonal(), GGML_RUNS).flip(0)
    h, back = h[order][:, order], order.argsort()
    misses = torch.randn(64, len(h), generator=torch.Generator().manual_seed(0))
    best, least = DAMPINGS[0], torch.inf
    for damping in DAMPINGS:
        lower, failed = torch.linalg.cholesky_ex(damped(h, damping))
        errors = torch.linalg.solve_triangular(lower, misses * lower.diagonal(), upper=False, left=False)
        error = (held_out @ errors[:, back].T.to(held_out.dtype)).float().square().sum().item()
        if failed or not error < WORTHWHILE * least:
            break
        best, least = damping, error
    return best


def with_lookup(h: Tensor, share: float) -> Tensor:
    """A tied table is read as the head and looked up by row, so its H is the head's plus a multiple of the identity."""
    return h + share * h.diagonal().mean() * torch.eye(len(h))
