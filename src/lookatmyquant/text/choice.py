"""Which text a verb calibrates or scores on: the user's, the model's own, or the built-in text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from ..effort import SETTINGS, Effort
from ..machine.cache import cache_path, keep, recall
from ..machine.journal import bytes_kept, resumable
from ..machine.resources import Machine
from ..model.source import Source
from ..progress import say, warn
from .builtin import builtin_windows
from .calibration import Windows, read_windows, split_windows
from .scoring import WINDOW
from .tokens import window_length
from .writing import windows_at_once, write_windows

OWN, BUILT_IN = "written by the model", "built in"


def calibration_text(
    source: Source, files: Sequence[Path] | None, effort: Effort, seed: int, machine: Machine, extra: bool = False
) -> Windows | None:
    """Windows of `files`; of default text if there are no files; none if `files` is None."""
    if files is None:
        return None
    settings = SETTINGS[effort] if extra else replace(SETTINGS[effort], extra_windows=0)
    length, count = window_length(source, settings.window), settings.fit_windows + settings.check_windows
    if files:
        return read_windows(files, source.tokenizer, replace(settings, window=length), seed)
    path = cache_path(".text", source.fingerprint, effort, seed, machine.device.type, machine.max_memory)
    with resumable(source.name, path.name):  # two runs take turns, and so go on with the same text
        texts = load(kept) if (kept := recall(path)) else {}
        if BUILT_IN in texts and bytes_kept(source.name):  # other text would waste the work that is kept
            warn("Using the built-in text, as the run that was stopped did for lack of memory.")
        elif OWN not in texts:
            texts = _default_text(source, count, length, seed, machine, scoring=False)
            keep(path, save({origin: tokens.contiguous() for origin, tokens in texts.items()}))
    [(origin, tokens)] = texts.items()
    text, used = split_windows(origin, tokens, settings), len(tokens) if origin == BUILT_IN else 0
    if not settings.extra_windows:
        return text
    more = builtin_windows(source, used + settings.extra_windows, length, seed)[used:]
    return replace(text, extra=more if len(more) else None)


def scoring_text(source: Source, count: int, length: int, seed: int, machine: Machine) -> dict[str, Tensor]:
    """By its origin. Seeds stop below 2³¹ and built-in records are kept back, so no file was calibrated on it."""
    length = window_length(source, length)
    passages = -(-length // WINDOW)  # in a window: writing a long one whole would take gigabytes of cache, and hours
    texts = _default_text(source, count * passages, min(length, WINDOW), seed + 2**31, machine, scoring=True)
    if passages == 1:
        return texts
    say(f"Each window joins passages of {WINDOW} tokens. To test long-range attention, give a long --text.")
    [(origin, tokens)] = texts.items()
    windows = tokens.flatten().split(passages * WINDOW)
    return {origin: torch.stack([window[:length] for window in windows if len(window) == len(windows[0])])}


def _default_text(
    source: Source, count: int, length: int, seed: int, machine: Machine, scoring: bool
) -> dict[str, Tensor]:
    if together := windows_at_once(source, length, machine):
        return {OWN: write_windows(source, count, length, seed, machine, together)}
    warn("The whole model does not fit in memory, so it cannot write its own text. Using the built-in text.")
    if len(windows := builtin_windows(source, count, length, None if scoring else seed)) < count:
        flag = "--text" if scoring else "--calibration"
        warn(f"It has {windows.numel():,} of the {count * length:,} tokens wanted. Give more with {flag}.")
    return {BUILT_IN: windows}
