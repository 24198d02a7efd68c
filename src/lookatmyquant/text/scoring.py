"""Consecutive windows of a text, as llama.cpp's programs cut them."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..errors import InputError
from ..files import read_text
from .calibration import MAX_BYTES, RECORDS, document_tokens, read_documents
from .tokens import cut_windows

WINDOW = 512
MOST_WINDOWS = 4096  # of one file, for an importance matrix
TOKEN_LENGTHS = 2, 5, 12, 32  # characters, to try in turn; no real text averages more than the last


def scoring_windows(path: Path, tokenizer: PreTrainedTokenizerFast, count: int, length: int = WINDOW) -> Tensor:
    """The file's first `count` windows, or as many as it has. A text shorter than one window is a short window."""
    enough, tokens = (count + 1) * length, list[int]()
    # Plain text keeps its leading blank lines and the form of its accents, so that figures compare with llama.cpp's.
    for document in read_documents(path) if path.suffix.lower() in RECORDS else [read_text(path, MAX_BYTES).rstrip()]:
        for characters in TOKEN_LENGTHS:  # a tokenizer takes hundreds of bytes for each, so it is given few to spare
            found = document_tokens(tokenizer, document[: (cut := (enough + WINDOW) * characters)], path)
            if len(found) >= enough + WINDOW or cut >= len(document):
                break
        tokens += found
        if len(tokens) >= enough:
            break
    if len(tokens) < 2:
        raise InputError(f"{path} has too little text to score. Give at least a sentence.")
    return cut_windows(tokenizer, tokens, min(length, len(tokens)))[:count]


def whole_windows(paths: Sequence[Path], tokenizer: PreTrainedTokenizerFast, length: int) -> Tensor:
    """Every whole window of each file, in order."""
    parts = []
    for path in paths:
        parts.append(scoring_windows(path, tokenizer, MOST_WINDOWS + 1, length))
        if not length <= parts[-1].numel() <= MOST_WINDOWS * length:
            raise InputError(f"For --imatrix, {path} must hold from {length} to {MOST_WINDOWS * length:,} tokens.")
    return torch.cat(parts)
