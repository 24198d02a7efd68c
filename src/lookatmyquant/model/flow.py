"""Windows on their way through a model one step at a time, kept on disk between steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from transformers import DynamicCache

from ..machine.journal import Journal
from ..machine.workers import Map
from .stack import BATCH_TOKENS, ENTRY, Batch, Held, Stack, Weights, intercepted

ENTERED_TOGETHER = 32  # batches, whose rows of the tables are read at once; fewer of long windows
# Parts of a layer that take a long window BATCH_TOKENS at a time. Attention bounds its own scores.
BY_TOKEN, RECURRENT = ("mlp", "feed_forward", "experts"), ("linear_attn",)


class Flow:
    def __init__(self, name: str, stack: Stack, journal: Journal, tokens: Sequence[Tensor]) -> None:
        """`tokens` are the batches, each [windows, length]."""
        self.name, self.tokens, self._stack, self._journal = name, tokens, stack, journal
        self._owners: dict[int, list[int]] = {}

    def series(self, step: int) -> str:
        """The journal's name for what enters `step`."""
        return f"{self.name}{step}"

    def batch(self, step: int, i: int) -> Batch:
        """Batch `i` as it enters `step`."""
        if step == ENTRY:
            return Batch(self.tokens[i])
        device = self._stack.device
        hidden, shared = self._journal.get(self.series(step), i, device)
        if step == self._stack.head:
            return Batch(hidden)
        if i not in self._owners:
            self._owners[i] = self._journal.get(f"{self.name}-owners", i)
        return Batch(hidden, {step: self._journal.get(f"{self.name}-call{self._owners[i][step]}", i, device)}, shared)

    def entering(self, step: int) -> Iterator[Batch]:
        return (self.batch(step, i) for i in range(len(self.tokens)))

    def put(self, step: int, i: int, batch: Batch) -> None:
        """Keep batch `i` as it leaves `step`."""
        self._journal.put(self.series(step + 1), i, (batch.hidden.detach(), batch.shared))
        if step == ENTRY:  # most layers take the very same arguments, which are kept once
            first: dict[tuple[object, ...], int] = {}
            owners = [first.setdefault(_identity(call), layer) for layer, call in batch.calls.items()]
            self._journal.put(f"{self.name}-owners", i, owners)
            for layer in first.values():
                self._journal.put(f"{self.name}-call{layer}", i, batch.calls[layer])

    def advance(self, step: int, held: Held, spread: Map, batches: Iterable[int] | None = None) -> None:
        """Run `step` with weights that have been placed."""
        batches = range(len(self.tokens)) if batches is None else list(batches)
        outputs = spread(partial(_run, self._stack, step, held), (self.batch(step, i) for i in batches))
        for i, batch in zip(batches, outputs, strict=True):
            self.put(step, i, batch)

    def pass_through(self, step: int, weights: Weights, spread: Map) -> None:
        """Read a step's weights and run it."""
        stack, count = self._stack, len(self.tokens)
        if step != ENTRY:
            return self.advance(step, stack.placed(stack.read(weights, step)), spread)
        longest = max([BATCH_TOKENS, *(batch.numel() for batch in self.tokens)])
        together = max(1, ENTERED_TOGETHER * BATCH_TOKENS // longest)
        for start in range(0, count, together):
            some = range(start, min(start + together, count))
            held = stack.read(weights, step, distinct([self.tokens[i] for i in some]))
            self.advance(step, stack.placed(held), spread, some)

    def finish(self, step: int, keep: bool = False) -> None:
        """What entered the step is deleted, unless it is to be read again."""
        self._journal.finish(self.series(step), drop=[] if keep else [self.series(step)])

    def left(self) -> list[int]:
        """The steps before the head that no earlier run finished."""
        return [step for step in range(ENTRY, self._stack.head) if not self._journal.finished(self.series(step))]

    def run(self, steps: Iterable[int], weights: Weights, spread: Map, keep: bool = False) -> None:
        for step in steps:
            self.pass_through(step, weights, spread)
            self.finish(step, keep)


def distinct(tokens: Iterable[Tensor]) -> Tensor:
    return torch.cat([batch.flatten() for batch in tokens]).unique()


def _run(stack: Stack, step: int, held: Held, batch: Batch) -> Batch:
    long = ENTRY < step < stack.head and batch.hidden.shape[1] > BATCH_TOKENS
    parts = stack.layers[step].named_children() if long else ()
    ways = dict.fromkeys(BY_TOKEN, _by_token) | dict.fromkeys(RECURRENT, partial(_recurrent, stack.model.config))
    handlers = {module: ways[name] for name, module in parts if name in ways}
    # After the entry, an argument that requires a gradient is one that a table feeds.
    with stack.substituted(held), intercepted(handlers), torch.set_grad_enabled(step == ENTRY):
        return stack.run(step, batch).leaving(step)


def _by_token(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """For tensors that are all [..., tokens, width]."""
    if options or not all(isinstance(x, Tensor) and x.shape[:-1] == arguments[0].shape[:-1] for x in arguments):
        return forward(*arguments, **options)
    pieces = zip(*(x.split(BATCH_TOKENS, -2) for x in arguments), strict=True)
    return tree_map(lambda *ys: None if ys[0] is None else torch.cat(ys, -2), *(forward(*piece) for piece in pieces))


def _recurrent(config: Any, forward: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    options["cache"] = DynamicCache(config=config)
    return torch.cat([forward(piece, **options) for piece in hidden_states.split(BATCH_TOKENS, 1)], 1)


def _identity(call: object) -> tuple[object, ...]:
    return tuple(id(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in tree_leaves(call))
