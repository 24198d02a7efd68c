"""A whole model in memory, weighing choices and writing answers. What prompts share is read only once."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache

from ..model.loading import quiet
from ..model.stack import BATCH_TOKENS, ENTRY, Held, Stack, Weights
from ..progress import track

Tokens = Sequence[int]


@dataclass(frozen=True)
class Answerer:
    """No prompt is ever padded at its start, so recurrent layers and quantized caches see each as if it were alone."""

    stack: Stack
    together: int  # answers that are written at once

    def likelihoods(self, prompt: Tokens, choices: Sequence[Tokens]) -> list[tuple[float, bool]]:
        """Each choice's log-probability, and whether all its tokens are the likeliest."""
        cache = DynamicCache(config=self.stack.model.config)
        logits = self._read([prompt], cache)[:, None].expand(len(choices), 1, -1)
        wanted = pad_sequence([torch.tensor(choice, dtype=torch.long) for choice in choices], batch_first=True)
        wanted = wanted.to(self.stack.device)
        if wanted.shape[1] > 1:
            _select(cache, [0] * len(choices))
            logits = torch.cat([logits, self.stack.model(wanted[:, :-1], cache=cache).logits], 1)
        found = []
        for row, tokens, choice in zip(logits, wanted, choices, strict=True):
            row, tokens = row[: len(choice)].log_softmax(1), tokens[: len(choice)]
            found.append((row.gather(1, tokens[:, None]).sum().item(), torch.equal(row.argmax(1), tokens)))
        return found

    def written(self, prompts: Sequence[Tokens], finished: Callable[[Tokens], bool], label: str) -> list[list[int]]:
        """The likeliest tokens after each prompt, until they are `finished`."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        start = DynamicCache(config=self.stack.model.config)
        if shared:
            self._read([shared], start)
        order, answers = sorted(range(len(prompts)), key=lambda i: len(prompts[i])), [list[int]() for _ in prompts]
        for first in track(range(0, len(order), self.together), label):
            some = order[first : first + self.together]
            rests = [prompts[i][len(shared) :] for i in some]
            self._write(rests, [answers[i] for i in some], copy.deepcopy(start), finished)
        return answers

    def _write(
        self, prompts: list[Tokens], answers: list[list[int]], cache: Cache, finished: Callable[[Tokens], bool]
    ) -> None:
        """All advance in step: the longer prompts are still being read while the shorter are being answered."""
        read, rows = min(map(len, prompts)), list(zip(prompts, answers, strict=True))
        fed = [prompt[:read] for prompt in prompts]
        _select(cache, [0] * len(rows))
        while rows:
            for (prompt, answer), token in zip(rows, self._read(fed, cache).argmax(1).tolist(), strict=True):
                answer += [token] if read >= len(prompt) else []
            kept = [i for i, (_, answer) in enumerate(rows) if not (answer and finished(answer))]
            if 0 < len(kept) < len(rows):
                _select(cache, kept)
            rows = [rows[i] for i in kept]
            fed, read = [answer[-1:] or [prompt[read]] for prompt, answer in rows], read + 1

    def _read(self, rows: Sequence[Tokens], cache: Cache) -> Tensor:
        """The logits after each row, [rows, vocabulary]."""
        for tokens in torch.tensor(rows, device=self.stack.device).split(max(1, BATCH_TOKENS // len(rows)), 1):
            logits = self.stack.model(tokens, cache=cache, logits_to_keep=1).logits
        return logits[:, -1]


def _select(cache: Cache, rows: list[int]) -> None:
    cache.reorder_cache(torch.LongTensor(rows))


@contextmanager
def answering(stack: Stack, weights: Weights, together: int) -> Iterator[Answerer]:
    held: Held = {}
    for step in reversed(range(ENTRY, stack.head + 1)):  # the entry comes last, since only it has whole tables
        read = stack.read(weights, step)
        held |= stack.placed({name: x.float() if x.is_floating_point() else x for name, x in read.items()})
    with quiet(), stack.substituted(held), torch.no_grad():
        yield Answerer(stack, together)
