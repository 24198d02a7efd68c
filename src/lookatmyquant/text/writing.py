"""Calibration text that the model writes itself. It is unread and may be offensive, so it is never shown as text."""

from collections.abc import Generator
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedTokenizerFast

from ..errors import InputError
from ..machine.resources import PROGRAM_BYTES, Machine
from ..model.attention import uses_fast_attention
from ..model.loading import quiet
from ..model.source import Source
from ..model.stack import Stack
from ..model.trace import cache_bytes
from ..progress import track
from . import prompts
from .tokens import chat_tokens, first_tokens, mixed, text_tokens, window_length

CACHE_BYTES = 2**31  # for the keys and values of the windows that are written together
FEWEST_AT_ONCE, MOST_AT_ONCE = 16, 512  # windows; with fewer, writing would take longer than all else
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
    return mixed(kinds)


def windows_at_once(source: Source, length: int, machine: Machine) -> int:
    """How many windows fit beside the whole model, which writing reads for every token. 0 if too few do."""
    size = machine.dtype.itemsize
    cache = cache_bytes(Stack(source.config, machine.dtype), window_length(source, length))
    room = machine.device_memory() - PROGRAM_BYTES - size * source.parameters
    together = max(FEWEST_AT_ONCE, CACHE_BYTES // max(cache, 1))
    together = min(together, MOST_AT_ONCE)
    # The number can change how products round, and halving keeps it the same while free memory wavers.
    while together >= FEWEST_AT_ONCE and together * (2 * cache + 12 * source.config.vocab_size) > room:
        together //= 2
    return together if together >= FEWEST_AT_ONCE else 0


def write_windows(source: Source, count: int, length: int, seed: int, machine: Machine, together: int) -> Tensor:
    """[count, length] tokens, sampled at temperature 1. A window whose text ends starts its prompt again."""
    seeds, draws = openings(source.tokenizer), torch.rand(count, length, generator=torch.Generator().manual_seed(seed))
    stack = Stack(source.config, machine.dtype, machine.device)
    held = {name: stack.placed({name: source.tensor(name)})[name] for name in source.shapes}
    held.setdefault(stack.head_weight, next(iter(held.values())))
    groups = torch.arange(count).tensor_split(-(-count // together))
    writers = [_write(source, stack, [seeds[row % len(seeds)] for row in rows], draws[rows]) for rows in groups]
    windows = torch.empty(count, length, dtype=torch.long)
    with quiet(), stack.substituted(held), torch.no_grad():
        for position in track(range(len(groups) * length), "Writing text"):
            group, column = divmod(position, length)
            windows[groups[group], column] = next(writers[group])
            if column == length - 1:
                writers[group].close()  # frees its cache
    return windows


def _write(source: Source, stack: Stack, seeds: list[list[int]], draws: Tensor) -> Generator[Tensor, None, None]:
    """The next token of each window. Each has its own `draws`, so that its text does not depend on its company."""
    queues = [first_tokens(source.tokenizer) + seed for seed in seeds]
    cache: Cache = DynamicCache(config=stack.model.config)
    paged = uses_fast_attention(stack.model) and all(type(layer) is DynamicLayer for layer in cache.layers)
    cache = Cache(layers=[_Paged() for _ in cache.layers]) if paged else cache
    for length, draw in enumerate(draws.T, 1):
        tokens = torch.tensor([queue.pop(0) for queue in queues])
        yield tokens
        filled = torch.arange(length + -length % PAGE, device=stack.device).view(1, 1, 1, -1) < length
        output = stack.model(tokens[:, None].to(stack.device), cache=cache, attention_mask=filled if paged else None)
        drawn = _sample(output.logits[:, 0, : source.token_rows], draw)
        for seed, queue, token in zip(seeds, queues, drawn.tolist(), strict=True):
            if not queue:
                queue += [token, *seed] if token in source.stop_tokens else [token]


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    """One token for each row, from one random number a row: torch.multinomial draws one for every entry."""
    totals = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    draws = draws[:, None].to(totals) * totals[:, -1:]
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
