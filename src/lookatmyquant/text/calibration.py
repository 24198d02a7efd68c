"""Calibration windows from the user's files: plain text, or JSON Lines of text or chat messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from jinja2 import TemplateError
from pydantic_core import from_json
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..effort import Settings
from ..errors import InputError
from ..files import read_text
from ..planning import Calibration
from ..progress import say
from .tokens import Message, chat_tokens, cut_windows, text_tokens

FEWEST_TOKENS = 32
MAX_BYTES = 2**30
RECORDS = (".jsonl", ".ndjson", ".json")
EXCERPT = 4096  # characters of plain text that stay together when a long file is sampled


@dataclass(frozen=True)
class Windows:
    origin: str
    fit: Tensor  # [windows, length]
    check: Tensor
    extra: Tensor | None = None

    @classmethod
    def of(cls, calibration: Calibration) -> "Windows":
        return cls(calibration.origin, *(torch.from_numpy(x).long() for x in calibration.windows))

    @property
    def key(self) -> list[object]:
        return [self.origin, *(x.tolist() for x in (self.fit, self.check, self.extra) if x is not None)]


def split_windows(origin: str, windows: Tensor, settings: Settings) -> Windows:
    """Set aside any that are too many to measure, and hold out the share of the rest that `settings` asks for."""
    measured = settings.fit_windows + settings.check_windows
    windows, extra = _parted(windows, max(0, len(windows) - measured))
    fit, check = _parted(windows, max(1, len(windows) * settings.check_windows // measured))
    return Windows(origin, fit, check, extra if len(extra) else None)


def read_windows(paths: Sequence[Path], tokenizer: PreTrainedTokenizerFast, settings: Settings, seed: int) -> Windows:
    """As many windows as `settings` asks for, from all over the files and equally from each while it lasts."""
    wanted = settings.fit_windows + settings.check_windows + settings.extra_windows
    enough = wanted * settings.window
    generator = torch.Generator().manual_seed(seed)
    streams = [_tokens(path, tokenizer, enough, generator) for path in paths]
    if (total := sum(map(len, streams))) < FEWEST_TOKENS:
        raise InputError(
            f"The calibration text has only {total} tokens. Give at least {FEWEST_TOKENS}, and ideally "
            f"{enough:,}, or leave out --calibration to let the model write its own."
        )
    tokens, left = [], enough
    for done, stream in enumerate(sorted(streams, key=len)):
        tokens += stream[: left // (len(streams) - done)]
        left = enough - len(tokens)
    windows = cut_windows(tokenizer, tokens, min(settings.window, total // 2))[:wanted]
    if len(windows) < wanted:
        say(f"The calibration text has {total:,} tokens. More, up to {enough:,}, would give a closer file.")
    return split_windows(origin_of(paths), windows, settings)


def origin_of(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths).encode(errors="replace").decode()  # a name need not be Unicode


def _parted(windows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rest, and `count` of them that are evenly spaced."""
    taken = torch.zeros(len(windows), dtype=torch.bool)
    taken[((torch.arange(count) + 0.5) * len(windows) / count).long()] = True
    return windows[~taken], windows[taken]


def read_documents(path: Path) -> list[str | list[Message]]:
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"The calibration file {path} is empty. Give text, or leave out --calibration.")
    records: list[str | list[Message]] = [text.strip()]
    if path.suffix.lower() in RECORDS:
        records = [_record(line, f"{path}, line {n}") for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    return [document for record in records for document in _excerpts(record)]


def document_tokens(tokenizer: PreTrainedTokenizerFast, document: str | list[Message], path: Path) -> list[int]:
    try:
        return text_tokens(tokenizer, document) if isinstance(document, str) else chat_tokens(tokenizer, document)
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses a chat in {path}: {error}. Correct it.") from error


def _tokens(path: Path, tokenizer: PreTrainedTokenizerFast, enough: int, generator: torch.Generator) -> list[int]:
    """A file's documents in random order, up to `enough` tokens."""
    documents, tokens = read_documents(path), []
    for index in torch.randperm(len(documents), generator=generator).tolist():
        tokens += document_tokens(tokenizer, documents[index], path)
        if len(tokens) >= enough:
            break
    return tokens


def _excerpts(record: str | list[Message]) -> Sequence[str | list[Message]]:
    """Text in parts, so that one long record cannot fill every window. A chat stays whole."""
    if not isinstance(record, str):
        return [record]
    return [record[start : start + EXCERPT] for start in range(0, len(record), EXCERPT)] if record.strip() else []


def _record(line: str, where: str) -> str | list[Message]:
    try:
        record = from_json(line)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON. Write one JSON object a line.") from error
    match {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else record:
        case {"messages": [_, *_] as messages} | ([_, *_] as messages):
            return [_message(message, where) for message in messages]
        case {"text": str(text)} | str(text):
            return text + "\n\n"
    raise InputError(f'{where} holds no text. Write {{"text": "..."}} or {{"messages": [...]}}.')


def _message(message: object, where: str) -> Message:
    match {key.lower(): value for key, value in message.items()} if isinstance(message, dict) else None:
        case {"role": str(role), "content": str(content)}:
            return {"role": role.lower(), "content": content}
    raise InputError(f'{where} has a message that is not {{"role": "...", "content": "..."}}. Correct it.')
