"""Encoding a model in order, so that each matrix can make up for the errors before it.

The calibration tokens run through the original and the quantized model side by side. Each matrix is fitted to give
the original's output from the quantized model's input: the cross term.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..codes.matmul import product
from ..effort import Settings
from ..formats.pieces import Group, Piece, Pieces
from ..grammar.curvature import SAMPLE, Curvature, with_lookup
from ..grammar.rows import RowFeedback
from ..machine.heap import release_memory
from ..machine.journal import Journal
from ..measuring.outputs import row_feedbacks
from ..measuring.subject import Subject
from ..model.flow import Flow, distinct
from ..model.products import ExpertMoments, Moments
from ..model.source import HEAD
from ..model.stack import ENTRY, Batch, Held, batched
from ..model.trace import Stage
from ..planning import Calibration
from ..planning.menus import is_program
from ..progress import track
from .blocks import Block, Encoded, Encoder
from .replay import Arrival, Memo, Replay, summed

Placed = tuple[Piece, Any, Encoded]  # with the index of its rows in the piece's matrix


TOKENS_A_COLUMN = 32  # with fewer, H and the cross term fit their own tokens noticeably better than other text


def tokens_wanted(pieces: Pieces) -> int:
    return TOKENS_A_COLUMN * max(piece.width for piece in pieces.all)


def fitted_windows(calibration: Calibration, pieces: Pieces) -> Tensor:
    """The fit windows, then as many extra ones as the widest matrix needs."""
    fit, _, *extra = map(torch.from_numpy, calibration.windows)
    return torch.cat([fit, *extra])[: max(len(fit), tokens_wanted(pieces) // fit.shape[1])]


@dataclass
class Builder:
    subject: Subject
    programs: Mapping[str, str]  # by piece
    calibration: Calibration | None
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        self.source, self.stack, self.pieces = self.subject.source, self.subject.stack, self.subject.pieces
        self.machine = self.subject.machine
        tokens = batched(fitted_windows(self.calibration, self.pieces)) if self.calibration else []
        self._flows = [Flow(name, self.stack, self.journal, tokens) for name in ("original", "quantized")]
        self._encoder = Encoder(self.settings, self.stack.dtype, self.subject.files.packed)
        self._feedbacks: dict[str, RowFeedback] = {}  # by piece, for the step in hand
        self._memos: dict[str, tuple[Flow, int]] = {}  # by series, for the step in hand

    def encoded(self) -> Iterator[tuple[str, Tensor, Any]]:
        """The next rows of some piece, until all are done. Those of steps that an earlier run finished come first."""
        journal, steps = self.journal, range(ENTRY, self.stack.head + 1)
        left = [step for step in steps if not journal.finished(f"step{step}")]
        for step in steps[: len(steps) - len(left)]:
            yield from journal.series(f"pieces{step}")
        for step in track(left, "Encoding the layers"):
            self._memos.clear()
            for i, (piece, index, block) in enumerate(self._fitted(step) if self.calibration else self._plain(step)):
                rows = index[0] * len(piece.rows) + index[1] if isinstance(index, tuple) else index
                journal.put(f"pieces{step}", i, record := (piece.name, rows, block.packed))
                yield record
            journal.finish(f"step{step}", drop=[*(flow.series(step) for flow in self._flows), *self._memos])

    def _plain(self, step: int) -> Iterator[Placed]:
        yield from self._tables() if step == ENTRY else ()
        exact = self.stack.read(self.source, step, slice(0, 1))
        for group in self.pieces.groups[step]:
            for expert in range(len(exact[group.stage.linears[0]])) if group.stage.routed else [None]:
                for piece in group.holding(expert):
                    yield from self._blocks(piece, self._reader(piece, exact, expert), None, expert)

    def _tables(self) -> Iterator[Placed]:
        """A tied table waits until the end, where it is fitted as the head."""
        for table in self.pieces.tables:
            if not self.pieces.is_tied(table):
                yield from self._blocks(table, partial(self.source.tensor, table.weight), None)

    def _fitted(self, step: int) -> Iterator[Placed]:
        stack, groups, tokens = self.stack, self.pieces.groups[step], distinct(self._flows[0].tokens)
        exact = stack.read(self.source, step, tokens if step == ENTRY else slice(0, 1))
        original = stack.placed(exact)
        quantized = dict(original)
        found = row_feedbacks(self.subject, step, original, self._flows[0], len(self._flows[0].tokens))
        self._feedbacks = {name: feedback for name, (feedback, _) in found.items()}

        def install(piece: Piece, index: Any, dense: Tensor) -> None:
            if quantized[piece.weight] is original[piece.weight]:
                quantized[piece.weight] = original[piece.weight].clone()
            piece.matrix(quantized[piece.weight])[index] = piece.unordered(dense).to(quantized[piece.weight])

        for table, rows, block in self._tables() if step == ENTRY else ():
            used = torch.isin(tokens, rows)
            install(table, used, block.dense[torch.searchsorted(rows, tokens[used])])
            yield table, rows, block
        for position, group in enumerate(groups):
            last = position == len(groups) - 1 and step != stack.head
            sides = (Replay(stack, step, groups, position, *side) for side in ((original, last), (quantized, False)))
            for piece, index, block in self._group(group, exact, *sides):
                if step != stack.head:
                    install(piece, index, block.dense)
                yield piece, index, block
        unfinished = list(zip(self._flows, (original, quantized), strict=True))[1 if groups else 0 :]
        for flow, held in unfinished if step != stack.head else ():
            replay = Replay(stack, step, groups, len(groups), held, True)
            for i, arrival in enumerate(self.machine.map(replay, self._waiting(flow, step))):
                self._keep(flow, replay, i, arrival)

    def _group(self, group: Group, exact: Held, original: Replay, quantized: Replay) -> Iterator[Placed]:
        assert self.calibration
        stage, step, damping = group.stage, original.step, self.calibration.damping[group.stage.name]
        shape = group.pieces[0].matrix(exact[stage.linears[0]]).shape
        # Summing the loss at the outputs is cheaper if they are few, and can take in the residual stream's own.
        by_outputs = bool(stage.stream) or (step != self.stack.head and not stage.linears[1:] and shape[-2] < shape[-1])
        moments, drifts = self._sums(stage, original, quantized, by_outputs)
        release_memory()
        if not drifts:
            yield from self._experts(group, exact, moments, damping)
            return

        def lost(drift: Tensor, share: float, rows: Tensor, weights: Tensor) -> Tensor:
            return (drift[rows] if by_outputs else product(weights.to(drift), drift)).mul_(share)

        def trust(piece: Piece) -> float:
            sample = piece.rows[:: -(-len(piece.rows) // SAMPLE)]
            weights = piece.ordered(self._reader(piece, exact, None)(sample))
            return curvature.agreement(*(lost(drift, 1, sample, weights) for drift in drifts))

        h = with_lookup(moments.h(), self.calibration.lookup) if step == self.stack.head else moments.h()
        curvature = Curvature(h, damping)
        shares, drift = list(map(trust, group.pieces)), drifts.pop().add_(drifts.pop())
        for piece, share in zip(group.pieces, shares, strict=True):
            read = self._reader(piece, exact, None)
            yield from self._blocks(piece, read, curvature, cross=partial(lost, drift, share))

    def _sums(self, stage: Stage, original: Replay, quantized: Replay, by_outputs: bool) -> tuple[Any, list[Tensor]]:
        """The moments, and the drift of the even and of the odd batches, to see how far they agree."""
        assert self.calibration
        emphasis = torch.from_numpy(self.calibration.emphasis[stage.kind]).float().exp().to(self.stack.device)
        tokens = self._flows[0].tokens
        unmeasured = emphasis.mean(0).expand(sum(map(len, tokens)) - len(emphasis), -1)  # by their position alone
        shares = torch.cat([emphasis, unmeasured]).flatten().split(tokens[0].numel())
        items = zip(*(self._waiting(flow, original.step) for flow in self._flows), shares, strict=True)
        moments: Any = ExpertMoments() if stage.routed else Moments()
        drifts: list[Tensor] = []
        for i, sums in enumerate(self.machine.map(partial(summed, original, quantized, by_outputs), items)):
            moments.add(sums.moments)
            if sums.drift is not None:
                drifts = drifts or [sums.drift.new_zeros(sums.drift.shape, dtype=torch.float32) for _ in range(2)]
                drifts[i % 2] += sums.drift
            for flow, arrival in zip(self._flows, (sums.original, sums.quantized), strict=True):
                self._keep(flow, original, i, arrival)
        return moments, drifts

    def _experts(self, group: Group, exact: Held, moments: ExpertMoments, damping: float) -> Iterator[Placed]:
        def blocks(expert: int) -> list[Block]:
            rows = {piece: self._reader(piece, exact, expert)(piece.rows) for piece in group.holding(expert)}
            return [Block(self.programs[piece.name], piece.ordered(weights)) for piece, weights in rows.items()]

        items = ((moments.inputs(expert), blocks(expert)) for expert in range(len(exact[group.stage.linears[0]])))
        task = partial(self._encoder.expert, moments.prior(group.private), damping)
        for expert, encoded in enumerate(self.machine.map_encoders(task, items)):
            for piece, part in zip(group.holding(expert), encoded, strict=True):
                yield piece, (expert, piece.rows), part

    def _blocks(
        self,
        piece: Piece,
        read: Callable[[Tensor], Tensor],
        curvature: Curvature | None,
        expert: int | None = None,
        cross: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Iterator[Placed]:
        program = self.programs[piece.name]

        def block(rows: Tensor, start: int) -> Block:
            weights, feedback = piece.ordered(read(rows)), None if whole else self._feedbacks.get(piece.name)
            feedback = feedback and feedback[start : start + len(rows)]
            return Block(program, weights, cross(rows, weights) if cross else None, feedback, piece.bucket)

        parts = (piece.rows,) if (whole := is_program(program)) else piece.blocks()  # a user's may mix the rows
        blocks = map(block, parts, range(0, len(piece.rows), len(parts[0])))
        encoded = self.machine.map_encoders(partial(self._encoder.block, curvature), blocks)
        for rows, part in zip(parts, encoded, strict=True):
            yield piece, rows if expert is None else (expert, rows), part

    def _reader(self, piece: Piece, exact: Held, expert: int | None) -> Callable[[Tensor], Tensor]:
        """A function from row numbers to those rows. The head is never held whole."""
        if piece.weight == self.stack.head_weight:
            return partial(self.source.tensor, HEAD)
        matrix = piece.matrix(exact[piece.weight])
        return (matrix if expert is None else matrix[expert]).__getitem__

    def _waiting(self, flow: Flow, step: int) -> Iterator[tuple[Batch, dict[int, Memo]]]:
        kept = {position: series for series, (owner, position) in self._memos.items() if owner is flow}
        device = self.stack.device
        for i, batch in enumerate(flow.entering(step)):
            yield batch, {position: self.journal.get(series, i, device) for position, series in kept.items()}

    def _keep(self, flow: Flow, replay: Replay, i: int, arrival: Arrival) -> None:
        if arrival.output:
            flow.put(replay.step, i, arrival.output)
        elif arrival.memo:
            self._memos[series := f"{flow.name}-memo{replay.position}"] = flow, replay.position
            self.journal.put(series, i, arrival.memo)
