"""From H = Σ x·xᵀ to the metric that the sweep rounds in: column order, damping and the triangular factor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..codes.base import Metric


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
    result.diagonal().add_(damping * (h.diagonal() + h.diagonal().mean()) / 2)
    return result


def factor(h: Tensor) -> Metric:
    """The metric of a positive definite H."""
    upper = torch.linalg.cholesky(h.flip(0, 1)).flip(0, 1)  # H = upper·upperᵀ
    pivots = upper.diagonal()
    identity = torch.eye(len(h), dtype=h.dtype)
    return Metric(torch.linalg.solve_triangular(upper / pivots, identity, upper=True, unitriangular=True), pivots**2)
