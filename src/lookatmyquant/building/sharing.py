"""Encoding several GGUF files of a model together, a step at a time.

The original leads: it reads the weights, and finds each stage's H, its factor and the feedback across rows. Each file
follows with its own quantized model on some of the text, which is only for its cross term.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from ..codes.matmul import product
from ..effort import Settings
from ..formats.pieces import Group, Piece
from ..grammar.curvature import Curvature, damped
from ..machine.journal import Journal
from ..measuring.blocks import Encoded
from ..measuring.fitting import Original, fitted_batches, metric_of, token_shares
from ..measuring.repair import error_at
from ..measuring.subject import Subject
from ..model.products import ExpertMoments, moments_for, moments_of, weighted_inputs
from ..model.stack import Held
from ..model.trace import Stage
from ..planning import Calibration
from ..progress import track
from .layers import Builder, Placed, Statistics, steps_left
from .replay import Arrival, Replay, Runner
from .tuning import mean_error

EVERY = 3  # a file follows one batch in this many
TUNED_SHARE = 1 / 3  # of the calibration text, at most
FINE_BITS = 6  # a file of more is so close already that it follows none


def shared_settings(settings: Settings, calibration: Calibration | None) -> Settings:
    if not (calibration and settings.tuning_rounds):
        return settings
    windows = len(calibration.fit) + (0 if calibration.extra is None else len(calibration.extra))
    share = math.ceil(TUNED_SHARE * windows / settings.tuning_rounds)
    return replace(settings, tuning_windows=min(settings.tuning_windows, share))


def encode_together(
    subject: Subject,
    files: Sequence[Mapping[str, str]],
    calibration: Calibration | None,
    settings: Settings,
    journal: Journal,
) -> Sequence[Builder]:
    """For the types of each file, a builder whose steps are all in the journal. No file depends on the others."""
    lead = Lead(subject, calibration, journal)
    followers = [
        Follower(subject, types, calibration, settings, journal, f"file{i}-", lead=lead)
        for i, types in enumerate(files)
    ]
    for step in track(steps_left(subject.stack, journal), f"Encoding the layers of {len(files)} files"):
        with lead.through(step):
            for follower in followers:
                deque(follower.records(step), maxlen=0)
        spent = [series for follower in followers for series in follower.leave(step)]
        journal.finish(f"step{step}", drop=lead.leave(step) + spent)
    return followers


class Lead:
    """The original model, and what it has found in the step in hand."""

    def __init__(self, subject: Subject, calibration: Calibration | None, journal: Journal) -> None:
        self._subject, self._calibration, self._journal = subject, calibration, journal
        self._batches = fitted_batches(calibration, subject.pieces)
        self._runner = Runner("original", subject.stack, journal, self._batches)
        self.original: Original | None = None
        self.metrics: list[Curvature | ExpertMoments] = []  # by position
        self.made: dict[object, list[tuple[Piece, Any, tuple[str, int]]]] = {}  # blocks with no cross term, and where

    @contextmanager
    def through(self, step: int) -> Iterator[None]:
        if self._calibration:
            stack, groups = self._subject.stack, self._subject.pieces.groups[step]
            self.original = Original.read(self._subject, step, self._runner.flow)
            replay = partial(Replay, stack, step, groups, held=self.original.placed)
            for position in range(len(groups)):
                last = position == len(groups) - 1 and step != stack.head
                self.metrics.append(self._metric(replay(position, to_the_end=last), self._calibration))
            if not groups and step != stack.head:
                self._runner.finish(replay(0, to_the_end=True), self._subject.machine.map)
        yield
        self.original, self.metrics, self.made = None, [], {}

    def arrivals(self, position: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The inputs and the stream at a stage, for each batch that is followed."""
        followed = range(0, len(self._batches), EVERY)
        return (self._journal.get(f"arrived{position}", i, self._subject.stack.device) for i in followed)

    def leave(self, step: int) -> list[str]:
        return [*self._runner.leave(step), *(f"arrived{i}" for i in range(len(self._subject.pieces.groups[step])))]

    def _metric(self, replay: Replay, calibration: Calibration) -> Curvature | ExpertMoments:
        stack, stage = self._subject.stack, replay.groups[replay.position].stage
        items = zip(
            self._runner.waiting(replay.step),
            token_shares(calibration, stage.kind, self._batches, stack.device),
            strict=True,
        )
        moments = moments_for(stage.routed)
        for i, (part, arrival) in enumerate(self._subject.machine.map(partial(_led, replay), items)):
            moments.add(part)
            self._runner.keep(replay, i, arrival)
            if i % EVERY == 0 and not stage.routed:
                self._journal.put(f"arrived{replay.position}", i, (arrival.inputs, arrival.stream))
        return metric_of(moments, calibration, stage, replay.step == stack.head)


def _led(replay: Replay, item: tuple[Any, Tensor]) -> tuple[Any, Arrival]:
    arrival = replay(item[0])
    x = weighted_inputs(replay.groups[replay.position].ordered(arrival.inputs), arrival.routing, item[1])
    return moments_of(x, arrival.routing), replace(arrival, routing=None)


class _Recalled(Replay):
    """The original, which has been run already."""

    def __call__(self, item: Any) -> Arrival:
        return Arrival(*item)


@dataclass
class Follower(Builder):
    lead: Lead = field(kw_only=True)
    every = EVERY

    def __post_init__(self) -> None:
        super().__post_init__()
        fine, followed = mean_error(self.subject, self.programs) < error_at(FINE_BITS), self._batches[::EVERY]
        followed = [] if fine or len(followed) < 2 else followed  # a cross term is trusted as far as two halves agree
        self._original = Runner("original", self.stack, self.journal, [], self.name)
        self._quantized = Runner("quantized", self.stack, self.journal, followed, self.name)

    def _read(self, step: int) -> Original:
        assert self.lead.original
        return self.lead.original

    def _statistics(self, stage: Stage, original: Replay, quantized: Replay, by_outputs: bool) -> Statistics:
        metric = self.lead.metrics[original.position]
        if isinstance(metric, ExpertMoments) or self._is_tied(original.step) or not self._quantized.flow.tokens:
            return metric, []
        arrivals = self.lead.arrivals(original.position)
        own, drifts = self._sums(stage, _Recalled(**vars(original)), quantized, by_outputs, arrivals)
        assert isinstance(own, Curvature)
        # The regression needs this file's own H: the original's lacks the noise in its inputs, and the refit then
        # overshoots and diverges. These drifts ask the same refit of the original's H, which the sweep uses.
        h = damped(metric.h, metric.damping)
        return metric, [product(own.solve(drift), h) for drift in drifts]

    def _experts(self, group: Group, exact: Held, moments: ExpertMoments) -> Iterator[Placed]:
        return self._once(group.pieces, None, super()._experts(group, exact, moments))

    def _blocks(
        self,
        piece: Piece,
        read: Callable[[Tensor], Tensor],
        curvature: Curvature | None,
        expert: int | None = None,
        cross: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Iterator[Placed]:
        blocks = super()._blocks(piece, read, curvature, expert, cross)
        return blocks if cross else self._once([piece], expert, blocks)

    def _once(self, pieces: Sequence[Piece], expert: int | None, blocks: Iterator[Placed]) -> Iterator[Placed]:
        """`blocks`, which depend only on the pieces' types, or an earlier file's copy of them."""
        key, made = (expert, *((piece.name, self.programs[piece.name]) for piece in pieces)), self.lead.made
        if key in made:
            for piece, index, place in made[key]:
                packed, kind = self.journal.get(*place)[2], gguf.GGMLQuantizationType[self.programs[piece.name]]
                dense = torch.from_numpy(gguf.dequantize(packed.numpy(), kind))
                yield piece, index, Encoded(packed, dense.to(self.stack.dtype))
        else:
            for piece, index, block in blocks:
                made.setdefault(key, []).append((piece, index, self._place))
                yield piece, index, block
