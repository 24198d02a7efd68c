"""Calibration text that the model writes itself. It is unread and may be offensive, so it is never shown as text."""

import itertools
from collections.abc import Generator
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedTokenizerFast

from ..errors import InputError
from ..model.source import Source
from ..model.stack import Stack, fastest_dtype
from ..progress import track
from . import prompts
from .tokens import chat_tokens, first_tokens, text_tokens

CACHE_BYTES = 2**31  # for the keys and values of the windows that are written together
PAGE = 32  # positions


def openings(tokenizer: PreTrainedTokenizerFast) -> list[list[int]]:
    """The prompts as tokens, in an order that mixes their kinds evenly."""
    kinds = [[text_tokens(tokenizer, text) for text in kind] for kind in prompts.TEXTS]
    try:
        kinds.append([chat_tokens(tokenizer, [{"role": "user", "content": q}], reply=True) for q in prompts.QUESTIONS])
    except TemplateError as error:
        raise InputError(
            f"The model cannot write its own text, because its chat template fails on a plain question: {error}. "
            "Correct the template, or give a text file with --calibration (--text for eval)."
        ) from error
    placed = [((i + 0.5) / len(kind), tokens) for kind in kinds for i, tokens in enumerate(kind)]
    return [tokens for _, tokens in sorted(placed)]


def write_windows(source: Source, count: int, length: int, seed: int) -> Tensor:
    """[count, length] tokens, sampled at temperature 1. A window whose text ends starts its prompt again."""
    seeds, generator = openings(source.tokenizer), torch.Generator().manual_seed(seed)
    model, config = Stack(source.load(fastest_dtype())).model, source.config
    width = config.hidden_size * config.num_key_value_heads // config.num_attention_heads
    together = max(1, CACHE_BYTES // (2 * config.num_hidden_layers * width * length * model.dtype.itemsize))
    groups = torch.arange(count).tensor_split(-(-count // together))
    writers = [_write(source, model, [seeds[row % len(seeds)] for row in rows], generator) for rows in groups]
    windows = torch.empty(count, length, dtype=torch.long)
    for position in track(range(len(groups) * length), "Writing text"):
        group, column = divmod(position, length)
        windows[groups[group], column] = next(writers[group])
        if column == length - 1:
            writers[group].close()  # frees its cache
    return windows


def _write(
    source: Source, model: Any, seeds: list[list[int]], generator: torch.Generator
) -> Generator[Tensor, None, None]:
    """The next token of each window, for as long as it is asked."""
    queues = [first_tokens(source.tokenizer) + seed for seed in seeds]
    cache = Cache(layers=[_Paged() for _ in range(source.config.num_hidden_layers)])
    for length in itertools.count(1):
        tokens = torch.tensor([queue.pop(0) for queue in queues])
        yield tokens
        filled = torch.arange(length + -length % PAGE).view(1, 1, 1, -1) < length
        logits = model(tokens[:, None], cache=cache, attention_mask=filled).logits[:, 0, : len(source.tokenizer)]
        for seed, queue, token in zip(seeds, queues, _sample(logits, generator).tolist(), strict=True):
            if not queue:
                queue += [token, *seed] if token in source.stop_tokens else [token]


def _sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One token for each row, from one random number a row: torch.multinomial draws one for every entry."""
    totals = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    draws = torch.rand(len(totals), 1, generator=generator) * totals[:, -1:]
    return torch.searchsorted(totals, draws, right=True)[:, 0].clamp(max=totals.shape[1] - 1)


class _Paged(DynamicLayer):
    """A layer's cache that grows a page at a time. transformers' own is copied at every step, or read whole."""

    length = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.length % PAGE == 0:
            blank = (new.new_zeros(*new.shape[:2], PAGE, new.shape[3]) for new in (key_states, value_states))
            self.pages = super().update(*blank)
        for pages, new in zip(self.pages, (key_states, value_states), strict=True):
            pages[:, :, self.length] = new[:, :, 0]
        self.length += 1
        return self.pages

    def get_seq_length(self) -> int:
        return self.length
