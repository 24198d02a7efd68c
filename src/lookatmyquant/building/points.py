"""The residual stream as a row of points, each with the matrices that write to it and read from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..codes.matmul import product
from ..errors import InputError
from ..grammar.encode import checked
from ..grammar.lossy import EPSILON
from ..grammar.network import STREAM, Matrix, Network
from ..grammar.word import Word
from ..machine.journal import Journal
from ..model.flow import Flow, distinct
from ..model.network import EXACT, Nouns, holding, module_of
from ..model.rewritten import Rewritten
from ..model.shortcuts import NORMS, SHORTCUTS, attend, feed_forward
from ..model.stack import ENTRY, Batch, Held, Stack
from ..model.trace import Stage
from ..progress import track
from .steps import Show, reaching, rewritten

ROW_BY_ROW = {"fit_to", "fold", "rotate", "truncate", "epsilon"}  # words that treat each row of a table alone


@dataclass(frozen=True)
class Point:
    """Names are of modules. The embedding writes the first point, and no skip connection leaves the last."""

    writers: list[str]
    arriving: str | None  # skip connection
    norm: str
    readers: list[str]
    leaving: str | None
    step: int  # that its writers are in
    halfway: bool  # through that layer, after the attention

    @property
    def matrices(self) -> tuple[str, ...]:
        return tuple(f"{name}.weight" for name in self.writers + self.readers)

    @property
    def table(self) -> str | None:
        """The embedding's name or the head's, if either is here."""
        return self.matrices[0] if not self.arriving else None if self.leaving else self.matrices[-1]


class Stream:
    """A model's points, and its layers with a shortcut on each skip connection."""

    def __init__(self, nouns: Nouns) -> None:
        self.nouns, plain = nouns, nouns.stack
        llamas = all([bool(s.stream) for s in stages] == [False, True, False, True] for stages in nouns.trace.stages)
        missed = any(plain.step_of(name) != ENTRY and name not in nouns.matrices for name in plain.sites)
        if plain.boxed or missed or not llamas or not hasattr(nouns.source.config, "rms_norm_eps"):
            raise self._refusal()
        try:
            self.stack = Stack(nouns.source.config, torch.float32, shortcuts=True)
        except AttributeError as error:
            raise self._refusal() from error
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.stack.model.state_dict().items()}
        self.points = list(self._points())
        self.names = [name for point in self.points for name in point.matrices]

    def check(self, weights: Rewritten) -> None:
        """Refuse the model unless each step, with shortcuts that do nothing, computes just what it did before."""
        batch = Batch(probe := torch.arange(1, 9)[None])
        for step in range(ENTRY, self.stack.head + 1):
            with holding(self.nouns.stack, weights.source, step, probe[0]):
                wanted = self.nouns.stack.run(step, batch)
            with holding(self.stack, weights, step, probe[0]):
                try:
                    error = (self.stack.run(step, batch).hidden - wanted.hidden).norm()
                except (AttributeError, TypeError, RuntimeError) as failure:
                    raise self._refusal() from failure
            if not error <= EXACT * wanted.hidden.norm():
                raise self._refusal()
            batch = wanted

    def needed_whole(self, steps: Sequence[Word]) -> list[str]:
        """Those of the embedding and the head whose rows some step compares with one another, as `clip` may."""
        allowed = {self.nouns.trace.table: ROW_BY_ROW | {"centre"}, self.stack.head_weight: ROW_BY_ROW}
        return [name for name, words in allowed.items() if any(s.name not in words for s in reaching(steps, name))]

    def _points(self) -> Iterator[Point]:
        def modules(stage: Stage) -> list[str]:
            return [module_of(name) for name in stage.linears]

        found, model = self.nouns.trace, self.stack.model
        writers, arriving, place = [module_of(found.table)], None, (ENTRY, False)
        for step, stages in enumerate(found.stages):
            layer = f"{self.stack.path}.{step}"
            for norm, skip, reading, writing in zip(NORMS, SHORTCUTS, stages[::2], stages[1::2], strict=True):
                yield Point(writers, arriving, f"{layer}.{norm}", modules(reading), f"{layer}.{skip}", *place)
                writers, arriving, place = modules(writing), f"{layer}.{skip}", (step, norm == NORMS[0])
        yield Point(writers, arriving, f"{model.base_model_prefix}.norm", modules(found.head), None, *place)

    def _refusal(self) -> InputError:
        return InputError(
            f"each('point', ...) cannot run on {self.nouns.source.name}. It needs Llama's layers: attention, then an "
            "MLP, each behind a plain RMS norm and added straight to the stream. Use another program."
        )


class Walk:
    """Rewrites `weights` a point at a time, so that each point sees the changes before it."""

    def __init__(
        self, stream: Stream, steps: Sequence[Word], weights: Rewritten, batches: Sequence[Tensor], journal: Journal
    ) -> None:
        self._stream, self._steps, self._weights, self._journal = stream, steps, weights, journal
        self._nouns, self._stack = stream.nouns, stream.stack
        self._flow = Flow("stream", stream.stack, journal, batches)
        self._reached = 0  # points that the tokens have been taken to

    def run(self, show: Show | None) -> None:
        for index in track(range(len(self._stream.points)), "Rewriting the stream"):
            self._rewrite(index, show if index == 0 else None)
        self._journal.finish("walk", drop=map(self._flow.series, range(self._stack.head + 1)))

    def _rewrite(self, index: int, show: Show | None) -> None:
        """With a table, the steps first run on the rows that the tokens look up, and then on each block of rows."""
        point, covariances = self._stream.points[index], []
        every, table = torch.arange(self._nouns.source.config.vocab_size), point.table
        whole = table in self._stream.needed_whole(self._steps)
        rows = every if whole else distinct([every[:1], *(() if point.arriving else self._flow.tokens)])

        def measured(network: Network) -> Tensor:
            covariances.append(self._covariance(index, self._changes(network), rows))
            return covariances[-1]

        def again(rows: Tensor, show: Show | None = None) -> Network:
            known = iter(covariances)
            return rewritten(self._steps, self._network(point, rows, lambda _: next(known)), show)

        changes = self._changes(rewritten(self._steps, self._network(point, rows, measured)))
        if show:
            again(every, show)
        if table and not whole:
            # Blocks are as large as a layer, since each repeats the search for any principal axes.
            blocks = every.split(max(1, self._nouns.layer_weights // self._weights.shapes[table][1]))
            del changes[table]
            self._weights.put(table, (self._changes(again(block))[table] for block in blocks))
        for name, weight in changes.items():
            self._weights.put(name, [weight])

    def _network(self, point: Point, rows: Tensor, covariance: Callable[[Network], Tensor]) -> Network:
        """With only these `rows` of its table."""
        nouns, modules = self._nouns, {*point.writers, point.arriving, point.norm, *point.readers, point.leaving}
        names = (name for name in self._weights.shapes if module_of(name) in modules)
        held = {name: self._weights.tensor(name, rows if name == point.table else None).float() for name in names}
        nodes: dict[str, Matrix] = {}
        for name in point.writers:
            nodes |= nouns.module(held, name, f"{name}.in", STREAM)
        if point.arriving:
            nodes[f"{point.arriving}.weight"] = nouns.matrix(held, f"{point.arriving}.weight", "previous", STREAM)
        else:  # a table's rows are its inputs
            [(name, table)] = nodes.items()
            nodes[name] = Matrix(("token", STREAM), table.values.T, table.floats)
        nodes |= nouns.module(held, point.norm, "one", STREAM)
        nodes[f"{point.norm}.epsilon"] = nouns.matrix(held, f"{point.norm}.epsilon", "one", EPSILON)
        for name in point.readers + ([point.leaving] if point.leaving else []):
            nodes[f"{name}.weight"] = nouns.matrix(held, f"{name}.weight", STREAM, f"{name}.out")
        return Network(nodes, point.matrices, stream=covariance, skip=point.leaving and f"{point.leaving}.weight")

    def _changes(self, network: Network) -> Held:
        weights = {}
        for name, matrix in network.matrices.items():
            if matrix.outer or matrix.rule or matrix.group:
                raise InputError("Inside each('point', ...) no node can be split out of a matrix. Do that afterwards.")
            dense = matrix.values if name == self._nouns.trace.table else matrix.values.T
            weights[name] = checked(self._nouns.shaped(name, dense), name)
        return weights

    def _covariance(self, index: int, changes: Held, rows: Tensor) -> Tensor:
        for point in self._stream.points[self._reached : index]:
            self._advance(point)
        self._reached, point, total = index, self._stream.points[index], torch.zeros((), dtype=torch.float64)
        with holding(self._stack, self._weights, point.step, rows), self._stack.substituted(changes):
            for i in range(len(self._flow.tokens)):
                x = self._arrival(point, i).flatten(0, -2)
                total = total + product(x.T, x).double()
        return checked(total, "the stream")

    def _advance(self, point: Point) -> None:
        """What is halfway through a layer waits where the layer's output will."""
        flow = self._flow
        if point.step == ENTRY:
            return flow.pass_through(ENTRY, self._weights, map)
        with holding(self._stack, self._weights, point.step):
            for i in range(len(flow.tokens)):
                flow.put(point.step, i, Batch(self._arrival(point, i)))
        flow.finish(point.step)

    def _arrival(self, point: Point, i: int) -> Tensor:
        """Batch `i` of the stream, from the point before."""
        if point.step == ENTRY:
            return self._stack.run(ENTRY, self._flow.batch(ENTRY, i)).hidden
        layer = self._stack.layers[point.step]
        if point.halfway:
            batch = self._flow.batch(point.step, i)
            return attend(layer, batch.hidden, **batch.calls[point.step][1])
        return feed_forward(layer, self._flow.batch(point.step + 1, i).hidden)
