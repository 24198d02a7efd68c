"""Text and chats as tokens, the way that the model expects to see them."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..model.source import Source

Item = TypeVar("Item")
Message = dict[str, str]

TODAY = "01 Jan 2025"  # Llama 3.2 writes the date into every chat, and one seed must give one file on any day


def first_tokens(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """What every window starts with: the beginning-of-sequence token, if this tokenizer adds one."""
    return [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]


def text_tokens(tokenizer: PreTrainedTokenizerFast, text: str) -> list[int]:
    """Plain text: anything in it that looks like a control token stays text, as it does in llama-perplexity."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def chat_tokens(tokenizer: PreTrainedTokenizerFast, messages: Sequence[Message], reply: bool = False) -> list[int]:
    """A chat through the model's template, or as plain paragraphs if it has none. `reply` opens the answer."""
    if not tokenizer.chat_template:
        return text_tokens(tokenizer, "".join(f"{message['content']}\n\n" for message in messages))
    try:
        text = tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=reply, date_string=TODAY
        )
    except Exception as error:  # a template is a program, and fails with whatever its expressions raise
        raise TemplateError(str(error)) from error
    tokens, first = tokenizer.encode(str(text), add_special_tokens=False, verbose=False), first_tokens(tokenizer)
    if tokens in ([], first):
        raise TemplateError("it gives no text")
    return tokens[len(first) :] if tokens[: len(first)] == first else tokens


def window_length(source: Source, wanted: int) -> int:
    """No window is longer than the model's context."""
    return min(wanted, getattr(source.config, "max_position_embeddings", None) or wanted)


def mixed(kinds: Sequence[Sequence[Item]]) -> list[Item]:
    """All the items, in an order that spreads each kind evenly."""
    placed = [((i + 0.5) / len(kind), item) for kind in kinds for i, item in enumerate(kind)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def cut_windows(tokenizer: PreTrainedTokenizerFast, tokens: list[int], length: int) -> Tensor:
    """Consecutive whole windows, [count, length]. As in llama-perplexity, `first_tokens` overwrite each one's start."""
    first = first_tokens(tokenizer)
    stream = torch.tensor(first + tokens, dtype=torch.long)
    windows = stream[: len(stream) // length * length].view(-1, length)
    windows[:, : len(first)] = torch.tensor(first, dtype=torch.long)
    return windows
