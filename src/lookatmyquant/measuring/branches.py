"""The real KL of several changes to a model, each alone. They branch off the original at the step that they change."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats.pieces import Piece
from ..machine.journal import Journal
from ..model.flow import Flow, distinct
from ..model.stack import ENTRY, Batch, Held, Stack, batched
from ..planning.caches import by_reader
from ..score.kl import HEAD_ROWS
from .subject import Subject

LARGEST_GAP = 80  # between logits; the exponential of a larger one might not fit in float32

Placed = tuple[Piece, Any, Tensor]  # the index of some rows in the piece's matrix, and their values in the file's order


@dataclass(frozen=True)
class Change:
    blocks: Iterable[Placed] = ()
    caches: Mapping[str, str] = field(default_factory=dict)  # their types


class _Branch(Flow):
    """Up to `start`, its states are the original's. Each later one takes the place of the last."""

    def __init__(self, trunk: Flow, label: str, stack: Stack, journal: Journal, start: int) -> None:
        # A change at the entry can alter the arguments of every layer, and those go by the flow's name.
        super().__init__(label if start == ENTRY else trunk.name, stack, journal, trunk.tokens)
        self.label, self.start = label, start
        self.blocks: list[tuple[Piece, Any, int]] = []  # with the record that has its values

    def series(self, step: int) -> str:
        return self.label if step > self.start else super().series(step)


class Branches:
    """In float32, like the scorer: the rounding of 16-bit passes would outweigh the damage of most pieces."""

    def __init__(self, subject: Subject, windows: Tensor, journal: Journal) -> None:
        self._subject, self._source, self._journal = subject, subject.source, journal
        self._map, self._stack = subject.machine.map, subject.stack.like(torch.float32, {})
        self._trunk, started = Flow("original", self._stack, journal, batched(windows)), time.monotonic()
        self._trunk.run(range(ENTRY, self._stack.head), self._source, self._map, keep=True)
        self._step_seconds = (time.monotonic() - started) / (self._stack.head + 1)

    def seconds(self, starts: Sequence[int]) -> float:
        """Roughly what changes at these steps will take, going by the original's own pass."""
        started = time.monotonic()
        self._compared([self._branch(0, Change())])
        head = (time.monotonic() - started) / 2  # the original's logits were computed too
        return sum(head + (self._stack.head - start) * self._step_seconds for start in starts)

    def start_of(self, piece: Piece) -> int:
        stack = self._stack
        return min(stack.head if name == stack.head_weight else stack.step_of(name) for name in self._names(piece))

    def kls(self, changes: Iterable[Change]) -> list[float]:
        """Each step's weights are read once for all of them. One that changes no value is not run."""
        branches = [self._branch(slot, change) for slot, change in enumerate(changes)]
        stack, tokens = self._stack, distinct(self._trunk.tokens)
        live = [branch for branch in branches if branch.blocks or branch.start < stack.head]
        for step in range(min((branch.start for branch in live), default=stack.head), stack.head):
            held = stack.placed(stack.read(self._source, step, tokens))
            for branch in live:
                if branch.start <= step:
                    branch.advance(step, self._changed(held, branch, tokens), self._map)
        found = dict(zip(live, self._compared(live), strict=True)) if live else {}
        return [found.get(branch, 0.0) for branch in branches]

    def _branch(self, slot: int, change: Change) -> _Branch:
        label, blocks, caches = f"change{slot}", [], self._subject.pieces.layout.caches
        for record, (piece, index, values) in enumerate(change.blocks):
            self._journal.put(f"{label}-values", record, piece.unordered(values))
            blocks.append((piece, index, record))
        readers = by_reader(caches, change.caches)
        starts = [self.start_of(piece) for piece, *_ in blocks] + [c.layers[0] for c in caches if c.name in readers]
        stack = self._stack.like(torch.float32, readers) if readers else self._stack
        branch = _Branch(self._trunk, label, stack, self._journal, min(starts, default=stack.head))
        branch.blocks = blocks
        return branch

    def _names(self, piece: Piece) -> list[str]:
        """A tied table is both the head and the embedding."""
        pieces = self._subject.pieces
        return [piece.weight, pieces.trace.table] if pieces.is_tied(piece) else [piece.weight]

    def _changed(self, held: Held, branch: _Branch, rows: Tensor) -> Held:
        """`rows` are those that are held of the tables, or at the head of the head."""
        stack, changed = self._stack, {}
        tables = [stack.head_weight] if stack.head_weight in held else stack.tables
        for piece, index, record in branch.blocks:
            for name in self._names(piece):
                here: Any = index
                among: slice | Tensor = slice(None)
                if name in tables:
                    here = torch.isin(rows, index).nonzero()[:, 0]
                    among = torch.searchsorted(index, rows[here])
                if name not in held or (name in stack.tables and name not in tables) or not len(here):
                    continue
                if name not in changed:
                    changed[name] = held[name].to(torch.float32, copy=True)
                values = self._journal.get(f"{branch.label}-values", record)[among]
                piece.matrix(changed[name])[here] = values.to(stack.device)
        return held | changed

    def _compared(self, branches: Sequence[_Branch]) -> list[float]:
        stack, vocabulary, parts = self._stack, self._source.config.vocab_size, []
        for start in range(0, vocabulary, HEAD_ROWS):
            rows = slice(start, min(start + HEAD_ROWS, vocabulary))
            held = stack.placed(stack.read(self._source, stack.head, rows))
            heads = [held, *(self._changed(held, branch, torch.arange(rows.start, rows.stop)) for branch in branches)]
            states = zip(*(flow.entering(stack.head) for flow in (self._trunk, *branches)), strict=True)
            parts.append(torch.cat(list(self._map(partial(_gaps, stack, heads), states)), -1))
        mass, mean, spread = torch.stack(parts, 1).double()  # each [parts, branches, tokens]
        share = mass.log_softmax(0)
        return ((share + mean + spread).logsumexp(0) - (share.exp() * mean).sum(0)).mean(1).clamp(min=0).tolist()


def _gaps(stack: Stack, heads: Sequence[Held], states: Sequence[Batch]) -> Tensor:
    """[3, branches, tokens], for part of the vocabulary: the original's log Σ exp(logit), E(d), and log E(e^d) − E(d).

    d is a branch's logit less the original's, whose probabilities E goes by. Over the whole vocabulary, the last is KL.
    The scorer takes it as a difference of two totals, whose rounding can outweigh the KL of one piece at eight bits.
    """

    def logits(held: Held, batch: Batch) -> Tensor:
        with stack.substituted(held):
            return stack.run(stack.head, batch).hidden

    original = next(every := map(logits, heads, states))
    mass, p, found = original.logsumexp(1), original.softmax(1), []
    for gap in (other.sub_(original) for other in every):
        mean = torch.linalg.vecdot(p, gap)
        gap.sub_(mean[:, None]).clamp_(max=LARGEST_GAP)
        found.append(torch.stack([mass, mean, torch.linalg.vecdot(p, gap.expm1().sub_(gap)).log1p()]))
    return torch.stack(found, 1).cpu()
