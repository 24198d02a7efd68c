"""Which rows of a matrix can stand in for each other, from a backward pass through no more than the attention.

A query's rows are all multiplied by the same keys, so an error in one can be offset in the others, and likewise a
key's. Elsewhere that gains little, and would need the gradient of the whole model.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..codes.bounds import is_finite
from ..formats.pieces import Piece, offsetting
from ..grammar.rows import RowFeedback, in_runs
from ..model.flow import Flow
from ..model.products import squared_norms
from ..model.stack import Batch, Held, Stack, intercepted
from .subject import Subject

BATCHES = 5  # at most; the last is held out
TEMPER = 0.6  # the power of its size that a token counts with
WORTHWHILE = 0.9  # of the damage, that may be left on the held-out batch


class _ReachedError(Exception):
    """Ends the pass where the noise goes in."""


def row_feedbacks(
    subject: Subject, step: int, held: Held, flow: Flow, fit: int
) -> dict[str, tuple[RowFeedback, float]]:
    """By piece, where it pays: the feedback, and the share of damage that it leaves. Only `fit` batches are used."""
    stack, (pieces, last) = subject.stack, offsetting(subject.pieces.groups[step], subject.pieces.trace, step)
    if fit < 2 or not pieces:
        return {}
    batches = torch.linspace(0, fit - 1, max(2, min(BATCHES, fit // 3))).long().tolist()
    task = partial(_curvatures, stack, step, held, pieces, last)
    *parts, held_out = subject.machine.map(task, ((flow.batch(step, i), i) for i in batches))
    found = {}
    for piece in pieces:
        g = torch.stack([part[piece.name] for part in parts]).sum(0)
        sizes = squared_norms(piece.matrix(held[piece.weight]), 1).sqrt().cpu()[piece.rows]
        if is_finite(g * sizes.max() ** 2) and (g * sizes.max() ** 2).any():
            found[piece.name] = RowFeedback.fitted(g, held_out[piece.name], sizes)
    return {name: (feedback, left) for name, (feedback, left) in found.items() if left < WORTHWHILE}


def _curvatures(
    stack: Stack, step: int, held: Held, pieces: Sequence[Piece], last: str, item: tuple[Batch, int]
) -> dict[str, Tensor]:
    """One batch's G for each piece, [runs, RUN, RUN], from white noise at the output of the matrix `last`."""
    (batch, seed), inputs, outputs = item, {}, {}

    def record(name: str, forward: Callable[..., Tensor], x: Tensor, *routing: object) -> Tensor:
        inputs[name], outputs[name] = x.detach().flatten(0, -2), forward(x, *routing)
        if name == last:
            raise _ReachedError
        return outputs[name]

    handlers = {stack.sites[name]: partial(record, name) for name in [*(piece.weight for piece in pieces), last]}
    with stack.substituted(held), intercepted(handlers), torch.enable_grad(), suppress(_ReachedError):
        stack.run(step, replace(batch, hidden=batch.hidden.detach().requires_grad_()))
    end = outputs.pop(last)
    noise = torch.randn(end.shape, generator=torch.Generator().manual_seed(seed)).to(end)
    gradients = torch.autograd.grad(end, list(outputs.values()), noise, materialize_grads=True)
    by_weight, found = dict(zip(outputs, gradients, strict=True)), {}
    for piece in pieces:
        g = by_weight[piece.weight].flatten(0, -2)[:, piece.rows].float()
        g = g * squared_norms(inputs[piece.weight], 1).sqrt()[:, None]
        runs = in_runs((g * (squared_norms(g, 1)[:, None] ** ((TEMPER - 1) / 2)).nan_to_num(0, 0)).T)
        found[piece.name] = (runs @ runs.mT).cpu()
    return found
