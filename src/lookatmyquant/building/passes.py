"""Calibration tokens on their way through the original model and the changed one, started only when a word asks."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from ..codes.matmul import product
from ..grammar.inputs import Inputs, Summing, Sums
from ..grammar.network import Judge, Network
from ..machine.journal import Journal
from ..model.flow import Flow
from ..model.network import Nouns, module_of
from ..model.stack import ENTRY, Stack, Weights, intercepted
from ..model.trace import Stage

JUDGE_TOKENS = 4096  # for a search that must run the model for each option


class Passes:
    """Every stage of a layer takes its inputs from one pass through it, before any of its matrices has changed.

    The caller keeps that layer's weights in `stack` while its words run.
    """

    def __init__(
        self, nouns: Nouns, stack: Stack, weights: Mapping[str, Weights], batches: Sequence[Tensor], journal: Journal
    ) -> None:
        """`weights` are those of the "original" model and of the "changed" one."""
        self._nouns, self._stack, self._weights = nouns, stack, weights
        self._flows = {data: Flow(data, stack, journal, batches) for data in weights}
        self._reached = dict.fromkeys(weights, ENTRY)  # the last step that the tokens have entered
        self._tokens = sum(batch.numel() for batch in batches)

    def seen(self, layer: int) -> Callable[[Stage], dict[str, Inputs]]:
        sums, drifts = cache(partial(self._sums, layer)), cache(partial(self._drifts, layer))
        leading = self._leading(layer)
        return lambda stage: {
            "original": Inputs(lambda: sums("original")[stage.name]),
            "changed": Inputs(
                lambda: sums("changed")[stage.name], (lambda: drifts()[stage.name]) if stage in leading else None
            ),
        }

    def judge(self, layer: int, network: Network, names: list[str]) -> Judge:
        """Squared error at the output of the smallest module that holds the whole stage, such as the attention."""
        stage = next(stage for stage in self._nouns.trace.stages[layer] if names[0] in stage.linears)
        path = stage.name
        while not all(name.startswith(f"{path}.") for name in stage.linears):
            path = module_of(path)
        block, calls = self._stack.model.get_submodule(path), []

        def record(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            output = forward(*arguments, **options)
            calls.append((partial(forward, *arguments, **options), _first(output)))
            return output

        def weights(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: self._nouns.shaped(name, matrix.T) for name, matrix in values.items()}

        def error(values: Mapping[str, Tensor]) -> float:
            with self._stack.substituted(before | weights(values)):
                return sum((_first(call()) - wanted).square().sum().item() for call, wanted in calls)

        flow = self._flow(network.data, layer)
        before = weights({name: matrix.contracted() for name, matrix in network.matrices.items()})
        with self._stack.substituted(before), intercepted({block: record}):
            for i in range(0, len(flow.tokens), -(-self._tokens // JUDGE_TOKENS)):
                self._stack.run(layer, flow.batch(layer, i))
        return error

    def leave(self, layer: int) -> None:
        """Take the tokens through a finished layer now, so that it and the next are not held together."""
        for data, flow in self._flows.items():
            if self._reached[data] == layer < self._stack.head - 1:
                self._flow(data, layer + 1)
            flow.finish(layer)

    def _flow(self, data: str, layer: int) -> Flow:
        """Brought as far as the start of `layer`."""
        flow = self._flows[data]
        for step in range(self._reached[data], layer):
            flow.run([step], self._weights[data], map)
            self._reached[data] = step + 1
        return flow

    def _leading(self, layer: int) -> list[Stage]:
        """The stages that make up for the drift. One that follows another in its block must not do so again."""
        firsts: dict[str, Stage] = {}
        for stage in self._nouns.trace.stages[layer]:
            firsts.setdefault(module_of(module_of(stage.name)), stage)
        return [stage for stage in firsts.values() if not stage.stream]

    def _inputs(self, data: str, layer: int, i: int, stages: Sequence[Stage]) -> dict[str, Tensor]:
        """What batch `i` brings to each stage, [tokens, columns]. The original's output is kept for the next layer."""
        flow, inputs = self._flow(data, layer), {}

        def record(name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            inputs[name] = x.flatten(0, -2)
            return forward(x)

        with intercepted({self._stack.sites[stage.name]: partial(record, stage.name) for stage in stages}):
            output = self._stack.run(layer, flow.batch(layer, i))
        if data == "original":
            flow.put(layer, i, output)
            if i == len(flow.tokens) - 1:
                self._reached[data] = layer + 1
        return inputs

    def _sums(self, layer: int, data: str) -> dict[str, Sums]:
        summing: dict[str, Summing] = {}
        for i in range(len(self._flows[data].tokens)):
            for name, x in self._inputs(data, layer, i, self._nouns.trace.stages[layer]).items():
                summing[name] = summing.get(name) or Summing(x.shape[1], self._tokens)
                summing[name].add(x)
        return {name: total.sums() for name, total in summing.items()}

    def _drifts(self, layer: int) -> dict[str, Tensor]:
        drifts: dict[str, Tensor] = {}
        for i in range(len(self._flows["changed"].tokens)):
            wanted, got = (self._inputs(data, layer, i, self._leading(layer)) for data in ("original", "changed"))
            drifts = {name: product((wanted[name] - x).T, x).add_(drifts.get(name, 0)) for name, x in got.items()}
        return drifts


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
