"""Settling columns in another order than the one that a metric was factored for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Code, Fields, Metric


@dataclass(frozen=True)
class Reordered:
    """A code that sees the columns in `order`, which moves them only inside runs that lie inside its groups."""

    code: Code
    order: Tensor  # [runs, columns in a run], counted from each run's start

    @property
    def block(self) -> int:
        return self.code.block

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        runs, size = self.order.shape
        order = (self.order + size * torch.arange(runs)[:, None]).flatten()
        fields = self.code.settle(weights.index_select(0, order), metric and _reordered(metric, order, size))
        return fields | {"levels": fields["levels"].index_select(0, order.argsort())}

    def decode(self, fields: Fields) -> Tensor:
        return self.code.decode(fields)


def _reordered(metric: Metric, order: Tensor, size: int) -> Metric:
    """H⁻¹ = RᵀR still holds when R's rows are rotated, and rotating each run's rows makes R triangular again."""
    if not metric.feedback.numel():
        return Metric(metric.feedback, metric.cost[order])
    strips = (metric.feedback / metric.cost.sqrt()[:, None]).index_select(1, order).unflatten(0, (-1, size))
    corners = strips.unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    upper = (torch.linalg.qr(corners.double()).Q.mT @ strips.double()).flatten(0, 1).triu().float()
    return Metric(upper / upper.diagonal()[:, None], upper.diagonal() ** -2)
