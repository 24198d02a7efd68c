"""Windows to score on."""

from pathlib import Path

from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..errors import InputError
from ..files import read_text
from .calibration import MAX_BYTES
from .tokens import cut_windows, text_tokens

WINDOW = 512
LONGEST_TOKEN = 32  # characters; no real text averages more, so this much of a file is enough


def scoring_windows(path: Path, tokenizer: PreTrainedTokenizerFast, count: int, length: int = WINDOW) -> Tensor:
    """The file's first `count` windows, or as many as it has. A text shorter than one window is a short window."""
    text = read_text(path, MAX_BYTES)
    tokens = text_tokens(tokenizer, text[: (count + 1) * length * LONGEST_TOKEN])
    if len(tokens) < 2 or not text.strip():
        raise InputError(f"{path} has too little text to score. Give at least a sentence.")
    return cut_windows(tokenizer, tokens, min(length, len(tokens)))[:count]
