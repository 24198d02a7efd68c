"""Encoding one piece as building would if every other were exact, so with no cross term."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..effort import Settings
from ..formats.pieces import Group, Piece
from ..grammar.curvature import Curvature
from ..machine.journal import Journal
from ..model.checkpoint import HEAD
from ..model.flow import Flow, distinct
from ..model.products import expert_h, moments_for, moments_of, weighted_inputs
from ..model.sites import Routing
from ..model.stack import ENTRY, Batch, Held, Stack
from ..planning import Calibration
from ..planning.menus import BAND
from .blocks import Block, Encoder, blocks_of
from .branches import Placed
from .fitting import Original, fitted_batches, metric_of, token_shares, watched
from .probe import PROBE, shaped_noise
from .subject import Subject

Seeded = tuple[Block, int]  # for the probe's noise


@dataclass(frozen=True)
class _Code:
    """Its methods give a block's new values, or None if they are the old ones."""

    settings: Settings
    native: bool

    def block(self, curvature: Curvature | None, item: Seeded) -> Tensor | None:
        block, seed = item
        if block.program == PROBE and curvature:
            dense, generator = torch.empty(block.weights.shape), torch.Generator().manual_seed(seed)

            def wave(rows: Tensor, targets: Tensor, _: None = None) -> Tensor:
                dense[rows] = targets + shaped_noise(targets.float(), curvature.on_cpu(), self.native, generator)
                return dense[rows]

            block.in_waves(curvature, wave)
        else:
            dense = Encoder(self.settings, torch.float32, lambda *_: None).block(curvature, block).dense
        return None if torch.equal(dense, block.weights.float()) else dense

    def expert(self, prior: Tensor, damping: float, item: tuple[Tensor, Seeded]) -> Tensor | None:
        return self.block(Curvature(expert_h(item[0], prior), damping), item[1])


class Alone:
    """Pieces must be asked for in the order of their steps, and the subject's must have been ranked."""

    def __init__(
        self, subject: Subject, calibration: Calibration, settings: Settings, seed: int, journal: Journal
    ) -> None:
        self._subject, self._calibration, self._settings, self._seed = subject, calibration, settings, seed
        self._stack, pieces = subject.stack, subject.pieces
        self._flow = Flow("fit", self._stack, journal, fitted_batches(calibration, pieces))
        self._homes = {p: (step, group) for step, some in pieces.groups.items() for group in some for p in group.pieces}
        self._next = ENTRY  # the step that the flow is about to enter
        self._original: Original | None = None  # these two are of the step before it
        self._moments: dict[Group, Any] = {}
        self._curvature: dict[Group, Any] = {}  # only the last, as its factors are large

    def blocks(self, piece: Piece, kind: str) -> Iterator[Placed]:
        """Those whose values change. `kind` is an option or PROBE."""
        indices, task, items = self._work(piece, kind)
        for index, values in zip(indices, self._subject.machine.map_encoders(task, items), strict=True):
            if values is not None:
                yield piece, index, values

    def _work(self, piece: Piece, kind: str) -> tuple[Sequence[Any], Callable[[Any], Tensor | None], Iterator[Any]]:
        source, (step, group) = self._subject.source, self._homes.get(piece, (ENTRY, None))
        code = _Code(self._settings, self._subject.pieces.layout.native)

        def seed(place: int) -> int:
            return zlib.crc32(f"{self._seed} {piece.name} {place}".encode())

        def plain(weights: Tensor, place: int) -> Seeded:
            return Block(kind, piece.ordered(weights), centred=piece.bucket), seed(place)

        if group is None:  # a table that is only looked up; a trellis joins the rows of a band, and no others
            used = distinct([torch.from_numpy(self._calibration.check)])
            bands = ([band for band in rows.split(BAND) if torch.isin(band, used).any()] for rows in piece.blocks())
            parts = [torch.cat(some) for some in bands if some]
            return parts, partial(code.block, None), (plain(source.tensor(piece.weight, rows), 0) for rows in parts)
        self._reach(step)
        assert self._original
        moments, damping = self._moments[group], self._calibration.damping[group.stage.name]
        head, matrix = step == self._stack.head, piece.matrix(self._original.exact[piece.weight])
        if group.stage.routed:
            experts = [expert for expert in range(len(matrix)) if piece in group.holding(expert)]
            items = ((moments.inputs(expert), plain(matrix[expert][piece.rows], expert)) for expert in experts)
            task = partial(code.expert, moments.prior(group.private), damping)
            return [(expert, piece.rows) for expert in experts], task, items
        if group not in self._curvature:
            self._curvature = {group: metric_of(moments, self._calibration, group.stage, head)}
        read = partial(source.tensor, HEAD) if head else matrix.__getitem__
        rows, blocks = blocks_of(piece, kind, read, self._original.feedbacks.get(piece.name))
        seeds = map(seed, count(0, len(rows[0])))
        return rows, partial(code.block, self._curvature[group]), zip(blocks, seeds, strict=False)

    def _reach(self, wanted: int) -> None:
        assert wanted >= self._next - 1
        for step in range(self._next, wanted + 1):
            self._original, self._moments, self._curvature = None, {}, {}
            if step < wanted:
                self._flow.pass_through(step, self._subject.source, self._subject.machine.map)
            else:
                self._gather(step)
            self._flow.finish(step)
        self._next = wanted + 1

    def _gather(self, step: int) -> None:
        subject, stack, flow, groups = self._subject, self._stack, self._flow, self._subject.pieces.groups[step]
        self._original = Original.read(subject, step, flow)
        held, self._moments = self._original.placed, {group: moments_for(group.stage.routed) for group in groups}
        shares = (token_shares(self._calibration, group.stage.kind, flow.tokens, stack.device) for group in groups)
        items = zip(flow.entering(step), zip(*shares, strict=True), strict=True)
        for i, (batch, parts) in enumerate(subject.machine.map(partial(_summed, stack, step, held, groups), items)):
            flow.put(step, i, batch)
            for position, part in parts.items():
                self._moments[groups[position]].add(part)


def _summed(
    stack: Stack, step: int, held: Held, groups: Sequence[Group], item: tuple[Batch, Sequence[Tensor]]
) -> tuple[Batch, dict[int, Any]]:
    """What the step makes of a batch, and by position in `groups` the batch's share of H."""
    batch, shares = item

    def reduce(position: int, x: Tensor, routing: Routing | None) -> Any:
        return moments_of(weighted_inputs(x, routing, shares[position]), routing)

    return watched(stack, step, held, groups, batch, reduce)
