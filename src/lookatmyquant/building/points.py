"""The residual stream as a row of points, each with the matrices that write to it and read from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..codes.matmul import product
from ..errors import InputError
from ..grammar.encode import checked
from ..grammar.lossy import EPSILON
from ..grammar.network import STREAM, Matrix, Network
from ..model.network import EXACT, Nouns, module_of
from ..model.shortcuts import NORMS, SHORTCUTS, add_shortcuts, attend, feed_forward, install
from ..model.stack import Batch
from ..model.trace import Stage
from ..progress import track


@dataclass(frozen=True)
class Point:
    """Names are of modules. The embedding writes the first point, and no skip connection leaves the last."""

    writers: list[str]
    arriving: str | None  # skip connection
    norm: str
    readers: list[str]
    leaving: str | None
    advance: Callable[[Batch], Batch]  # from the point before


class Walk:
    """Rewrites a model in place, a point at a time, so that each point sees the changes before it."""

    def __init__(self, nouns: Nouns, tokens: Tensor) -> None:
        self._nouns, self._tokens = nouns, tokens
        _give_shortcuts(nouns)
        self._points = list(_points(nouns))
        self.names = [f"{name}.weight" for point in self._points for name in point.writers + point.readers]

    def run(self, rewrite: Callable[[Network, bool], Network]) -> None:
        """`rewrite` is told whether the point is the first."""
        self._batches: list[Batch] = []
        self._reached = 0  # points that the batches have been advanced through
        for index, point in enumerate(track(self._points, "Rewriting the stream")):
            matrices = self._matrices(point)
            focus = tuple(f"{name}.weight" for name in point.writers + point.readers)
            skip = point.leaving and f"{point.leaving}.weight"
            network = Network(matrices, focus, stream=partial(self._covariance, index), skip=skip)
            install(self._nouns.model, self._weights(rewrite(network, index == 0)))

    def _matrices(self, point: Point) -> dict[str, Matrix]:
        nouns = self._nouns
        nodes: dict[str, Matrix] = {}
        for name in point.writers:
            nodes |= nouns.module(name, f"{name}.in", STREAM)
        if point.arriving:
            nodes[f"{point.arriving}.weight"] = nouns.matrix(f"{point.arriving}.weight", "previous", STREAM)
        else:  # a table's rows are its inputs
            [(name, table)] = nodes.items()
            nodes[name] = Matrix(("token", STREAM), table.values.T, table.floats)
        nodes |= nouns.module(point.norm, "one", STREAM)
        nodes[f"{point.norm}.epsilon"] = nouns.matrix(f"{point.norm}.epsilon", "one", EPSILON)
        for name in point.readers + ([point.leaving] if point.leaving else []):
            nodes[f"{name}.weight"] = nouns.matrix(f"{name}.weight", STREAM, f"{name}.out")
        return nodes

    def _weights(self, network: Network) -> dict[str, Tensor]:
        weights = {}
        for name, matrix in network.matrices.items():
            if matrix.outer or matrix.rule or matrix.group:
                raise InputError("Inside each('point', ...) no node can be split out of a matrix. Do that afterwards.")
            dense = matrix.values if name == self._nouns.trace.table else matrix.values.T
            weights[name] = checked(self._nouns.shaped(name, dense), name)
        return weights

    def _covariance(self, index: int, network: Network) -> Tensor:
        for point in self._points[self._reached : index]:
            self._batches = self._arrivals(point)
        self._reached = index
        with self._nouns.stack.substituted(self._weights(network)):
            streams = [batch.hidden.flatten(0, -2) for batch in self._arrivals(self._points[index])]
        return checked(sum((product(x.T, x).double() for x in streams), torch.zeros(())), "the stream")

    def _arrivals(self, point: Point) -> list[Batch]:
        return [point.advance(b) for b in (self._batches if point.arriving else self._nouns.stack.enter(self._tokens))]


def _give_shortcuts(nouns: Nouns) -> None:
    """Refuse the model unless it computes just what it did before."""
    probe = torch.arange(1, 9)[None]
    wanted = nouns.model(probe, use_cache=False).logits
    try:
        add_shortcuts(nouns.model)
        same = (nouns.model(probe, use_cache=False).logits - wanted).norm() <= EXACT * wanted.norm()
    except (AttributeError, TypeError, RuntimeError):
        same = False
    shape = [[bool(stage.stream) for stage in stages] for stages in nouns.trace.stages]
    if not same or any(adds != [False, True, False, True] for adds in shape):
        raise InputError(
            f"each('point', ...) cannot run on {nouns.source.name}. It needs Llama's layers: attention, then an MLP, "
            "each behind a plain RMS norm and added straight to the stream. Use another program."
        )


def _points(nouns: Nouns) -> Iterator[Point]:
    names = {module: name for name, module in nouns.model.named_modules()}

    def modules(stage: Stage) -> list[str]:
        return [module_of(name) for name in stage.linears]

    writers, arriving = [module_of(nouns.trace.table)], None
    advance: Callable[[Batch], Batch] = replace
    for index, (layer, stages) in enumerate(zip(nouns.stack.layers, nouns.trace.stages, strict=True)):
        halves = (
            lambda b, layer=layer, index=index: replace(b, hidden=attend(layer, b.hidden, **b.calls[index][1])),
            lambda b, layer=layer: replace(b, hidden=feed_forward(layer, b.hidden)),
        )
        for norm, skip, reading, writing, half in zip(NORMS, SHORTCUTS, stages[::2], stages[1::2], halves, strict=True):
            leaving = f"{names[layer]}.{skip}"
            yield Point(writers, arriving, f"{names[layer]}.{norm}", modules(reading), leaving, advance)
            writers, arriving, advance = modules(writing), leaving, half
    yield Point(writers, arriving, names[nouns.model.base_model.norm], modules(nouns.trace.head), None, advance)
