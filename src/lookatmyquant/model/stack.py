"""A transformers model taken apart into what comes before its layers, the layers, and what comes after."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import use_fast_attention

BATCH_TOKENS = 1024  # enough for fast products, few enough that activations stay in cache


def fastest_dtype() -> torch.dtype:
    """bfloat16 where the processor multiplies it natively."""
    able = torch.cpu.get_capabilities()
    return torch.bfloat16 if able.get("avx512_bf16") or able.get("amx_bf16") else torch.float32


@dataclass(frozen=True)
class Batch:
    """A few windows on their way through the layers."""

    tokens: Tensor  # [windows, length]
    hidden: Tensor  # [windows, length, width]: the residual stream
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]  # each layer's other arguments


class Stack:
    def __init__(self, model: PreTrainedModel) -> None:
        use_fast_attention(model)
        self.model: Any = model
        depth = model.config.num_hidden_layers
        self.layers = next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)

    def enter(self, windows: Tensor) -> list[Batch]:
        """`windows` of tokens, [windows, length], in batches as the first layer receives them."""
        return [self._enter(tokens) for tokens in windows.long().split(max(1, BATCH_TOKENS // windows.shape[1]))]

    def run(self, layer: int, batch: Batch) -> Batch:
        arguments, options = batch.calls[layer]
        return replace(batch, hidden=self.layers[layer](batch.hidden, *arguments, **options))

    def leave(self, batch: Batch) -> Tensor:
        """The logits, [windows, length, vocabulary], for the last layer's output."""
        with self._layers_replaced(lambda *_, **__: batch.hidden):
            return self.model(batch.tokens, use_cache=False).logits

    def _enter(self, tokens: Tensor) -> Batch:
        seen = []

        def record(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            seen.append((hidden, (arguments, options)))
            return hidden

        with self._layers_replaced(record):
            self.model.base_model(tokens, use_cache=False)
        return Batch(tokens, seen[0][0], [call for _, call in seen])

    def _layers_replaced(self, forward: Callable[..., Tensor]) -> Any:
        return intercepted(dict.fromkeys(self.layers, lambda _, *arguments, **options: forward(*arguments, **options)))


@contextmanager
def intercepted(handlers: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, calling a module calls `handler(its own forward, *arguments)` instead."""
    with ExitStack() as undo:
        for module, handler in handlers.items():
            undo.callback(setattr, module, "forward", module.forward)
            module.forward = partial(handler, module.forward)
        yield
