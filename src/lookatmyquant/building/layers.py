"""Encoding a model in order, so that each matrix can make up for the errors before it.

The calibration tokens run through the original and the quantized model side by side. Each matrix is fitted to give
the original's output from the quantized model's input: the cross term.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..codes.matmul import product
from ..effort import Settings
from ..formats.pieces import Group, Piece
from ..grammar.curvature import SAMPLE, Curvature
from ..grammar.rows import RowFeedback
from ..machine.heap import release_memory
from ..machine.journal import Journal
from ..measuring.blocks import Block, Encoded, Encoder, blocks_of
from ..measuring.fitting import Original, fitted_batches, metric_of, token_shares
from ..measuring.subject import Subject
from ..model.checkpoint import HEAD
from ..model.products import ExpertMoments, moments_for
from ..model.stack import ENTRY, Held, Stack
from ..model.trace import Stage
from ..planning import Calibration
from ..progress import track
from .replay import Replay, Runner, summed

Placed = tuple[Piece, Any, Encoded]  # with the index of its rows in the piece's matrix
Statistics = tuple[Curvature | ExpertMoments, list[Tensor]]  # of a stage: its H, and any drift in two halves


@dataclass
class Builder:
    subject: Subject
    programs: Mapping[str, str]  # by piece
    calibration: Calibration | None
    settings: Settings
    journal: Journal
    name: str = ""  # tells its records from those of other files in the journal
    every: ClassVar[int] = 1  # the quantized model runs one batch in this many

    def __post_init__(self) -> None:
        self.source, self.stack, self.pieces = self.subject.source, self.subject.stack, self.subject.pieces
        self.machine = self.subject.machine
        self._batches = fitted_batches(self.calibration, self.pieces)
        self._original = Runner("original", self.stack, self.journal, self._batches)
        self._quantized = Runner("quantized", self.stack, self.journal, self._batches)
        self._encoder = Encoder(self.settings, self.stack.dtype, self.subject.files.packed)
        self._feedbacks: dict[str, RowFeedback] = {}  # by piece, for the step in hand
        self._place = "", 0  # in the journal, of the next block

    def encoded(self) -> Iterator[tuple[str, Tensor, Any]]:
        """The next rows of some piece, until all are done. Those of steps that an earlier run finished come first."""
        left = steps_left(self.stack, self.journal)
        for step in range(ENTRY, left[0] if left else self.stack.head + 1):
            yield from self.journal.series(f"{self.name}pieces{step}")
        for step in track(left, "Encoding the layers") if left else ():
            yield from self.records(step)
            self.journal.finish(f"step{step}", drop=self.leave(step))

    def records(self, step: int) -> Iterator[tuple[str, Tensor, Any]]:
        """Encode one step, and keep its blocks in the journal."""
        self._place = f"{self.name}pieces{step}", 0
        for piece, index, block in self._fitted(step) if self.calibration else self._plain(step):
            rows = index[0] * len(piece.rows) + index[1] if isinstance(index, tuple) else index
            self.journal.put(*self._place, record := (piece.name, rows, block.packed))
            self._place = self._place[0], self._place[1] + 1
            yield record

    def leave(self, step: int) -> list[str]:
        """The series that no later step reads."""
        return [*self._original.leave(step), *self._quantized.leave(step)]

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
        stack, groups = self.stack, self.pieces.groups[step]
        exact, original, self._feedbacks, tokens = self._read(step)
        quantized = dict(original)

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
        if step != stack.head:
            self._quantized.finish(Replay(stack, step, groups, len(groups), quantized, True), self.machine.map)
            if not groups:
                self._original.finish(Replay(stack, step, groups, 0, original, True), self.machine.map)

    def _read(self, step: int) -> Original:
        return Original.read(self.subject, step, self._original.flow)

    def _group(self, group: Group, exact: Held, original: Replay, quantized: Replay) -> Iterator[Placed]:
        stage, step = group.stage, original.step
        shape = group.pieces[0].matrix(exact[stage.linears[0]]).shape
        # Summing the loss at the outputs is cheaper if they are few, and can take in the residual stream's own.
        by_outputs = bool(stage.stream) or (step != self.stack.head and not stage.linears[1:] and shape[-2] < shape[-1])
        curvature, drifts = self._statistics(stage, original, quantized, by_outputs)
        release_memory()
        if isinstance(curvature, ExpertMoments):
            yield from self._experts(group, exact, curvature)
            return

        def lost(drift: Tensor, share: float, rows: Tensor, weights: Tensor) -> Tensor:
            return (drift[rows] if by_outputs else product(weights.to(drift), drift)).mul_(share)

        def trust(piece: Piece) -> float:
            sample = piece.rows[:: -(-len(piece.rows) // SAMPLE)]
            weights = piece.ordered(self._reader(piece, exact, None)(sample))
            return curvature.agreement(*(lost(drift, 1, sample, weights) for drift in drifts))

        crosses: list[Any] = [None] * len(group.pieces)
        if drifts and not self._is_tied(step):
            shares, drift = list(map(trust, group.pieces)), drifts.pop().add_(drifts.pop())
            crosses = [partial(lost, drift, share) for share in shares]
        for piece, cross in zip(group.pieces, crosses, strict=True):
            yield from self._blocks(piece, self._reader(piece, exact, None), curvature, cross=cross)

    def _is_tied(self, step: int) -> bool:
        """A tied table has no cross term, which would also move the lookups that the layers were fitted to."""
        return step == self.stack.head and self.pieces.trace.tied

    def _statistics(self, stage: Stage, original: Replay, quantized: Replay, by_outputs: bool) -> Statistics:
        return self._sums(stage, original, quantized, by_outputs, self._original.waiting(original.step))

    def _sums(
        self, stage: Stage, original: Replay, quantized: Replay, by_outputs: bool, wanted: Iterable[Any]
    ) -> Statistics:
        """`wanted` are the original's items. The even and the odd batches each have a drift, to see if they agree."""
        assert self.calibration
        shares = token_shares(self.calibration, stage.kind, self._batches, self.stack.device)[:: self.every]
        items = zip(wanted, self._quantized.waiting(original.step), shares, strict=True)
        moments = moments_for(stage.routed)
        drifts: list[Tensor] = []
        for i, sums in enumerate(self.machine.map(partial(summed, original, quantized, by_outputs), items)):
            moments.add(sums.moments)
            if sums.drift is not None:
                drifts = drifts or [sums.drift.new_zeros(sums.drift.shape, dtype=torch.float32) for _ in range(2)]
                drifts[i % 2] += sums.drift
            self._original.keep(original, i, sums.original)
            self._quantized.keep(quantized, i, sums.quantized)
        return metric_of(moments, self.calibration, stage, original.step == self.stack.head), drifts

    def _experts(self, group: Group, exact: Held, moments: ExpertMoments) -> Iterator[Placed]:
        assert self.calibration
        damping = self.calibration.damping[group.stage.name]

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
        parts, blocks = blocks_of(piece, self.programs[piece.name], read, self._feedbacks.get(piece.name), cross)
        encoded = self.machine.map_encoders(partial(self._encoder.block, curvature), blocks)
        for rows, part in zip(parts, encoded, strict=True):
            yield piece, rows if expert is None else (expert, rows), part

    def _reader(self, piece: Piece, exact: Held, expert: int | None) -> Callable[[Tensor], Tensor]:
        """A function from row numbers to those rows. The head is never held whole."""
        if piece.weight == self.stack.head_weight:
            return partial(self.source.tensor, HEAD)
        matrix = piece.matrix(exact[piece.weight])
        return (matrix if expert is None else matrix[expert]).__getitem__


def steps_left(stack: Stack, journal: Journal) -> list[int]:
    return [step for step in range(ENTRY, stack.head + 1) if not journal.finished(f"step{step}")]
