"""Arguments as callers give them, checked."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..effort import Effort
from ..errors import InputError
from ..files import check_writable
from ..formats.base import open_base
from ..formats.split import existing_parts, part_paths
from ..planning.budget import parse_size

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Pins = str | Iterable[str] | Mapping[str, str]

DEVICES = ("auto", "cpu", "cuda", "mps")


def as_path(value: PathLike) -> Path:
    return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises for an unknown user)


def as_paths(values: Paths) -> list[Path]:
    return [as_path(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


def is_native(path: Path) -> bool:
    return path.suffix.lower() == ".lamq"


def as_output(value: PathLike, suffix: str | None, inputs: Iterable[Path] = ()) -> Path:
    path = as_path(value)
    check_writable(path, inputs)
    if suffix and path.suffix.lower() != suffix:
        raise InputError(
            f"This command writes {suffix} files, and {path} has another suffix. Name it {path.stem}{suffix}."
        )
    if not suffix and path.suffix.lower() in (".gguf", ".lamq", ".safetensors"):
        raise InputError(f"This command writes JSON, and {path} is a model file's name. Name it {path.stem}.json.")
    return path


class Output(NamedTuple):
    """A GGUF file to write."""

    path: Path
    split_size: int | None

    def disk(self, size: int) -> int:
        """The room that writing `size` bytes takes: splitting holds one part twice."""
        return size + min(size, self.split_size or 0)


def as_gguf_output(value: PathLike, split_size: str | int | None, inputs: list[Path]) -> Output:
    path = as_output(value, ".gguf", inputs)
    for part in () if split_size is None else (*part_paths(path, 1), *existing_parts(path)):
        check_writable(part, inputs)
    return Output(path, as_split_size(split_size))


def as_split_size(value: str | int | None) -> int | None:
    return None if value is None else parse_size(value.strip() if isinstance(value, str) else f"{value}B")


def as_base(value: PathLike | None) -> tuple[Path | None, list[Path]]:
    """Its first part, and all its parts. Links are not followed, since a part's neighbours are found by name."""
    parts = [] if value is None else [part.absolute() for part in open_base(as_path(value)).parts]
    return parts[0] if parts else None, parts


def model_files(model: PathLike) -> list[Path]:
    """What a local model is made of, which no output may replace."""
    patterns = "*.safetensors", "*config.json", "*.index.json", "*token*", "vocab.json", "merges.txt", "*.jinja"
    return [path for pattern in patterns for path in as_path(model).glob(pattern) if path.suffix != ".gguf"]


def as_effort(value: str) -> Effort:
    try:
        return Effort(str(value).strip().lower())
    except ValueError:
        raise InputError(f"{value!r} is not an effort. Choose from {', '.join(Effort)}.") from None


def as_count(value: int, flag: str, least: int, most: int) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{flag} must be a whole number from {least} to {most:,}, not {value!r}.")
    return value


def as_seed(value: int) -> int:
    return as_count(value, "--seed", 0, 2**31 - 1)


class Method(NamedTuple):
    """How to measure."""

    files: list[Path] | None  # as `calibration_files` gives them
    effort: Effort
    seed: int
    rewrite: bool


def as_method(files: list[Path] | None, effort: Effort, seed: int, rewrite: bool) -> Method:
    if not isinstance(rewrite, bool):
        raise InputError(f"rewrite must be True or False, not {rewrite!r}.")
    if rewrite and files is None:
        raise InputError("--rewrite needs text to measure its benefit on. Drop --calibration none.")
    return Method(files, effort, seed, rewrite)


class Resources(NamedTuple):
    device: str
    max_memory: int | None
    ray: str | None


def as_resources(device: str, max_memory: str | int | None, ray: str | None = None) -> Resources:
    if (name := str(device).strip().lower()) not in DEVICES:
        raise InputError(f"{device!r} is not a device. Choose from {', '.join(DEVICES)}.")
    if ray is not None and not str(ray).strip():
        raise InputError("--ray needs an address. Give HOST:PORT, or `local`.")
    address = ray and ("local" if str(ray).strip().lower() == "local" else str(ray).strip())
    return Resources(name, None if max_memory is None else parse_size(str(max_memory)), address)


def calibration_files(value: Paths | None) -> list[Path] | None:
    """The user's files; an empty list if the model is to write its own text; None for "none"."""
    if value is None:
        return []
    paths = as_paths(value)
    if not paths:
        raise InputError("The list of calibration files is empty. Name one, or let the model write its own text.")
    if any(str(path).lower() == "none" for path in paths):
        if len(paths) > 1:
            raise InputError("--calibration none cannot be used with files. Give one or the other.")
        return None
    return paths
