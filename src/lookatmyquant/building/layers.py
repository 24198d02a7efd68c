"""Encoding a model in order, so that each matrix can make up for the errors before it.

The calibration tokens run through the original and the quantized model side by side. Each matrix is fitted to give
the original's output from the quantized model's input: the cross term.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from ..codes.matmul import linear
from ..grammar.curvature import Curvature, with_lookup
from ..grammar.encode import encode
from ..grammar.nodes import Product
from ..model.products import add_product, weighted
from ..model.source import Source
from ..model.stack import Batch, Stack
from ..model.stepping import Arrival, Run
from ..model.trace import Stage, Trace
from ..planning import Calibration
from ..progress import track


@dataclass(frozen=True)
class Builder:
    source: Source
    stack: Stack
    trace: Trace
    programs: Mapping[str, str]  # by weight
    calibration: Calibration
    tries: int

    def pieces(self) -> Iterator[tuple[str, Product]]:
        """Each piece as it is finished. The stack is left as it was."""
        stack, trace, tokens = self.stack, self.trace, torch.from_numpy(self.calibration.fit)
        original = quantized = stack.enter(tokens)
        if not trace.tied:  # a tied table waits until the end, where it is fitted as the head
            table = encode(self.programs[trace.table], self.source.tensor(trace.table), None, self.tries)
            yield trace.table, table
            with stack.substituted({trace.table: table.dense()}):
                quantized = stack.enter(tokens)

        for layer, stages in enumerate(track(trace.stages, "Encoding the layers")):
            before, after = Run(stack, layer, stages, original), Run(stack, layer, stages, quantized)
            dense: dict[str, Tensor] = {}  # the stage just finished, which the next step of `after` runs
            for stage in stages:
                with stack.substituted(dense):
                    arrivals = after.advance()
                encoded = self._fit(stage, before.advance(), arrivals)
                yield from encoded.items()
                dense = {name: piece.dense() for name, piece in encoded.items()}
            with stack.substituted(dense):
                quantized = after.finish()
            original = before.finish()

        yield from self._fit(trace.head, self._at_head(original), self._at_head(quantized)).items()

    def _at_head(self, batches: Sequence[Batch]) -> list[Arrival]:
        return [Arrival(self.stack.head_inputs(batch.hidden), None) for batch in batches]

    def _fit(self, stage: Stage, original: Sequence[Arrival], quantized: Sequence[Arrival]) -> dict[str, Product]:
        emphasis = torch.from_numpy(self.calibration.emphasis[stage.kind]).float().exp().flatten()
        first = next(iter(stage.linears.values())).weight
        h = torch.zeros(first.shape[1], first.shape[1])
        # Σ drift·xᵀ. The drift is in the residual stream if the stage writes to it, and otherwise in its inputs.
        # Odd and even batches are summed apart, to see how far they agree.
        drifts = torch.zeros(2, *(first.shape if stage.stream else h.shape))
        by_batch = emphasis.split(len(original[0].inputs))
        for want, got, shares, drift in zip(original, quantized, by_batch, cycle(drifts), strict=False):
            x, lost = weighted(got.inputs, shares), want.inputs - got.inputs
            if want.stream is not None and got.stream is not None:
                lost = linear(lost, first) + (want.stream - got.stream)
            add_product(h, x, x)
            add_product(drift, weighted(lost, shares), x)
        if stage is self.trace.head:
            h = with_lookup(h, self.calibration.lookup)
        curvature = Curvature(h, self.calibration.damping[stage.name])
        encoded = {}
        for name in stage.linears:
            weight = self.source.tensor(name).float()
            one, other = (drift if stage.stream else linear(weight, drift.T) for drift in drifts)
            cross = (one + other) * curvature.agreement(one, other)
            encoded[name] = encode(self.programs[name], weight, curvature, self.tries, cross)
        return encoded
