"""Coordinate descent after a sweep, which settled each column before it knew the errors of those after it."""

import torch
from torch import Tensor

from ..codes.base import Fields
from ..codes.blocks import BlockCode
from ..codes.matmul import linear
from ..codes.moves import subtract_product
from ..codes.vectors import VectorCode
from .sweep import SPAN
from .triangular import Factor


def descend(
    fields: Fields, code: BlockCode | VectorCode, weights: Tensor, h: Tensor, diagonal: Tensor, passes: int
) -> None:
    """Change `fields` in place to lower their error from `weights` [columns, rows], under `h` with this `diagonal`."""
    columns, damping = len(weights), diagonal - h.diagonal()
    errors = code.decode(fields).to(h.device).neg_().add_(weights).T.contiguous()
    slopes = linear(errors, h).addcmul_(errors, damping).cpu()  # [rows, columns]
    h, damping = h.cpu(), damping.cpu()
    for start in [*range(0, columns, SPAN)] * passes:
        now = slice(start, start + SPAN)
        some = {name: x[start * len(x) // columns : now.stop * len(x) // columns] for name, x in fields.items()}
        own = slopes[:, now].T.clone(memory_format=torch.contiguous_format)
        moves = code.improve(some, own, h[now, now] + damping[now].diag()).T.contiguous()
        subtract_product(slopes, moves, h[now])
        slopes[:, now].addcmul_(moves, damping[now], value=-1)


def diagonal_of(h: Factor) -> Tensor:
    """The diagonal of the H that was factored, and so with its damping."""
    starts = range(0, len(h.cost), SPAN)
    return torch.cat([h.upper[start : start + SPAN, start:].square() @ h.cost[start:] for start in starts])
