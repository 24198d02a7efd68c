"""The scorer: every file's weights go into the same float32 model, a layer at a time, beside the original's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..formats.read import FileWeights
from ..machine.journal import Journal, scratch
from ..machine.resources import Machine
from ..model.flow import Flow
from ..model.source import Source
from ..model.stack import BATCH_TOKENS, ENTRY, Batch, Held, Stack, Weights, batched
from ..model.trace import trace
from ..progress import track
from .values import Score

HEAD_ROWS = 4096  # of the vocabulary at a time


@dataclass(frozen=True)
class Positions:
    """One window's results."""

    kl: Tensor  # [length]
    agree: Tensor  # [length]
    losses: Tensor  # [2, length − 1]: the original's and the file's


def summary(windows: Sequence[Positions]) -> Score:
    kl = torch.cat([window.kl for window in windows]).double().numpy()
    means = np.array([window.kl.mean().item() for window in windows])
    original, ours = torch.cat([window.losses for window in windows], 1).double().mean(1).exp().tolist()
    return Score(
        windows=len(windows),
        kl=max(0.0, kl.mean()),
        kl_error=means.std(ddof=1) / math.sqrt(len(means)) if len(means) > 1 else None,
        kl_99=max(0.0, np.quantile(kl, 0.99)),
        perplexity=ours,
        original_perplexity=original,
        top1=torch.cat([window.agree for window in windows]).double().mean().item(),
    )


@dataclass(frozen=True)
class _Part:
    """What some of the vocabulary says about each token. Pairs are [2, tokens]: the original's and the file's."""

    total: Tensor  # pair: log Σ exp(logit)
    gap: Tensor  # [tokens]: the mean of their logits' difference, under the original's probabilities
    top: Tensor  # pair: the largest logit
    best: Tensor  # pair: its token
    label: Tensor  # pair: the logit of the next token, or 0 if that is in another part

    def __add__(self, other: "_Part") -> "_Part":
        total, later = torch.logaddexp(self.total, other.total), other.top > self.top
        gap = sum(part.gap * (part.total[0] - total[0]).exp() for part in (self, other))
        top, best = other.top.where(later, self.top), other.best.where(later, self.best)
        return _Part(total, torch.as_tensor(gap), top, best, self.label + other.label)


class Scorer:
    """Keeps the original's last hidden states on disk. Logits exist for only some tokens and part of the vocabulary."""

    def __init__(self, source: Source, texts: Mapping[str, Tensor], machine: Machine, journal: Journal) -> None:
        self._source, self._machine, self._journal = source, machine, journal
        self._batches = [(name, tokens) for name, text in texts.items() for tokens in batched(text)]
        self._stack = self._traced(source)
        self._original = self._flow("original", self._stack, source)

    def compare(
        self, weights: Weights, stack: Stack | None = None, cache: Mapping[str, str] | None = None
    ) -> dict[str, list[Positions]]:
        """For each text, the results of each window.

        Give a `stack` if the file's model differs from the original. Otherwise a `cache` may give types.
        """
        source = weights.source if isinstance(weights, FileWeights) else self._source
        if stack is None and (cache or source.shapes != self._source.shapes):
            stack = self._traced(source, cache)
        stacks, head = (self._stack, stack or self._stack), self._stack.head
        flow = self._flow("file", stacks[1], weights)
        parts: dict[int, _Part] = {}
        for start in track(range(0, self._source.config.vocab_size, HEAD_ROWS), "Comparing"):
            rows = slice(start, min(start + HEAD_ROWS, self._source.config.vocab_size))
            held = [s.placed(s.read(w, s.head, rows)) for s, w in zip(stacks, (self._source, weights), strict=True)]
            items = zip(self._original.entering(head), flow.entering(stacks[1].head), flow.tokens, strict=True)
            for i, part in enumerate(self._machine.map(partial(_compared, stacks, held, start), items)):
                parts[i] = parts[i] + part if start else part
        self._journal.finish("compared", drop=[flow.series(stacks[1].head)])
        results: dict[str, list[Positions]] = {name: [] for name, _ in self._batches}
        for (name, tokens), part in zip(self._batches, parts.values(), strict=True):
            results[name] += self._positions(part, tokens.shape[1])
        return results

    def _traced(self, source: Source, cache: Mapping[str, str] | None = None) -> Stack:
        trace(stack := Stack(source.config, torch.float32, self._machine.device, cache=cache or {}))
        return stack

    def _flow(self, name: str, stack: Stack, weights: Weights) -> Flow:
        flow = Flow(name, stack, self._journal, [tokens for _, tokens in self._batches])
        flow.run(track(range(ENTRY, stack.head), f"Running the {name}"), weights, self._machine.map)
        return flow

    def _positions(self, part: _Part, length: int) -> list[Positions]:
        kl, losses = part.gap - part.total[0] + part.total[1], part.total - part.label
        if not (kl.isfinite().all() and losses.isfinite().all()):
            culprit = "The file" if losses[0].isfinite().all() else self._source.name
            raise InputError(f"{culprit} gives NaN or infinity when it runs, so it has no KL. Use an undamaged copy.")
        windows = kl.split(length), (part.best[0] == part.best[1]).split(length), losses.split(length, 1)
        return [Positions(kl, agree, losses[:, :-1]) for kl, agree, losses in zip(*windows, strict=True)]


@contextmanager
def scoring(source: Source, texts: Mapping[str, Tensor], machine: Machine) -> Iterator[Scorer]:
    with scratch() as journal:
        yield Scorer(source, texts, machine, journal)


def _compared(stacks: Sequence[Stack], held: Sequence[Held], start: int, item: tuple[Batch, Batch, Tensor]) -> _Part:
    columns = *(batch.hidden.flatten(0, -2) for batch in item[:2]), item[2].roll(-1, 1).view(-1, 1)
    parts = []
    for *states, labels in zip(*(column.split(BATCH_TOKENS) for column in columns), strict=True):
        logits = []
        for stack, weights, hidden in zip(stacks, held, states, strict=True):
            with stack.substituted(weights):
                logits.append(stack.logits(hidden))
        parts.append(vars(_part(logits, labels.to(logits[0].device) - start, start)).values())
    return _Part(*(torch.cat(field, -1) for field in zip(*parts, strict=True)))


def _part(logits: Sequence[Tensor], labels: Tensor, start: int) -> _Part:
    inside = labels.clamp(0, logits[0].shape[1] - 1)
    gaps, sides = logits[0] - logits[1], []
    for side in logits:
        label, top = side.take_along_dim(inside, 1).where(inside == labels, 0)[:, 0], side.max(1)
        sides.append(torch.stack([side.sub_(top.values[:, None]).exp_().sum(1), top.values, top.indices, label]))
    mass, top, best, label = torch.stack(sides, 1).cpu().double()
    return _Part(mass.log() + top, gaps.mul_(logits[0]).sum(1).cpu() / mass[0], top, best + start, label)
