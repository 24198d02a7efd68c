"""The records of a user's JSON file: one to a line, or all in one array."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ..errors import InputError
from ..files import read_text

OPEN_LINE = re.compile(r"\s*+.*[\[{,][ \t]*\n")  # a first line that ends so is not a whole record


def read_records(path: Path, max_bytes: int) -> Iterator[tuple[Any, str]]:
    """Each with its keys in lower case, and its place for a message. A list of messages is one record."""
    text = read_text(path, max_bytes)
    lines = ((line.lstrip("\ufeff"), f"{path}, line {n}") for n, line in enumerate(text.split("\n"), 1))
    for part, where in [(text, str(path))] if OPEN_LINE.match(text) else lines:
        if not part.strip():
            continue
        try:
            value = _lowered(from_json(part))
        except ValueError as error:
            reason = str(error).replace("line 1 column", "column") if "\n" not in part else error
            raise InputError(f"{where} is not valid JSON: {reason}. Write one JSON object a line.") from error
        match value:
            case [{"role": _}, *_]:
                yield value, where
            case [*records]:
                yield from ((record, f"Record {n} of {where}") for n, record in enumerate(records, 1))
            case _:
                yield value, where


def _lowered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.lower(): _lowered(each) for key, each in value.items()}
    return list(map(_lowered, value)) if isinstance(value, list) else value
