"""Continuing a text, a token at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast, TopPLogitsWarper

from ..errors import InputError
from .context import Context


@dataclass(frozen=True)
class Sampler:
    vocabulary: int  # a model may have spare rows beyond it
    temperature: float = 0.0  # at 0, the likeliest token is taken
    top_p: float = 1.0
    generator: torch.Generator | None = None  # on the logits' device

    def __call__(self, logits: Tensor) -> int:
        logits = logits[: self.vocabulary].float()
        best, token = logits.max(0)
        if not math.isfinite(best):
            raise InputError("The model's output is NaN or infinite. Remake the file with more bits.")
        if not self.temperature:
            return int(token)
        scores = ((logits - best) / max(self.temperature, 1e-30))[None]
        scores = TopPLogitsWarper(self.top_p)(None, scores) if self.top_p < 1 else scores
        return int(scores.softmax(1).multinomial(1, generator=self.generator))


def continuation(context: Context, prompt: Sequence[int], count: int, sampler: Sampler) -> Iterator[int]:
    """`count` more tokens."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(sampler(context.logits(tokens, len(prompt) + count)))
        yield tokens[-1]


def pieces(tokenizer: PreTrainedTokenizerFast, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add, as soon as each character is whole."""
    decode, before, waiting = tokenizer.backend_tokenizer.decode, list(prompt), list[int]()

    def added() -> str:  # decoded alone, a word might lose its first space
        return decode(before + waiting)[len(decode(before)) :]

    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            before, waiting = waiting, []
    if piece := added():
        yield piece
