"""What the readers of a checkpoint share: JSON, silence from transformers, and the words for damage."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from ..errors import InputError
from ..files import read_text

MAX_TEXT_BYTES = 256 * 2**20  # the largest real tokenizer.json is about 35 MB


def read_json(path: Path, clean: Callable[[dict[str, Any]], Any] | None = None) -> dict[str, Any]:
    text = read_text(path, MAX_TEXT_BYTES)
    try:
        fields = json.loads(text, object_hook=clean)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({brief(error)}). Correct it or download it again.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object. Correct it or download it again.")
    return fields


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def incomplete(model: str, part: str) -> InputError:
    return InputError(f"{model} is incomplete: {part} is missing. Download or save the model again.")


@contextmanager
def quiet() -> Iterator[None]:
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
