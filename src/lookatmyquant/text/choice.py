"""Which text a verb calibrates or scores on: the user's, the model's own, or the built-in text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ..effort import SETTINGS, Effort
from ..files import check_writable, replacing
from ..machine.cache import cache_path
from ..machine.resources import Machine
from ..model.source import Source
from ..progress import say
from .builtin import builtin_windows
from .calibration import Windows, read_windows, split_windows
from .tokens import window_length
from .writing import windows_at_once, write_windows

OWN, BUILT_IN = "written by the model", "built in"


def calibration_text(
    source: Source, files: Sequence[Path] | None, effort: Effort, seed: int, machine: Machine
) -> Windows | None:
    """Windows of `files`; of default text if there are no files; none if `files` is None."""
    if files is None:
        return None
    settings = SETTINGS[effort]
    length, count = window_length(source, settings.window), settings.fit_windows + settings.check_windows
    if files:
        return read_windows(files, source.tokenizer, replace(settings, window=length), seed)
    path = cache_path(".safetensors", source.fingerprint, effort, seed, machine.device.type, machine.max_memory)
    try:
        return split_windows(OWN, load(path.read_bytes())["tokens"], settings)
    except (FileNotFoundError, SafetensorError):
        check_writable(path)
    if not (together := _writable(source, length, machine)):
        return split_windows(BUILT_IN, builtin_windows(source, count, length, seed), settings)
    tokens = write_windows(source, count, length, seed, machine, together)
    with replacing(path) as partial:
        partial.write_bytes(save({"tokens": tokens}))
    return split_windows(OWN, tokens, settings)


def scoring_text(source: Source, count: int, length: int, seed: int, machine: Machine) -> dict[str, Tensor]:
    """By its origin. Seeds stop below 2³¹ and built-in records are kept back, so no file was calibrated on it."""
    length = window_length(source, length)
    if together := _writable(source, length, machine):
        return {OWN: write_windows(source, count, length, seed + 2**31, machine, together)}
    return {BUILT_IN: builtin_windows(source, count, length)}


def _writable(source: Source, length: int, machine: Machine) -> int:
    if not (together := windows_at_once(source, length, machine)):
        say("The whole model does not fit in memory, so it cannot write its own text. Using the built-in text.")
    return together
