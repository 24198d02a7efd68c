"""What one stage keeps from the backward pass: H from the fit tokens, and samples from the held-out ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.products import add_product, squared_norms, weighted
from ..model.trace import Stage
from .backward import Seen


@dataclass(frozen=True)
class RowSample:
    rows: Tensor  # [count]
    stands_for: Tensor  # [count]: one over each row's chance of being drawn


def sample_rows(importance: Tensor, count: int) -> RowSample:
    """About `count` distinct rows, drawn evenly through the running total of importance. Heavy rows are all taken."""
    if len(importance) <= count:
        return RowSample(torch.arange(len(importance)), torch.ones(len(importance)))
    share = importance.double() + (importance.mean().item() or 1) / 20  # the estimate is noisy, so trust no zero
    chance = share * count / share.sum()
    for _ in range(8):
        chance = (chance * count / chance.sum()).clamp(max=1)
    rows = (chance.cumsum(0) + 0.5).floor().diff(prepend=torch.zeros(1)).nonzero()[:, 0]
    return RowSample(rows, 1 / chance[rows].float())


class Tally:
    def __init__(self, stage: Stage, fit_tokens: int, rows: int) -> None:
        self.stage, self._fit_left, self._rows = stage, fit_tokens, rows
        weights = [linear.weight for linear in stage.linears.values()]
        self.h = torch.zeros(weights[0].shape[1], weights[0].shape[1])  # Σ |g|²·x·xᵀ
        self.emphasis: list[Tensor] = []  # |g|² of the fit tokens
        self.samples: dict[str, RowSample] = {}  # by weight
        self._held_out: list[Seen] = []
        self._row_gradients = [torch.zeros(len(weight)) for weight in weights]

    def add(self, seen: Seen) -> None:
        """Tokens arrive in order, and the fit tokens first."""
        if self._fit_left > 0:
            self._fit_left -= len(seen.inputs)
            self._fit(seen)
            return
        self.samples = self.samples or {
            name: sample_rows(total * squared_norms(linear.weight, 1), self._rows)
            for total, (name, linear) in zip(self._row_gradients, self.stage.linears.items(), strict=True)
        }
        pairs = zip(seen.gradients, self.samples.values(), strict=True)
        self._held_out.append(Seen(seen.inputs, [g[:, sample.rows] * sample.stands_for.sqrt() for g, sample in pairs]))

    def held_out(self) -> tuple[Tensor, list[Tensor]]:
        """The held-out inputs, and each matrix's gradients at its sampled rows, scaled to stand for all its rows."""
        by_matrix = zip(*(seen.gradients for seen in self._held_out), strict=True)
        return torch.cat([seen.inputs for seen in self._held_out]), [torch.cat(parts) for parts in by_matrix]

    def _fit(self, seen: Seen) -> None:
        emphasis = torch.zeros(len(seen.inputs))
        for total, gradient in zip(self._row_gradients, seen.gradients, strict=True):
            squares = gradient.square()
            total += squares.sum(0)
            emphasis += squares.sum(1)
        self.emphasis.append(emphasis)
        x = weighted(seen.inputs, emphasis)
        add_product(self.h, x, x)
