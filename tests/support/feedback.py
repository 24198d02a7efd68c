"""A metric for tests of value types, and error feedback written the slow and obvious way."""

from collections.abc import Callable

import torch
from torch import Tensor

from lookatmyquant.codes.base import Metric


def gaussians(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(columns: int) -> tuple[Tensor, Metric]:
    """A float64 covariance with a falling spectrum, and its metric."""
    mix = gaussians(columns, columns, seed=99).double() / torch.arange(1, columns + 1)
    covariance = mix @ mix.T + 0.01 * torch.eye(columns)
    factor = torch.linalg.cholesky(covariance.inverse(), upper=True)
    return covariance, Metric((factor / factor.diag()[:, None]).float(), factor.diag().float() ** -2)


def with_feedback(weights: Tensor, covariance: Tensor, width: int, nearest: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Round `width` columns at a time by `nearest(targets, start)`, solving afresh for the best unrounded rest."""
    values = weights.clone()
    for start in range(0, len(weights), width):
        error = (weights[:start] - values[:start]).double()
        shift = torch.linalg.solve(covariance[start:, start:], covariance[start:, :start] @ error)
        values[start : start + width] = nearest((weights[start:] + shift)[:width].float(), start)
    return values


def damage(error: Tensor, covariance: Tensor) -> float:
    return float((error * (covariance @ error.double())).sum())
