"""H's triangular factor, found a panel at a time, so that nearly all the work is matrix products."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..codes.base import Metric
from ..codes.matmul import linear, product

PANEL = 512  # columns left to LAPACK


@dataclass(frozen=True)
class Factor:
    """H = upper·diag(cost)·upperᵀ, so that a row's error e costs Σ cost·(e·upper)²."""

    upper: Tensor  # [columns, columns], unit upper triangular
    cost: Tensor  # [columns]
    _inverses: dict[tuple[int, int], Tensor] = field(default_factory=dict, repr=False)  # every type asks again

    def __getitem__(self, span: slice) -> Metric:
        """The metric of a run of columns, when those before it are settled and those after it are free."""
        if (key := (span.start, span.stop)) not in self._inverses:
            self._inverses[key] = _inverse(self.upper[span, span])
        return Metric(self._inverses[key], self.cost[span])

    def whitened(self, rows: Tensor) -> Tensor:
        """rows·R⁻ᵀ, where H = R·Rᵀ."""
        return torch.linalg.solve_triangular(self.upper.T, rows, upper=False, left=False) / self.cost.sqrt()

    def divided(self, rows: Tensor) -> Tensor:
        """rows·upper⁻¹: the errors that leave these misses."""
        return torch.linalg.solve_triangular(self.upper, rows, upper=True, left=False)


def factor(h: Tensor, overwrite: bool = False) -> Factor:
    """Of a positive definite H. With `overwrite`, the factor takes over H's memory."""
    upper, cost = h if overwrite else torch.empty_like(h), h.new_empty(len(h))
    panels: list[Tensor] = []  # columns of R, from the right, down to the diagonal
    for start in reversed(range(0, len(h), PANEL)):
        stop = min(start + PANEL, len(h))
        panel = h[:stop, start:stop].clone(memory_format=torch.contiguous_format)
        for other in panels:
            panel -= linear(other[:stop], other[start:stop])
        corner = torch.linalg.cholesky(panel[start:].flip(0, 1)).flip(0, 1)
        panel[:start], panel[start:] = product(panel[:start], _inverse(corner).T), corner
        panels.append(panel)
        torch.div(panel, corner.diagonal(), out=upper[:stop, start:stop])
        upper[stop:, start:stop], cost[start:stop] = 0, corner.diagonal() ** 2
    return Factor(upper, cost)


def _inverse(upper: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(
        upper, torch.eye(len(upper), dtype=upper.dtype, device=upper.device), upper=True
    )
