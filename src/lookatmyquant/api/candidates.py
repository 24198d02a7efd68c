"""The files that `eval` is given: where each is, its weights, and the cache that it runs with."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..errors import InputError
from ..formats.mlx import MlxWeights, read_mlx
from ..formats.native.read import NativeWeights, check_vocabulary, contents, stack_of
from ..formats.read import FileWeights, read_weights
from ..formats.repositories import NAME, Remote, as_remote, fetch
from ..model.source import Source
from ..model.stack import Stack
from ..model.trace import trace
from ..planning.caches import by_reader
from ..planning.menus import EXACT_CACHE, GGUF_CACHES, NATIVE_CACHES
from ..planning.names import known_name
from .arguments import PathLike, Paths, as_path, is_native

Sides = dict[str, str]  # the type of all keys, and that of all values


@dataclass(frozen=True)
class Candidate:
    name: str
    size: int
    weights: FileWeights | NativeWeights | MlxWeights
    cache: dict[str, str]  # the quantized types, by reader
    shortcuts: bool = False

    def stack(self, device: torch.device) -> Stack:
        return stack_of(self.weights.source, device, self.shortcuts, self.cache)


def as_list(values: Paths) -> list[PathLike]:
    return [values] if isinstance(values, str | os.PathLike) else list(values)


def as_places(files: Paths) -> list[Path | Remote]:
    """Only a string can name a repository. Nothing is asked of the hub yet."""
    files = as_list(files)
    places = [(isinstance(file, str) and as_remote(file)) or as_path(file) for file in files]
    if not places:
        raise InputError("No file to score was given. Name at least one.")
    for file, place in zip(files, places, strict=True):
        if isinstance(place, Path) and not os.path.exists(place):  # noqa: PTH110 (pathlib raises on long names)
            either = isinstance(file, str) and NAME.fullmatch(file) and not is_native(place)
            hint = f", or write hf.co/{file} if it is a repository on the hub" if either else ""
            raise InputError(f"There is no file or folder {place}. Check the path{hint}.")
    return places


def as_sides(cache: str | Iterable[str]) -> Sides:
    names = cache.split(",") if isinstance(cache, str) else list(cache)
    if not 1 <= len(names) <= 2:
        raise InputError(f"--cache takes one type, or two as KEYS,VALUES, such as Q8_0 or KV8,KV4, not {cache!r}.")
    kinds = [known_name(name, (*NATIVE_CACHES, *GGUF_CACHES, EXACT_CACHE), "a cache type") for name in names]
    return {"keys": kinds[0], "values": kinds[-1]}


def cache_types(source: Source, sides: Sides) -> dict[str, str]:
    caches = trace(Stack(source.config, torch.float32)).caches
    if not caches and set(sides.values()) != {EXACT_CACHE}:
        raise InputError(
            f"A {source.config.model_type} model has no keys and values that can be rounded. Drop --cache."
        )
    for cache in caches:
        if (kind := sides[cache.side]) not in cache.types(native=kind in NATIVE_CACHES):
            raise InputError(
                f"The {cache.side} of {source.name} are {cache.width} wide, which is no whole number of {kind} blocks. "
                f"Choose from {', '.join(cache.types(native=True))}."
            )
    return by_reader(caches, {cache.name: sides[cache.side] for cache in caches})


def open_candidate(place: Path | Remote, source: Source, sides: Sides | None) -> Candidate:
    """Fetches and checks the file, and decodes nothing yet."""
    name, path = (place.given, fetch(place)) if isinstance(place, Remote) else (str(place), place)
    if path.is_dir():
        found = Candidate(name, (folder := read_mlx(path, source)).size, folder, {})
    elif is_native(path):
        found = Candidate(name, path.stat().st_size, native := _native(path, source), native.cache, native.shortcuts)
    else:
        found = Candidate(name, (file := read_weights(path, source)).file.size, file, {})
    return replace(found, cache=cache_types(found.weights.source, sides)) if sides else found


def _native(path: Path, source: Source) -> NativeWeights:
    with contents(path) as weights:
        check_vocabulary(weights, source)
    return weights
