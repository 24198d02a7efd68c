"""Calibration tokens on their way through the original model and the changed one, run only when a word asks."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from torch import Tensor

from ..codes.matmul import product
from ..grammar.inputs import Inputs, Summing, Sums
from ..grammar.network import Judge, Network
from ..grammar.nodes import Product
from ..model.network import Nouns, module_of
from ..model.stack import Batch, intercepted
from ..model.trace import Stage

JUDGE_TOKENS = 4096  # for a search that must run the model for each option


class Passes:
    """Every stage of a layer takes its inputs from one pass through it, before any of its matrices has changed."""

    def __init__(self, nouns: Nouns, tokens: Tensor) -> None:
        self._nouns, self._stack, self._tokens = nouns, nouns.stack, tokens
        self._batches: dict[str, dict[int, list[Batch]]] = {"original": {}, "changed": {}}  # by the layer they enter
        self.finished: list[dict[str, Product]] = []  # the caller adds each layer's parameters

    def seen(self, layer: int) -> Callable[[Stage], dict[str, Inputs]]:
        sums, drifts = cache(partial(self._sums, layer)), cache(partial(self._drifts, layer))
        # A stage that writes to the stream follows one that has made up for the drift, and must not do so again.
        return lambda stage: {
            "original": Inputs(lambda: sums("original")[stage.name]),
            "changed": Inputs(
                lambda: sums("changed")[stage.name], None if stage.stream else lambda: drifts()[stage.name]
            ),
        }

    def judge(self, layer: int, network: Network, names: list[str]) -> Judge:
        """Squared error at the output of the smallest module that holds the whole stage, such as the attention."""
        stage = next(stage for stage in self._nouns.trace.stages[layer] if names[0] in stage.linears)
        path = stage.name
        while not all(name.startswith(f"{path}.") for name in stage.linears):
            path = module_of(path)
        block, calls = self._nouns.model.get_submodule(path), []

        def record(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            output = forward(*arguments, **options)
            calls.append((partial(forward, *arguments, **options), _first(output)))
            return output

        def weights(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: self._nouns.shaped(name, matrix.T) for name, matrix in values.items()}

        def error(values: Mapping[str, Tensor]) -> float:
            with self._stack.substituted(before | weights(values)):
                return sum((_first(call()) - wanted).square().sum().item() for call, wanted in calls)

        before = weights({name: matrix.contracted() for name, matrix in network.matrices.items()})
        batches = self._entering(network.data, layer)[:: -(-self._tokens.numel() // JUDGE_TOKENS)]
        with self._stack.substituted(before), intercepted({block: record}):
            for batch in batches:
                self._stack.run(layer, batch)
        return error

    def _entering(self, data: str, layer: int) -> list[Batch]:
        known = self._batches[data]
        if not known:
            known[0] = self._stack.enter(self._tokens)
        while layer not in known:
            at = max(known)
            changes = self.finished[at] if data == "changed" else {}
            with self._stack.substituted({name: self._nouns.shaped(name, p.dense()) for name, p in changes.items()}):
                known[at + 1] = [self._stack.run(at, batch) for batch in known.pop(at)]
        self._batches[data] = {at: batches for at, batches in known.items() if at >= layer}
        return known[layer]

    def _run(self, layer: int, batch: Batch) -> tuple[dict[str, Tensor], Batch]:
        """Each stage's inputs, [tokens, columns], and the layer's output."""
        inputs = {}

        def record(name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            inputs[name] = x.flatten(0, -2)
            return forward(x)

        with intercepted({self._stack.sites[s.name]: partial(record, s.name) for s in self._nouns.trace.stages[layer]}):
            return inputs, self._stack.run(layer, batch)

    def _sums(self, layer: int, data: str) -> dict[str, Sums]:
        stages, outputs = self._nouns.trace.stages[layer], []
        summing = {s.name: Summing(self._stack.sites[s.name].weight.shape[1], self._tokens.numel()) for s in stages}
        for batch in self._entering(data, layer):
            inputs, output = self._run(layer, batch)
            outputs += [output] * (data == "original")
            for name, x in inputs.items():
                summing[name].add(x)
        if outputs:
            self._batches[data][layer + 1] = outputs
        return {name: total.sums() for name, total in summing.items()}

    def _drifts(self, layer: int) -> dict[str, Tensor]:
        drifts: dict[str, Tensor] = {}
        outputs = []
        for original, changed in zip(self._entering("original", layer), self._entering("changed", layer), strict=True):
            (wanted, output), (got, _) = self._run(layer, original), self._run(layer, changed)
            outputs.append(output)
            drifts = {name: product((wanted[name] - x).T, x).add_(drifts.get(name, 0)) for name, x in got.items()}
        self._batches["original"][layer + 1] = outputs
        return drifts


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
