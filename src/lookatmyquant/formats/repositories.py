"""Quantized files that are named by their repository on the Hugging Face hub."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from ..errors import InputError
from ..machine.resources import check_disk
from ..model.hub import from_hub
from ..model.loading import read_json

MLX_WEIGHTS = "model*.safetensors"
NAME = re.compile(
    r"(?P<host>hf\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)(:(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf))?", re.IGNORECASE
)
NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # in a file's name
PART = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")
MOST_LISTED = 60


@dataclass(frozen=True)
class Remote:
    given: str
    repository: str
    tag: str | None
    file: str | None


def as_remote(given: str) -> Remote | None:
    """None for a likely path, even a mistyped one: it begins with a folder here, or ends as a file does."""
    named = NAME.fullmatch(given)
    if not named or os.path.lexists(given):
        return None
    local = os.path.lexists(given.partition("/")[0]) or named["repository"].lower().endswith((".gguf", ".lamq"))
    if local and not (named["host"] or named["tag"]):
        return None
    return Remote(given, named["repository"], named["tag"], named["file"])


def is_mlx(folder: Path) -> bool:
    return (folder / "config.json").is_file() and isinstance(
        read_json(folder / "config.json").get("quantization"), dict
    )


def fetch(remote: Remote) -> Path:
    """A GGUF file's first part, or an MLX folder, in the hub's cache."""
    with from_hub(remote.given, "local path"), disable_progress_bars():
        folder, sizes = _listed(remote.repository)
    if mlx := not (remote.tag or remote.file) and is_mlx(folder):
        names = [name for name in sizes if fnmatchcase(name, MLX_WEIGHTS) or name == "tokenizer.json"]
    else:
        names = _chosen(remote, list(sizes))
    missing = [name for name in names if not (folder / name).is_file()]
    check_disk([(folder.parents[1], sum(sizes[name] for name in missing))])
    with from_hub(remote.given, "local path"):
        for name in missing:
            hub.hf_hub_download(remote.repository, name, revision=folder.name)
    return folder if mlx else folder / names[0]


def _listed(repository: str) -> tuple[Path, dict[str, int]]:
    """Its folder in the cache, and the size of each file that it has. What is cached serves without the network."""
    try:  # every repository starts with .gitattributes, and the hub's library warns if nothing matches
        folder = Path(hub.snapshot_download(repository, allow_patterns=["config.json", ".gitattributes"]))
    except hub_errors.IncompleteSnapshotError as error:
        folder = Path(error.snapshot_path)
    try:
        return folder, {file.path: file.size for file in hub.get_cached_repo_tree(repository, revision=folder.name)}
    except hub_errors.CachedRepoTreeNotFoundError:  # offline, with files that another program cached
        return folder, {path.relative_to(folder).as_posix(): 0 for path in folder.rglob("*") if path.is_file()}


def _chosen(remote: Remote, names: list[str]) -> list[str]:
    """The parts of the one GGUF file that is meant."""
    files: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(names):
        if name.lower().endswith(".gguf"):
            files[tuple(PART.split(name))].append(name)
    models = found = [parts for parts in files.values() if not NOT_A_MODEL.search(parts[0].rpartition("/")[2])]
    if remote.file:
        found = [parts for parts in files.values() if remote.file in parts]
    elif remote.tag:  # as in llama.cpp, except that F16 does not match BF16
        tag = re.compile(rf"(?<![a-z0-9]){re.escape(remote.tag)}[.-]", re.IGNORECASE)
        found = [parts for parts in models if tag.search(parts[0])]
    if len(found) == 1:
        return found[0]
    if not models:
        raise InputError(f"{remote.repository} holds no GGUF model and is not a quantized MLX one. Check the name.")
    listed = [f"\n  {remote.repository}/{parts[0]}" for parts in found or models]
    raise InputError(
        f"{remote.given} matches {len(found) or 'no'} files. Name one of these, or its type, as in "
        f"{remote.repository}:Q4_K_M.{''.join(listed[:MOST_LISTED])}" + "\n  ..." * (len(listed) > MOST_LISTED)
    )
