"""From a model and some text to a Profile, through the cache."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from ..codes.bounds import fits_float16
from ..effort import SETTINGS, Effort
from ..errors import InputError
from ..files import check_writable, replacing
from ..formats.write import gguf_layout
from ..model.source import Source
from ..model.stack import Stack, fastest_dtype
from ..model.trace import trace
from ..planning import ModelId, Option, Profile, fitting_types, load_profile
from ..planning.layout import BLOCKS
from ..progress import say
from ..text.calibration import Windows, read_windows, split_windows
from ..text.writing import write_windows
from .cache import cache_path
from .curvature import by_curvature
from .weights import by_weights


def calibration_text(source: Source, files: Sequence[Path] | None, effort: Effort, seed: int) -> Windows | None:
    """Windows of `files`; of text that the model writes if there are no files; none if `files` is None."""
    if files is None:
        return None
    return read_windows(files, source.tokenizer, SETTINGS[effort], seed) if files else _own_text(source, effort, seed)


def _own_text(source: Source, effort: Effort, seed: int) -> Windows:
    settings, path = SETTINGS[effort], cache_path(".safetensors", source.fingerprint, effort, seed)
    try:
        tokens = load(path.read_bytes())["tokens"]
    except (FileNotFoundError, SafetensorError):
        check_writable(path)
        count = settings.fit_windows + settings.check_windows
        tokens = write_windows(source, count, settings.window, seed)
        with replacing(path) as partial:
            partial.write_bytes(save({"tokens": tokens}))
    return split_windows("written by the model", tokens, settings)


def measure_profile(source: Source, text: Windows | None, effort: Effort, seed: int) -> Profile:
    model = ModelId(name=source.name, revision=source.revision, fingerprint=source.fingerprint)
    tokens = text and [text.origin, text.fit.tolist(), text.check.tolist()]
    path = cache_path(".json", source.fingerprint, tokens, effort, seed)
    if cached := _cached(path):
        layout = gguf_layout(source, [piece.sources[0] for piece in cached.layout.pieces])
        return cached.model_copy(update={"model": model, "layout": layout})  # the name and header are not content

    stack = Stack(source.load(fastest_dtype()))
    found = trace(stack)
    layout = gguf_layout(source, found.pieces)
    menus = {piece.sources[0]: _holding(source, piece.sources[0], fitting_types(piece)) for piece in layout.pieces}
    if text is None:
        damages, calibration = by_weights(source, found, menus, SETTINGS[effort]), None
    else:
        try:
            damages, calibration = by_curvature(source, stack, found, menus, text, SETTINGS[effort], seed)
        except torch.linalg.LinAlgError as error:  # at the most damping, only an H that is not finite fails
            raise InputError(f"{source.name} gives NaN or infinity when it runs. Use an undamaged copy.") from error
    options = {
        piece.name: tuple(
            Option(program=kind, bytes=piece.bytes_as(kind), damage=damage, decode_ops=1 if BLOCKS[kind][0] == 1 else 2)
            for kind, damage in damages[piece.sources[0]].items()
        )
        for piece in layout.pieces
    }
    profile = Profile(model=model, layout=layout, effort=effort, seed=seed, options=options, calibration=calibration)
    profile.save(path)
    return profile


def _cached(path: Path) -> Profile | None:
    check_writable(path)
    if not path.exists():
        return None
    try:
        profile = load_profile(path)
    except InputError:
        say("The cached profile is damaged, so the model will be measured again.")
        return None
    say("Using the cached profile.")
    return profile


def _holding(source: Source, name: str, types: list[str]) -> list[str]:
    """Those of `types` whose float16 scales can reach the tensor's largest weight."""
    return types if fits_float16(source.tensor(name)) else [kind for kind in types if kind in ("BF16", "F32")]
