"""Windows on their way through a model one step at a time, kept on disk between steps."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..machine.journal import Journal
from ..machine.workers import Map
from .stack import ENTRY, Batch, Held, Stack, Weights

ENTERED_TOGETHER = 32  # batches, whose rows of the tables are read at once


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
        for start in range(0, count, ENTERED_TOGETHER):
            some = range(start, min(start + ENTERED_TOGETHER, count))
            held = stack.read(weights, step, distinct([self.tokens[i] for i in some]))
            self.advance(step, stack.placed(held), spread, some)


def distinct(tokens: Iterable[Tensor]) -> Tensor:
    return torch.cat([batch.flatten() for batch in tokens]).unique()


def _run(stack: Stack, step: int, held: Held, batch: Batch) -> Batch:
    # After the entry, an argument that requires a gradient is one that a table feeds.
    with stack.substituted(held), torch.set_grad_enabled(step == ENTRY):
        output = stack.run(step, batch)
    return output if step == ENTRY else Batch(output.hidden, shared=output.shared)


def _identity(call: object) -> tuple[object, ...]:
    return tuple(id(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in tree_leaves(call))
