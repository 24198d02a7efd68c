"""Text that ships with the package, written for it by a language model, for when a model cannot write its own."""

import random
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError
from ..model.source import Source
from .calibration import document_tokens, read_documents
from .tokens import cut_windows, mixed, window_length

FOLDER = Path(__file__).with_name("texts")
KEPT_BACK = 10  # one record in this many is only ever scored on


def builtin_windows(source: Source, count: int, length: int, seed: int | None = None) -> Tensor:
    """Up to `count` windows with every kind of text in its share: for calibration given a seed, or else for scoring."""
    length, tokens = window_length(source, length), []
    for document in _documents(source, seed):
        tokens += document[:length]  # or a script that takes many tokens would crowd out the rest
        if len(tokens) >= count * length:
            break
    return cut_windows(source.tokenizer, tokens, length)[:count]


@lru_cache(maxsize=1)  # ranking each table, and then pricing it, all ask
def language_tokens(source: Source) -> Tensor:
    """Of all the text in other languages that calibration may use."""
    documents = read_documents(path := FOLDER / "languages.jsonl")
    texts = [text for i, text in enumerate(documents) if i % KEPT_BACK and isinstance(text, str)]
    return torch.tensor([token for text in texts for token in document_tokens(source.tokenizer, text, path)])


def _documents(source: Source, seed: int | None) -> Iterator[list[int]]:
    kinds = []
    for path in sorted(FOLDER.glob("*.jsonl")):
        documents = [d for i, d in enumerate(read_documents(path)) if (i % KEPT_BACK == 0) == (seed is None)]
        kinds.append([(path, document) for document in random.Random(seed or 0).sample(documents, len(documents))])
    # Calibration takes the second half of the other languages last: more than a quarter of them costs English dearly.
    ends = [len(kind) // 2 if seed is not None and kind[0][0].stem == "languages" else len(kind) for kind in kinds]
    first = mixed([kind[:end] for kind, end in zip(kinds, ends, strict=True)])
    last = (item for kind, end in zip(kinds, ends, strict=True) for item in kind[end:])
    for path, document in (*first, *last):
        try:
            yield document_tokens(source.tokenizer, document, path)
        except InputError:  # the user cannot correct our chats to suit a strict template, and the rest is text enough
            continue
