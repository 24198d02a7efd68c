"""Consecutive windows of a text, as llama.cpp's programs cut them."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..errors import InputError
from ..files import read_text
from .calibration import MAX_BYTES, RECORDS, document_tokens, read_documents
from .tokens import cut_windows, text_tokens

WINDOW = 512
MOST_WINDOWS = 4096  # of one file, for an importance matrix
LONGEST_TOKEN = 32  # characters; no real text averages more, so this much of a file is enough


def scoring_windows(path: Path, tokenizer: PreTrainedTokenizerFast, count: int, length: int = WINDOW) -> Tensor:
    """The file's first `count` windows, or as many as it has. A text shorter than one window is a short window."""
    text = read_text(path, MAX_BYTES)
    tokens = text_tokens(tokenizer, text[: (count + 1) * length * LONGEST_TOKEN])
    if len(tokens) < 2 or not text.strip():
        raise InputError(f"{path} has too little text to score. Give at least a sentence.")
    return cut_windows(tokenizer, tokens, min(length, len(tokens)))[:count]


def whole_windows(paths: Sequence[Path], tokenizer: PreTrainedTokenizerFast, length: int) -> Tensor:
    """Every whole window of each file, in order."""
    parts = []
    for path in paths:
        if path.suffix.lower() in RECORDS:
            tokens = (
                token for document in read_documents(path) for token in document_tokens(tokenizer, document, path)
            )
            parts.append(cut_windows(tokenizer, list(islice(tokens, (MOST_WINDOWS + 1) * length)), length))
        else:
            parts.append(scoring_windows(path, tokenizer, MOST_WINDOWS + 1, length))
        if not length <= parts[-1].numel() <= MOST_WINDOWS * length:
            raise InputError(f"For --imatrix, {path} must hold from {length} to {MOST_WINDOWS * length:,} tokens.")
    return torch.cat(parts)
