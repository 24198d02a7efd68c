"""A transformers model taken apart into what comes before its layers, the layers, and what comes after."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..codes.matmul import linear
from .attention import use_fast_attention

BATCH_TOKENS = 1024  # enough for fast products, few enough that activations stay in cache
LOGIT_BYTES = 30 * 2**20  # allocators reuse blocks up to about this size, and map fresh pages for larger ones


def fastest_dtype() -> torch.dtype:
    """bfloat16 where the processor multiplies it natively."""
    able = torch.cpu.get_capabilities()
    return torch.bfloat16 if able.get("avx512_bf16") or able.get("amx_bf16") else torch.float32


@dataclass(frozen=True)
class Batch:
    """A few windows on their way through the layers."""

    hidden: Tensor  # [windows, length, width]: the residual stream
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]  # each layer's other arguments


class _EnteredError(Exception):
    """Stops the model once every layer's arguments are known."""


class Stack:
    def __init__(self, model: PreTrainedModel) -> None:
        use_fast_attention(model)
        self.model: Any = model
        for module in model.modules():
            if isinstance(module, nn.Linear):
                # A cycle would keep the weights in memory until the collector happened to run.
                module.forward = partial(_linear, weakref.proxy(module))  # type: ignore[method-assign, arg-type]
        depth = model.config.num_hidden_layers
        self.layers = next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)

    def enter(self, windows: Tensor) -> list[Batch]:
        """`windows` of tokens, [windows, length], in batches as the first layer receives them."""
        return [self._enter(tokens) for tokens in windows.long().split(max(1, BATCH_TOKENS // windows.shape[1]))]

    def run(self, layer: int, batch: Batch) -> Batch:
        arguments, options = batch.calls[layer]
        return replace(batch, hidden=self.layers[layer](batch.hidden, *arguments, **options))

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], for the last layer's output, [tokens, width]."""
        with self._layers_replaced(lambda *_, **__: hidden[None]):
            return self.model(torch.zeros(1, len(hidden), dtype=torch.long), use_cache=False).logits[0]

    def head_inputs(self, hidden: Tensor) -> Tensor:
        """What the head reads, [tokens, width], for the last layer's output."""
        seen: list[Tensor] = []

        def record(_: object, inputs: Tensor) -> Tensor:
            seen.append(inputs)
            return inputs

        with intercepted({self.model.get_output_embeddings(): record}):
            self.logits(hidden.flatten(0, -2))
        return seen[0][0]

    @contextmanager
    def substituted(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Within the block, the model has these weights in place of its own."""
        with ExitStack() as undo:
            for name, weight in weights.items():
                parameter = self.model.get_parameter(name)
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = weight.to(parameter.dtype)
            yield

    def chunks(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """The last layer's output as [tokens, width] pieces whose logits are small enough to hold."""
        tokens = LOGIT_BYTES // (self.model.config.vocab_size * hidden.element_size())
        return hidden.flatten(0, -2).split(max(64, tokens // 64 * 64))

    def _enter(self, tokens: Tensor) -> Batch:
        seen = []

        def record(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            seen.append((hidden, (arguments, options)))
            if len(seen) == len(self.layers):
                raise _EnteredError
            return hidden

        with self._layers_replaced(record), suppress(_EnteredError):
            self.model.base_model(tokens, use_cache=False)
        return Batch(seen[0][0], [call for _, call in seen])

    def _layers_replaced(self, forward: Callable[..., Tensor]) -> Any:
        return intercepted(dict.fromkeys(self.layers, lambda _, *arguments, **options: forward(*arguments, **options)))


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


@contextmanager
def intercepted(handlers: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, calling a module calls `handler(its own forward, *arguments)` instead."""
    with ExitStack() as undo:
        for module, handler in handlers.items():
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:  # setting a bound method back would make a cycle
                undo.callback(delattr, module, "forward")
            module.forward = partial(handler, module.forward)
        yield
