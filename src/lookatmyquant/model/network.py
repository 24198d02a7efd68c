"""A model's parameters as the grammar's nouns, joined where running the model shows that they share an index."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..codes.float_formats import WIDE, Wide
from ..errors import InputError
from ..grammar.inputs import Inputs
from ..grammar.network import Matrix
from .source import Source
from .stack import Batch, Stack
from .trace import TINY, Stage, Trace, trace

EXACT = 1e-4  # of the output's size; float32 noise is a hundred times less


class Nouns:
    """One model in float32, with its stages and what feeds each of them."""

    def __init__(self, source: Source) -> None:
        self.source, self.model = source, source.load(torch.float32)
        self.stack = Stack(self.model)
        self.trace = trace(self.stack)
        inside = set(self.stack.layers.parameters())
        pieces = {name for name in self.matrices if isinstance(self.stack.sites[name], nn.Linear)}
        for name, parameter in self.model.named_parameters():
            if parameter in inside and parameter.ndim > 1 and parameter.numel() >= TINY and name not in pieces:
                raise _unsupported(source, f"{name} is not the weight of a plain linear layer")
        if not self.matrices:
            raise _unsupported(source, f"its layers have no matrix of {TINY} weights or more")
        self.neighbours = _neighbours(self.stack, self.trace)

    @property
    def matrices(self) -> list[str]:
        """The layers' matrices, which programs act on."""
        return [name for layer in self.trace.stages for stage in layer for name in stage.linears]

    def floats(self, name: str) -> Wide:
        """The type in which the checkpoint holds a parameter. One that a program has added follows the embedding."""
        if name.endswith(".epsilon"):
            return "f32"
        dtype = self.source.dtype(name if name in self.source.shapes else self.trace.table)
        return next(format for format, code in WIDE.items() if code.dtype == dtype)

    def matrix(self, name: str, reads: str = "in", writes: str = "out") -> Matrix:
        parameter = self.model.get_parameter(name).data
        values = torch.atleast_1d(parameter)
        return Matrix((reads, writes), values.reshape(len(values), -1).T, self.floats(name))

    def module(self, module: str, reads: str, writes: str) -> dict[str, Matrix]:
        """The weight and any bias of a linear layer or a norm."""
        found = self.model.get_submodule(module)
        nodes = {f"{module}.weight": self.matrix(f"{module}.weight", reads, writes)}
        if getattr(found, "bias", None) is not None:
            return nodes | {f"{module}.bias": self.matrix(f"{module}.bias", "one", writes)}
        return {name: replace(matrix, gain=not isinstance(found, nn.Linear)) for name, matrix in nodes.items()}

    def layer(self, layer: int, seen: Callable[[Stage], Mapping[str, Inputs]]) -> dict[str, Matrix]:
        """A layer's matrices, and whatever a scale on their inputs could be folded into."""
        nodes: dict[str, Matrix] = {}
        for stage in self.trace.stages[layer]:
            neighbour, inputs = self.neighbours.get(stage.name), seen(stage)
            index = f"{neighbour}.out" if neighbour else f"{module_of(stage.name)}.in"
            if neighbour and f"{neighbour}.weight" not in nodes:
                nodes |= self.module(neighbour, f"{neighbour}.in", index)
            for name in stage.linears:
                nodes |= self.module(module_of(name), index, f"{module_of(name)}.out")
                nodes[name] = replace(nodes[name], seen=inputs)
        return nodes

    def shaped(self, name: str, dense: Tensor) -> Tensor:
        """A matrix's [rows, columns] with as many axes as its parameter."""
        parameter = self.model.get_parameter(name)
        return (dense if parameter.ndim == 2 else dense.reshape(-1, *parameter.shape[1:])).contiguous()


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _unsupported(source: Source, reason: str) -> InputError:
    return InputError(f"Programs cannot run on {source.name}: {reason}. Use a model built as Llama is.")


def _neighbours(stack: Stack, found: Trace) -> dict[str, str]:
    """For each stage that has one, the module whose outputs can be scaled to undo a scale on the stage's columns."""
    names = {module: name for name, module in stack.model.named_modules()}
    [batch] = stack.enter(torch.arange(1, 5)[None])
    neighbours: dict[str, str] = {}
    by_design = {}
    for index, (layer, stages) in enumerate(zip(stack.layers, found.stages, strict=True)):
        run = partial(stack.run, index, batch)
        design = tuple((name, parameter.shape) for name, parameter in layer.named_parameters())
        if design not in by_design:
            by_design[design] = [_neighbour(stack, names[layer], stage, run) for stage in stages]
        neighbours |= {s.name: f"{names[layer]}.{n}" for s, n in zip(stages, by_design[design], strict=True) if n}
        batch = run()
    return neighbours


def _neighbour(stack: Stack, layer: str, stage: Stage, run: Callable[[], Batch]) -> str | None:
    """Try each module of the right width, and see whether the layer's output stays the same."""
    scale, wanted = torch.linspace(0.5, 2, stack.sites[stage.name].weight.shape[1]), run().hidden
    readers = {name: stack.sites[name].weight / scale for name in stage.linears}
    errors = {}
    for name, module in stack.model.get_submodule(layer).named_modules():
        own = dict(module.named_parameters(f"{layer}.{name}", recurse=False))
        plain = f"{layer}.{name}.weight" in own and not own.keys() & readers.keys()
        if plain and all(parameter.shape[:1] == scale.shape for parameter in own.values()):
            scaled = {key: (p.movedim(0, -1) * scale).movedim(-1, 0) for key, p in own.items()}
            with stack.substituted(readers | scaled):
                errors[name] = (run().hidden - wanted).norm().item()
    best = min(errors, key=errors.__getitem__, default=None)
    return best if best and errors[best] <= EXACT * wanted.norm() else None
