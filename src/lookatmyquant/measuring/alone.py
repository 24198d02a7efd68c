"""Encoding one piece as building would if every other were exact, so with no cross term."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..effort import Settings
from ..formats.pieces import Group, Piece, Pieces
from ..grammar.curvature import Curvature, with_lookup
from ..grammar.encode import encode
from ..grammar.rows import RowFeedback
from ..machine.journal import Journal
from ..model.flow import Flow, distinct
from ..model.products import ExpertMoments, Moments, expert_h, strips, weighted
from ..model.sites import Routing
from ..model.source import HEAD
from ..model.stack import ENTRY, Batch, Held, Stack, batched, intercepted
from ..model.trace import Stage
from ..planning import Calibration
from ..planning.menus import BAND, is_program
from .branches import Placed
from .outputs import row_feedbacks
from .probe import PROBE, shaped_noise
from .subject import Subject

TOKENS_A_COLUMN = 32  # with fewer, H and the cross term fit their own tokens noticeably better than other text


def tokens_wanted(pieces: Pieces) -> int:
    return TOKENS_A_COLUMN * max(piece.width for piece in pieces.all)


def fitted_windows(calibration: Calibration, pieces: Pieces) -> Tensor:
    """The fit windows, then as many extra ones as the widest matrix needs."""
    fit, _, *extra = map(torch.from_numpy, calibration.windows)
    return torch.cat([fit, *extra])[: max(len(fit), tokens_wanted(pieces) // fit.shape[1])]


def fitted_batches(calibration: Calibration | None, pieces: Pieces) -> list[Tensor]:
    return batched(fitted_windows(calibration, pieces)) if calibration else []


def metric_of(moments: Any, calibration: Calibration, stage: Stage, head: bool) -> Curvature | ExpertMoments:
    if stage.routed:
        return moments
    return Curvature(
        with_lookup(moments.h(), calibration.lookup) if head else moments.h(), calibration.damping[stage.name]
    )


def token_shares(calibration: Calibration, kind: str, tokens: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """For each batch of those windows, each token's weight in the H of this kind of stage."""
    emphasis = torch.from_numpy(calibration.emphasis[kind]).float().exp().to(device)
    unmeasured = emphasis.mean(0).expand(sum(map(len, tokens)) - len(emphasis), -1)  # by their position alone
    return list(torch.cat([emphasis, unmeasured]).flatten().split(tokens[0].numel()))


class _Block(NamedTuple):
    weights: Tensor  # columns are in the file's order
    feedback: RowFeedback | None
    seed: int


@dataclass(frozen=True)
class _Code:
    """Its methods give a block's new values, or None if they are the old ones."""

    kind: str
    settings: Settings
    native: bool
    centred: bool

    def block(self, curvature: Curvature | None, block: _Block) -> Tensor | None:
        weights, generator = block.weights.float(), torch.Generator().manual_seed(block.seed)
        dense, tries, descents = torch.empty_like(weights), self.settings.tries, self.settings.descents

        def wave(rows: Tensor, targets: Tensor) -> Tensor:
            if self.kind == PROBE and curvature:
                values = targets + shaped_noise(targets, curvature.on_cpu(), self.native, generator)
            else:
                values = encode(self.kind, targets, curvature, tries, None, descents, self.centred).dense()
            dense[rows] = values
            return values

        block.feedback.settle(weights, wave) if block.feedback else wave(torch.arange(len(weights)), weights)
        return None if torch.equal(dense, weights) else dense

    def expert(self, prior: Tensor, damping: float, item: tuple[Tensor, _Block]) -> Tensor | None:
        return self.block(Curvature(expert_h(item[0], prior), damping), item[1])


class Alone:
    """Pieces must be asked for in the order of their steps, and the subject's must have been ranked."""

    def __init__(
        self, subject: Subject, calibration: Calibration, settings: Settings, seed: int, journal: Journal
    ) -> None:
        self._subject, self._calibration, self._settings, self._seed = subject, calibration, settings, seed
        self._journal, self._stack, pieces = journal, subject.stack, subject.pieces
        self._flow = Flow("fit", self._stack, journal, fitted_batches(calibration, pieces))
        self._homes = {p: (step, group) for step, some in pieces.groups.items() for group in some for p in group.pieces}
        self._next = ENTRY  # the step that the flow is about to enter
        self._exact: Held = {}  # these three are of the step before it
        self._moments: dict[Group, Any] = {}
        self._feedbacks: dict[str, tuple[RowFeedback, float]] = {}
        self._curvature: dict[Group, Any] = {}  # only the last, as its factors are large

    def blocks(self, piece: Piece, kind: str) -> Iterator[Placed]:
        """Those whose values change. `kind` is an option or PROBE."""
        code = _Code(kind, self._settings, self._subject.pieces.layout.native, piece.bucket)
        indices, task, items = self._work(piece, code)
        for index, values in zip(indices, self._subject.machine.map_encoders(task, items), strict=True):
            if values is not None:
                yield piece, index, values

    def _work(self, piece: Piece, code: _Code) -> tuple[Sequence[Any], Callable[[Any], Tensor | None], Iterator[Any]]:
        source, (step, group) = self._subject.source, self._homes.get(piece, (ENTRY, None))

        def block(weights: Tensor, place: int, feedback: RowFeedback | None = None) -> _Block:
            return _Block(piece.ordered(weights), feedback, zlib.crc32(f"{self._seed} {piece.name} {place}".encode()))

        if group is None:  # a table that is only looked up; a trellis joins the rows of a band, and no others
            used = distinct([torch.from_numpy(self._calibration.check)])
            bands = ([band for band in rows.split(BAND) if torch.isin(band, used).any()] for rows in piece.blocks())
            parts = [torch.cat(some) for some in bands if some]
            return parts, partial(code.block, None), (block(source.tensor(piece.weight, rows), 0) for rows in parts)
        self._reach(step)
        moments, damping = self._moments[group], self._calibration.damping[group.stage.name]
        head, matrix = step == self._stack.head, piece.matrix(self._exact[piece.weight])
        if group.stage.routed:
            experts = [expert for expert in range(len(matrix)) if piece in group.holding(expert)]
            items = ((moments.inputs(expert), block(matrix[expert][piece.rows], expert)) for expert in experts)
            task = partial(code.expert, moments.prior(group.private), damping)
            return [(expert, piece.rows) for expert in experts], task, items
        if group not in self._curvature:
            self._curvature = {group: metric_of(moments, self._calibration, group.stage, head)}
        parts = [piece.rows] if is_program(code.kind) else list(piece.blocks())  # a user's may mix the rows
        feedback, _ = ({} if is_program(code.kind) else self._feedbacks).get(piece.name, (None, 1))
        blocks = (
            block(source.tensor(HEAD, rows) if head else matrix[rows], i, feedback and feedback[i : i + len(rows)])
            for rows, i in zip(parts, range(0, len(piece.rows), len(parts[0])), strict=True)
        )
        return parts, partial(code.block, self._curvature[group]), blocks

    def _reach(self, wanted: int) -> None:
        assert wanted >= self._next - 1
        for step in range(self._next, wanted + 1):
            self._exact, self._moments, self._curvature = {}, {}, {}
            if step < wanted:
                self._flow.pass_through(step, self._subject.source, self._subject.machine.map)
            else:
                self._gather(step)
            self._journal.finish(self._flow.series(step), drop=[self._flow.series(step)])
        self._next = wanted + 1

    def _gather(self, step: int) -> None:
        subject, stack, flow, groups = self._subject, self._stack, self._flow, self._subject.pieces.groups[step]
        self._exact = stack.read(subject.source, step, distinct(flow.tokens) if step == ENTRY else slice(0, 1))
        held = stack.placed(self._exact)
        self._feedbacks = row_feedbacks(subject, step, held, flow, len(flow.tokens))
        self._moments = {group: ExpertMoments() if group.stage.routed else Moments() for group in groups}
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
    (batch, shares), parts = item, dict[int, Any]()

    def record(position: int, forward: Callable[..., Tensor], x: Tensor, *routing: Routing) -> Tensor:
        inputs, share = groups[position].ordered(x.flatten(0, -2)), shares[position]
        if routing:
            parts[position] = weighted(inputs, share[routing[0].tokens] * routing[0].shares), routing[0].counts
        else:
            parts[position] = strips(weighted(inputs, share))
        return forward(x, *routing)

    handlers = {stack.sites[group.stage.linears[0]]: partial(record, i) for i, group in enumerate(groups)}
    with stack.substituted(held), intercepted(handlers):
        output = stack.run(step, batch)
    return output if step == ENTRY else Batch(output.hidden, shared=output.shared), parts
