"""Arguments as callers give them, checked."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..effort import Effort
from ..errors import InputError
from ..files import check_writable
from ..formats.bases.base import open_base
from ..formats.split import PART, existing_parts, part_paths
from ..planning import Pin, Profile, load_profile
from ..planning.budget import parse_size
from ..planning.menus import is_program, known_type
from ..planning.priors.prior import SHIPPED, Prior, load_prior
from ..planning.targets import target_file

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Pins = str | Iterable[str] | Mapping[str, str]

Programs = object  # a program as text or as a word, or a list of them

MAX_WINDOWS = 100_000
METHODS = ("curvature", "probe", "direct")
DEVICES = ("auto", "cpu", "cuda", "mps")


def as_path(value: PathLike) -> Path:
    return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises for an unknown user)


def as_paths(values: Paths) -> list[Path]:
    return [as_path(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


def is_native(path: Path) -> bool:
    return path.suffix.lower() == ".lamq"


def as_output(
    value: PathLike, suffix: str | tuple[str, ...] | None, inputs: Iterable[Path] = (), text: bool = False
) -> Path:
    """Without a `suffix`, the file is JSON or else plain `text`, under any name but a model file's."""
    path = as_path(value)
    check_writable(path, inputs)
    suffixes = (suffix,) if isinstance(suffix, str) else suffix
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(
            f"This command writes {' or '.join(suffixes)} files, and {path} has another suffix. "
            f"Name it {path.stem}{suffixes[0]}."
        )
    if not suffix and path.suffix.lower() in (".gguf", ".lamq", ".safetensors"):
        what, end = ("text", "txt") if text else ("JSON", "json")
        raise InputError(f"This command writes {what}, and {path} is a model file's name. Name it {path.stem}.{end}.")
    return path


class Output(NamedTuple):
    """A model file to write."""

    path: Path
    split_size: int | None

    def disk(self, size: int) -> int:
        """The room that writing `size` bytes takes: splitting holds one part twice."""
        return size + min(size, self.split_size or 0)


def as_model_output(value: PathLike, split_size: str | int | None, inputs: list[Path], *suffixes: str) -> Output:
    path = as_output(value, suffixes, inputs)
    if is_native(path) and split_size is not None:
        raise InputError("A native file is not split. Drop --split-size, or write a .gguf file.")
    if named := PART.fullmatch(path.name):
        raise InputError(f"{path} is the name of one part. Give {named[1]}.gguf, and --split-size for parts.")
    for part in () if split_size is None else (*part_paths(path, 1), *existing_parts(path)):
        check_writable(part, inputs)
    return Output(path, as_size(split_size))


def as_size(value: str | int | None) -> int | None:
    return None if value is None else parse_size(value.strip() if isinstance(value, str) else f"{value}B")


def as_base(value: PathLike | None) -> tuple[Path | None, list[Path]]:
    """Its first part, and all its parts. Links are not followed, since a part's neighbours are found by name."""
    parts = [] if value is None else [part.absolute() for part in open_base(as_path(value)).parts]
    return parts[0] if parts else None, parts


def model_files(model: PathLike) -> list[Path]:
    """What a local model is made of, which no output may replace."""
    patterns = "*.safetensors", "*config.json", "*.index.json", "*token*", "vocab.json", "merges.txt", "*.jinja"
    return [path for pattern in patterns for path in as_path(model).glob(pattern) if path.suffix != ".gguf"]


def budget_files(options: Mapping[str, Any]) -> list[Path]:
    """The file that a budget reads, if any, which no output may replace."""
    return [path] if (path := target_file(options.get("target", "disk"))) else []


def as_effort(value: str) -> Effort:
    return Effort(as_choice(value, tuple(Effort), "an effort"))


def as_count(value: int, flag: str, least: int, most: int) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{flag} must be a whole number from {least} to {most:,}, not {value!r}.")
    return value


def as_seed(value: int) -> int:
    return as_count(value, "--seed", 0, 2**31 - 1)


def as_choice(value: str, choices: tuple[str, ...], what: str) -> str:
    if (name := str(value).strip().lower()) not in choices:
        raise InputError(f"{value!r} is not {what}. Choose from {', '.join(choices)}.")
    return name


class Menu(NamedTuple):
    native: bool = False
    programs: tuple[str, ...] = ()  # users' own


def as_menu(native: bool, programs: Programs, pins: Iterable[Pin], base: Path | None, rewrite: bool) -> Menu:
    """A program in a pin joins the menu too."""
    texts = [str(text) for text in (programs if isinstance(programs, list | tuple) else [programs])]
    texts = [known_type(text if is_program(text) else f"{text.strip()}()", "") for text in texts]
    texts = list(dict.fromkeys([*texts, *(pin.type for pin in pins if is_program(pin.type))]))
    if texts and not native:
        raise InputError("Only a native file can hold a program of your own. Write a .lamq file, or use --menu native.")
    if native and (base or rewrite):
        raise InputError(f"{'--base' if base else '--rewrite'} is for GGUF files; native ones need none. Drop it.")
    return Menu(native, tuple(texts))


class Method(NamedTuple):
    """How to get a profile."""

    files: list[Path] | None  # as `calibration_files` gives them
    effort: Effort
    seed: int
    rewrite: bool = False
    name: str = "curvature"
    prior: bool | Path = False  # if a path, that of a user's own
    profile: Path | None = None  # of a model with the same shapes
    guide: Prior | Profile | None = None  # what either of those holds


def as_method(
    calibration: Paths | None,
    effort: str,
    seed: int,
    rewrite: bool = False,
    method: str = "curvature",
    prior: bool | PathLike = False,
    profile: PathLike | None = None,
) -> Method:
    files, name = calibration_files(calibration), as_choice(method, METHODS, "a method")
    if not isinstance(rewrite, bool):
        raise InputError(f"rewrite must be True or False, not {rewrite!r}.")
    measured = {"--rewrite": rewrite, f"--method {name}": name != "curvature"}
    given = [flag for flag, used in (measured | {"--prior": prior, "--profile": profile}).items() if used]
    if files is None and given and given[0] in measured:
        raise InputError(f"{given[0]} needs text to measure on. Drop --calibration none.")
    if len(given) > 1 and given[-1] not in measured:
        raise InputError(f"{given[-1]} takes the place of measuring, so it cannot be used with {given[0]}. Drop one.")
    chosen, reused = as_prior(prior), None if profile is None else as_path(profile)
    guide = load_profile(reused) if reused else load_prior(prior_path(chosen)) if chosen else None
    return Method(files, as_effort(effort), as_seed(seed), rewrite, name, chosen, reused, guide)


def as_prior(value: bool | PathLike | None) -> bool | Path:
    if not isinstance(value, bool | str | os.PathLike | None):
        raise InputError(f"prior must be True, False or a file from `lamq prior`, not {value!r}.")
    return as_path(value) if isinstance(value, str | os.PathLike) else bool(value)


def prior_path(prior: bool | Path) -> Path:
    return prior if isinstance(prior, Path) else SHIPPED


def method_inputs(method: Method) -> list[Path]:
    return [path for path in (*(method.files or []), method.prior, method.profile) if isinstance(path, Path)]


class Resources(NamedTuple):
    device: str
    max_memory: int | None
    ray: str | None


def as_resources(device: str, max_memory: str | int | None, ray: str | None = None) -> Resources:
    name = as_choice(device, DEVICES, "a device")
    if ray is not None and not str(ray).strip():
        raise InputError("--ray needs an address. Give HOST:PORT, or `local`.")
    address = ray and ("local" if str(ray).strip().lower() == "local" else str(ray).strip())
    return Resources(name, as_size(max_memory), address)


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
