"""A model's parameters as the grammar's nouns, joined where running the model shows that they share an index."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from ..codes.float_formats import WIDE, Wide
from ..errors import InputError
from ..grammar.inputs import Inputs
from ..grammar.network import Matrix
from .sites import Experts
from .source import Source
from .stack import ENTRY, Batch, Held, Stack, Weights
from .stored import Rows, indices
from .trace import TINY, Stage, trace

EXACT = 1e-4  # of the output's size; float32 noise is a hundred times less


class Nouns:
    """A model's stages, and what feeds each of them. It holds no weights: its methods are given those in hand."""

    def __init__(self, source: Source) -> None:
        self.source, self.stack = source, Stack(source.config, torch.float32)
        if any(isinstance(site, Experts) for site in self.stack.sites.values()):
            raise InputError(
                f"Programs cannot run on {source.name}: its layers hold stacks of experts. Use `lamq compile`."
            )
        self.trace = trace(self.stack)
        self.matrices = [name for layer in self.trace.stages for stage in layer for name in stage.linears]
        for name, parameter in self.stack.layers.named_parameters(self.stack.path):
            large = parameter.ndim > 1 and parameter.numel() >= TINY
            kernel = isinstance(self.stack.model.get_submodule(module_of(name)), nn.Conv1d)
            if large and not kernel and name not in self.matrices:
                raise _unsupported(source, f"{name} is not the weight of a plain linear layer")
        if not self.matrices:
            raise _unsupported(source, f"its layers have no matrix of {TINY} weights or more")

    @cached_property
    def layer_weights(self) -> int:
        """In the largest layer."""
        return max(self.stack.size(step, self.source.shapes) for step in range(self.stack.head))

    def matrix(self, held: Held, name: str, reads: str = "in", writes: str = "out") -> Matrix:
        return Matrix((reads, writes), self._rows(name, held[name]).T, floats_of(self.source, name))

    def module(self, held: Held, module: str, reads: str, writes: str) -> dict[str, Matrix]:
        """The weight and any bias of a linear layer or a norm."""
        weight, bias = f"{module}.weight", f"{module}.bias"
        matrix = self.matrix(held, weight, reads, writes)
        if bias in held:
            return {weight: matrix, bias: self.matrix(held, bias, "one", writes)}
        return {weight: replace(matrix, gain=held[weight].ndim == 1)}

    def layer(self, held: Held, layer: int, seen: Callable[[Stage], Mapping[str, Inputs]]) -> dict[str, Matrix]:
        """A layer's matrices, and whatever a scale on their inputs could be folded into."""
        nodes: dict[str, Matrix] = {}
        for stage in self.trace.stages[layer]:
            neighbour, inputs = self.neighbours.get(stage.name), seen(stage)
            index = f"{neighbour}.out" if neighbour else f"{module_of(stage.name)}.in"
            if neighbour and f"{neighbour}.weight" not in nodes:
                nodes |= self.module(held, neighbour, f"{neighbour}.in", index)
            for name in stage.linears:
                nodes |= self.module(held, module_of(name), index, f"{module_of(name)}.out")
                nodes[name] = replace(nodes[name], seen=inputs)
        return nodes

    def shaped(self, name: str, dense: Tensor) -> Tensor:
        """A matrix's [rows, columns] with the axes that its parameter has."""
        shape = self.source.shapes.get(name) or (() if name.endswith(".epsilon") else dense.shape)
        dense = as_stored(self.source, name, dense) if len(shape) == 2 else dense.reshape(-1, *shape[1:])
        return dense.contiguous()

    @cached_property
    def neighbours(self) -> dict[str, str]:
        """For each stage that has one, the module whose outputs can be scaled to undo a scale on the stage's columns.

        The first layer of each design is run to find them, on random weights: its own may hide what a module does.
        """
        stack, stages = self.stack, self.trace.stages
        designs = [[(name, p.shape) for name, p in layer.named_parameters()] for layer in stack.layers]
        firsts = [designs.index(design) for design in designs]
        batch, found, noise = Batch(torch.arange(1, 5)[None]), {}, _Noise(self.source)
        for step in range(ENTRY, max(firsts) + 1):
            with holding(stack, noise, step, batch.hidden[0] if step == ENTRY else None) as held:
                if step in firsts:
                    found[step] = [self._neighbour(held, step, stage, batch) for stage in stages[step]]
                batch = stack.run(step, batch)
        return {
            stage.name: f"{stack.path}.{step}.{module}"
            for step, first in enumerate(firsts)
            for stage, module in zip(stages[step], found[first], strict=True)
            if module
        }

    def _neighbour(self, held: Held, step: int, stage: Stage, batch: Batch) -> str | None:
        """Try each module of the right width, and see whether the layer's output stays the same."""
        rows = {name: self._rows(name, weight) for name, weight in held.items()}
        scale, wanted = torch.linspace(0.5, 2, rows[stage.name].shape[1]), self.stack.run(step, batch).hidden
        readers = {name: self.shaped(name, rows[name] / scale) for name in stage.linears}
        errors = {}
        for module in (module_of(name) for name in held if name.endswith(".weight") and name not in readers):
            own = [name for name in (f"{module}.weight", f"{module}.bias") if name in held]
            if all(len(rows[name]) == len(scale) for name in own):
                with self.stack.substituted(readers | {n: self.shaped(n, rows[n] * scale[:, None]) for n in own}):
                    errors[module] = (self.stack.run(step, batch).hidden - wanted).norm().item()
        best = min(errors, key=errors.__getitem__, default=None)
        if best is None or not errors[best] <= EXACT * wanted.norm():
            return None
        return best.removeprefix(f"{self.stack.path}.{step}.")

    def _rows(self, name: str, weight: Tensor) -> Tensor:
        """[rows, columns]. A vector is one column."""
        values = torch.atleast_1d(as_stored(self.source, name, weight))
        return values.reshape(len(values), -1)


class _Noise:
    """Weights that keep a layer's values near 1."""

    def __init__(self, source: Source) -> None:
        self._source, self._generator = source, torch.Generator().manual_seed(0)

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        shape = self._source.shape(name)
        values = torch.rand(
            shape if rows is None else (len(indices(shape[0], rows)), *shape[1:]), generator=self._generator
        )
        return values.sub_(0.5).mul_(3 * shape[-1] ** -0.5) if shape[1:] else values.add_(0.5)


@contextmanager
def holding(stack: Stack, weights: Weights, step: int, rows: Rows = None) -> Iterator[Held]:
    """Within the block, the model has one step's weights. Afterwards they are let go."""
    held = stack.placed(stack.read(weights, step, rows))
    with stack.substituted(held):
        yield held
    held.clear()


def as_stored(source: Source, name: str, weight: Tensor) -> Tensor:
    """Programs and native files have every matrix as [out, in], where GPT-2 has [in, out]. This is its own inverse."""
    return weight.mT if name in source.transposed else weight


def floats_of(source: Source, name: str) -> Wide:
    """The type in which the checkpoint holds a parameter. One that a program has added follows the embedding."""
    if name.endswith(".epsilon"):
        return "f32"
    dtype = source.dtype(name if name in source.shapes else next(iter(source.shapes)))
    return next(format for format, code in WIDE.items() if code.dtype == dtype)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _unsupported(source: Source, reason: str) -> InputError:
    return InputError(f"Programs cannot run on {source.name}: {reason}. Use a model built as Llama is.")
