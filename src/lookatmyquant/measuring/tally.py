"""What one stage keeps from the backward pass: H from the fit tokens, and samples from the held-out ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..codes.bounds import largest
from ..formats.pieces import Group
from ..model.products import expert_h, moments_for, moments_of, squared_norms, weighted
from ..model.stack import Held
from .backward import Seen
from .trials import Trial, centred

EXPERTS = 6  # of a stack, that stand for all of them


@dataclass(frozen=True)
class RowSample:
    rows: Tensor  # [count]
    stands_for: Tensor  # [count]: one over each row's chance of being drawn


def sample_rows(importance: Tensor, count: int, trust: float = 20) -> RowSample:
    """About `count` distinct rows, drawn evenly through the running total of importance. Heavy rows are all taken."""
    if len(importance) <= count:
        return RowSample(torch.arange(len(importance)), torch.ones(len(importance)))
    importance = importance.cpu()
    share = importance.double() + (importance.mean().item() or 1) / trust  # the estimate is noisy, so trust no zero
    chance = share * count / share.sum()
    for _ in range(8):
        chance = (chance * count / chance.sum()).clamp(max=1)
    rows = (chance.cumsum(0) + 0.5).floor().diff(prepend=torch.zeros(1)).nonzero()[:, 0]
    return RowSample(rows, 1 / chance[rows].float())


@dataclass(frozen=True)
class Fitted:
    """One batch's share of a stage's statistics."""

    moments: Any  # for Moments or ExpertMoments
    emphasis: Tensor  # [tokens]: |g|²
    by_row: dict[str, Tensor]  # Σg², by weight
    peak: float  # of the inputs


def fitted(group: Group, seen: Mapping[str, Seen]) -> Fitted:
    first, by_row = seen[group.stage.linears[0]], {}
    emphasis = first.inputs.new_zeros(len(first.inputs), dtype=torch.float32)
    for name in group.stage.linears:
        squares = seen[name].gradient.square()
        by_row[name] = squares.sum(0).float()
        emphasis += squares.sum(1)
    x = weighted(group.ordered(first.inputs), emphasis)
    if routing := first.routing:
        emphasis = emphasis[routing.tokens.argsort(stable=True)].view(int(routing.tokens.max()) + 1, -1).sum(1)
    return Fitted(moments_of(x, routing), emphasis, by_row, largest(first.inputs))


@dataclass(frozen=True)
class HeldOut:
    """One batch at one stage."""

    inputs: Tensor  # [rows, columns]: a row for each token, or for each token's use of an expert
    gradients: dict[str, Tensor]  # by piece, at its sampled rows, scaled to stand for all its rows
    tokens: Tensor  # [rows], counted from the batch's first
    experts: Tensor  # [rows]


def held_out(group: Group, samples: Mapping[str, RowSample], seen: Mapping[str, Seen]) -> HeldOut:
    first, gradients = seen[group.stage.linears[0]], {}
    for piece in group.pieces:
        sample = samples[piece.name]
        gradient = seen[piece.weight].gradient[:, sample.rows]
        gradients[piece.name] = gradient * sample.stands_for.sqrt().to(gradient.device)
    counts, tokens, *_ = first.routing or ([len(first.inputs)], torch.arange(len(first.inputs)))
    return HeldOut(group.ordered(first.inputs), gradients, tokens.cpu(), torch.repeat_interleave(torch.tensor(counts)))


class Tally:
    """Takes the fit batches, then chooses rows to sample, then takes the held-out batches."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.emphasis: list[Tensor] = []
        self.peak = 0.0
        self._moments = moments_for(group.stage.routed)
        self._by_row: dict[str, Tensor] = {}
        self._held_out: list[HeldOut] = []
        self._samples: dict[str, RowSample] = {}

    def add(self, part: Fitted | HeldOut) -> None:
        if isinstance(part, HeldOut):
            return self._held_out.append(part)
        self._moments.add(part.moments)
        self.emphasis.append(part.emphasis.cpu())
        self.peak = max(self.peak, part.peak)
        self._by_row = {name: total + self._by_row.get(name, 0) for name, total in part.by_row.items()}

    def use(self) -> Tensor:
        """How often each expert was picked; or, at the head, the summed probability of each token."""
        if self.group.stage.routed:
            return self._moments.counts()
        return self._by_row[self.group.stage.linears[0]].cpu()

    def rank(self, order: Tensor) -> None:
        self.group = replace(self.group, pieces=[piece.ranked(order) for piece in self.group.pieces])

    def sample(self, weights: Held, count: int) -> dict[str, RowSample]:
        """By piece; the rows are counted in its weight."""
        norms = {}
        for piece in self.group.pieces:
            if piece.weight not in norms:
                matrix = piece.matrix(weights[piece.weight])
                sizes = torch.cat([squared_norms(part, -1) for part in matrix.split(4096 if matrix.ndim == 2 else 1)])
                norms[piece.weight] = sizes if matrix.ndim == 2 else sizes.mean(0)
            found = sample_rows((self._by_row[piece.weight].cpu() * norms[piece.weight])[piece.rows], count)
            self._samples[piece.name] = RowSample(piece.rows[found.rows], found.stands_for)
        return self._samples

    def trials(self, weights: Held, length: int, whole: bool) -> Iterator[Trial]:
        """One, or one for each sampled expert. `length` is that of a window. Users' programs need `whole` matrices."""
        group, parts = self.group, self._held_out
        starts = torch.tensor([0, *(int(part.tokens.max()) + 1 for part in parts)]).cumsum(0)
        windows = torch.cat([part.tokens + start for part, start in zip(parts, starts, strict=False)]) // length
        inputs = torch.cat([part.inputs for part in parts])
        gradients = {name: torch.cat([part.gradients[name] for part in parts]) for name in self._samples}
        matrices = {piece: piece.matrix(weights[piece.weight]) for piece in group.pieces}

        def trial(h: Tensor, used: Tensor | slice, expert: int | None, stands_for: float) -> Trial:
            own = {p: matrices[p] if expert is None else matrices[p][expert] for p in group.holding(expert)}
            rows = {p.name: centred(p, p.ordered(matrix[self._samples[p.name].rows])) for p, matrix in own.items()}
            wholes = {
                p.name: (matrix, self._samples[p.name].rows) for p, matrix in own.items() if whole and not p.bucket
            }
            some, scale = {name: gradients[name][used] for name in rows}, stands_for / int(starts[-1])
            return Trial(group.stage.name, h, inputs[used], windows[used], some, rows, wholes, scale)

        if not group.stage.routed:
            yield trial(self._moments.h(), slice(None), None, 1)
            return
        # An expert counts as often, and as strongly, as the router picks it.
        experts, prior = torch.cat([part.experts for part in parts]), self._moments.prior(group.private)
        energy = squared_norms(inputs, 1) * squared_norms(torch.hstack(list(gradients.values())), 1)
        picked, totals = experts.unique(), experts.bincount(energy.cpu())
        groups = [picked[torch.isin(picked, p.experts)] for p in group.pieces if p.experts is not None] or [picked]
        for some in groups:
            chosen = sample_rows(totals[some], max(EXPERTS // len(groups), 3), trust=1000)
            for expert, stands_for in zip(some[chosen.rows].tolist(), chosen.stands_for.tolist(), strict=True):
                yield trial(expert_h(self._moments.inputs(expert), prior), experts == expert, expert, stands_for)
