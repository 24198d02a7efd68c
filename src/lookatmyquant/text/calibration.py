"""Calibration windows from the user's files: plain text, or JSON Lines of text or chat messages."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..effort import Settings
from ..errors import InputError
from ..files import read_text
from ..planning import Calibration
from ..progress import warn
from .records import read_records
from .tokens import Message, chat_tokens, cut_windows, text_tokens

FEWEST_TOKENS = 32
MAX_BYTES = 2**30
RECORDS = (".jsonl", ".ndjson", ".json")
EXCERPT = 16  # characters for each token of a window, so that nearly any excerpt fills one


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
    measured = settings.fit_windows + settings.check_windows
    wanted = measured + settings.extra_windows
    window, enough = settings.window, wanted * settings.window
    generator = torch.Generator().manual_seed(seed)
    streams = [_joined(_passages(path, tokenizer, window, generator), window, enough) for path in paths]
    if (total := sum(map(len, streams))) < FEWEST_TOKENS:
        raise InputError(
            f"The calibration text has only {total} tokens. Give at least {FEWEST_TOKENS}, and ideally "
            f"{enough:,}, or leave out --calibration to let the model write its own."
        )
    # The windows that are measured go first, so that no two of them share an excerpt while the files have more.
    tokens = _dealt(streams, window, measured * window) + _dealt(streams, window, settings.extra_windows * window)
    windows = cut_windows(tokenizer, tokens, min(window, total // 2))[:wanted]
    if len(windows) < wanted:
        warn(f"The calibration text has {total:,} tokens. More, up to {enough:,}, would give a closer file.")
    extra = windows[measured:] if len(windows) > measured else None
    return replace(split_windows(origin_of(paths), windows[:measured], settings), extra=extra)


def origin_of(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths).encode(errors="replace").decode()  # a name need not be Unicode


def _parted(windows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rest, and `count` of them that are evenly spaced."""
    taken = torch.zeros(len(windows), dtype=torch.bool)
    taken[((torch.arange(count) + 0.5) * len(windows) / count).long()] = True
    return windows[~taken], windows[taken]


def read_documents(path: Path) -> list[str | list[Message]]:
    """A plain file is one document."""
    if path.suffix.lower() in RECORDS:
        documents = [_document(record, where) for record, where in read_records(path, MAX_BYTES)]
    else:
        documents = [_composed(text)] if (text := read_text(path, MAX_BYTES).strip()) else []
    if not documents:
        raise InputError(f"{path} is empty. Give a file of text.")
    return [document for document in documents if not isinstance(document, str) or not document.isspace()]


def document_tokens(tokenizer: PreTrainedTokenizerFast, document: str | list[Message], path: Path) -> list[int]:
    try:
        return text_tokens(tokenizer, document) if isinstance(document, str) else chat_tokens(tokenizer, document)
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses a chat in {path}: {error}. Correct it.") from error


def _passages(
    path: Path, tokenizer: PreTrainedTokenizerFast, window: int, generator: torch.Generator
) -> Iterator[list[int]]:
    """A window from each excerpt of a file in random order, then a second from each, and so on. A chat stays whole."""
    longest, rests = EXCERPT * window, []
    excerpt = re.compile(rf".{{{longest // 2},{longest}}}(?=\s|\Z)|.{{1,{longest}}}", re.DOTALL)  # ends with a word
    parts = [x for each in read_documents(path) for x in (excerpt.findall(each) if isinstance(each, str) else [each])]
    for index in torch.randperm(len(parts), generator=generator).numpy():
        tokens = document_tokens(tokenizer, parts[index], path)
        taken = window if isinstance(parts[index], str) else len(tokens)
        yield tokens[:taken]
        rests.append(tokens[taken:])
    for start in range(0, max(map(len, rests), default=0), window):
        yield from (rest[start : start + window] for rest in rests)


def _dealt(streams: list[list[int]], window: int, enough: int) -> list[int]:
    """Take tokens off the streams, equally from each while it lasts. What is left of each still starts a window."""
    shares, left = [], enough
    for done, stream in enumerate(sorted(streams, key=len)):
        size = min(len(stream), left // (len(streams) - done))
        shares += [stream[start : min(start + window, size)] for start in range(0, size, window)]
        end, left = size + -size % window, left - size
        stream[:] = stream[end:] + stream[size:end]
    return _joined(shares, window, enough)


def _joined(passages: Iterable[list[int]], window: int, enough: int) -> list[int]:
    """Up to about `enough` tokens. A passage of whole windows is not cut across; the others fill windows in turn."""
    tokens, loose = [], list[int]()
    for passage in passages:
        loose = loose + passage if len(passage) % window else passage + loose
        whole = len(loose) // window * window
        tokens += loose[:whole]
        loose = loose[whole:]
        if len(tokens) >= enough:
            break
    return tokens + loose


def _document(record: object, where: str) -> str | list[Message]:
    match record:
        case {"messages": [_, *_] as messages} | ([_, *_] as messages):
            return [_message(message, where) for message in messages]
        case {"text": str(text)} | str(text):
            return _composed(text) + "\n\n"
    raise InputError(f'{where} holds no text. Write {{"text": "..."}} or {{"messages": [...]}}.')


def _message(message: object, where: str) -> Message:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role.strip().lower(), "content": _composed(content)}
        case {"role": str(role), "content": None | list() as parts}:  # a tool call, or text among images
            texts = [part.get("text") for part in parts or () if isinstance(part, dict)]
            return _message({"role": role, "content": "".join(text for text in texts if isinstance(text, str))}, where)
    raise InputError(f'{where} has a message that is not {{"role": "...", "content": "..."}}. Correct it.')


def _composed(text: str) -> str:
    """An accent may be saved apart from its letter, which is not how models have seen it."""
    return unicodedata.normalize("NFC", text)
