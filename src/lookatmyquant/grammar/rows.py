"""Error feedback across rows: rows that are not yet settled make up for those that are, under G = Σ g·gᵀ.

Rows are settled in a few waves, the most important first, so that each wave is one ordinary sweep.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

RUN = 256  # rows that may stand in for each other; whole attention heads, at the usual sizes
WAVES = 8
DAMPING = 0.05


def in_runs(x: Tensor) -> Tensor:
    """[rows, ...] as [runs, RUN, ...], filled up with zeros."""
    return pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % RUN)).unflatten(0, (-1, RUN))


@dataclass(frozen=True)
class RowFeedback:
    order: Tensor  # [runs, RUN]: each run's rows by falling importance; rows that only fill it up come last
    moves: Tensor  # [runs, RUN, RUN], in that order: how a row's miss moves the rows of later waves

    @classmethod
    def fitted(cls, g: Tensor, held_out: Tensor, sizes: Tensor) -> tuple[Self, float]:
        """And the share of the damage that is left under the `held_out` G. `sizes` are the rows' norms, [rows].

        A row's error grows with its size, so G [runs, RUN, RUN] is taken in those units.
        """
        units = in_runs(sizes.clamp(min=1e-3 * sizes.mean().item()))
        order = (g.diagonal(0, 1, 2) * units.square() - (units == 0).float()).argsort(descending=True, stable=True)
        units = units.take_along_dim(order, 1)
        g, held_out = (
            x.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2) * units[:, None] * units[..., None]
            for x in (g, held_out)
        )
        g = g / g.diagonal(0, 1, 2).mean()
        g += torch.diag_embed(DAMPING * (g.diagonal(0, 1, 2) + 0.05))
        moves = torch.eye(RUN).repeat(len(g), 1, 1)
        for now, later in _waves():
            moves[:, now, later] = -torch.linalg.solve(g[:, later, later], g[:, later, now]).mT
        left = ((moves @ held_out) * moves).sum() / held_out.diagonal(0, 1, 2).sum()
        return cls(order, (moves * units[:, None] / units[..., None]).nan_to_num(0, 0, 0)), left.item()

    def __getitem__(self, rows: slice) -> "RowFeedback":
        """Of rows that start where a run does."""
        runs = slice(rows.start // RUN, -(-rows.stop // RUN))
        return RowFeedback(self.order[runs], self.moves[runs])

    def settle(self, weights: Tensor, rounded: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Calls `rounded(rising row numbers, their targets)` for each wave, which returns the values that they took."""
        rows = self.order + RUN * torch.arange(len(self.order))[:, None]
        targets = in_runs(weights).take_along_dim(self.order[..., None], 1)
        for now, later in _waves():
            if (real := rows[:, now] < len(weights)).any():
                misses = torch.zeros_like(targets[:, now])
                (some, order), wanted = rows[:, now][real].sort(), targets[:, now][real]
                misses[real] = rounded(some, wanted[order])[order.argsort()] - wanted
                targets[:, later] += self.moves[:, now, later].mT @ misses


def _waves() -> list[tuple[slice, slice]]:
    size = RUN // WAVES
    return [(slice(start, start + size), slice(start + size, RUN)) for start in range(0, RUN, size)]
