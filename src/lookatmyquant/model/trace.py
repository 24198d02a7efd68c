"""Finding a model's pieces and stages by running it once."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .source import Source
from .stack import Stack, intercepted

TINY = 1024  # weights; a smaller matrix stays in float


@dataclass(frozen=True)
class Stage:
    """Matrices that read the same tensor, and so share its statistics."""

    linears: dict[str, nn.Linear]  # by the name of the weight
    stream: nn.Module | None  # if the stage's output is added to the residual stream, a module that read it just before

    @property
    def name(self) -> str:
        return next(iter(self.linears))

    @property
    def kind(self) -> str:
        """What this stage is called in every layer."""
        return re.sub(r"\.\d+\.", ".*.", self.name, count=1)


@dataclass(frozen=True)
class Trace:
    table: str  # name of the embedding's weight
    head: Stage  # its weight has the table's name if they are tied
    stages: list[list[Stage]]  # each layer's, in the order that they run

    @property
    def tied(self) -> bool:
        return self.table == self.head.name

    @property
    def pieces(self) -> list[str]:
        matrices = [name for layer in self.stages for stage in layer for name in stage.linears]
        return list(dict.fromkeys([self.table, *matrices, self.head.name]))


def possible_pieces(source: Source) -> list[str]:
    """Every weight that tracing could find to be a piece, known before any weight is fetched."""
    return [name for name, shape in source.shapes.items() if len(shape) == 2 and math.prod(shape) >= TINY]


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    input: Tensor
    output: Any


@torch.no_grad()
def trace(stack: Stack) -> Trace:
    names = {parameter: name for name, parameter in stack.model.named_parameters()}
    [batch] = stack.enter(torch.arange(1, 5)[None])
    calls: list[_Call] = []

    def record(module: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        output = forward(*arguments, **options)
        if arguments:
            calls.append(_Call(module, arguments[0], output))
        return output

    stages = []
    for index, layer in enumerate(stack.layers):
        calls.clear()
        with intercepted({module: partial(record, module) for module in layer.modules() if module is not layer}):
            batch = stack.run(index, batch)
        stages.append(_stages(calls, batch.hidden, names))
    table, head = stack.model.get_input_embeddings(), stack.model.get_output_embeddings()
    return Trace(names[table.weight], Stage({names[head.weight]: head}, None), stages)


def _among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(torch.equal(tensor, other) for other in others)


def _stages(calls: list[_Call], output: Tensor, names: dict[Tensor, str]) -> list[Stage]:
    def stream(position: int) -> nn.Module | None:
        added, later = calls[position].output, [output, *(call.input for call in calls[position + 1 :])]
        for call in calls[:position]:
            if call.input.shape != added.shape:
                continue
            total = call.input + added  # says nothing if one term is lost in the other
            if not _among(total, [call.input, added]) and _among(total, later):
                return call.module
        return None

    stages: dict[int, Stage] = {}
    for position, call in enumerate(calls):
        if isinstance(call.module, nn.Linear) and call.module.weight.numel() >= TINY:
            stage = stages.setdefault(id(call.input), Stage({}, stream(position)))
            stage.linears[names[call.module.weight]] = call.module
    return list(stages.values())
