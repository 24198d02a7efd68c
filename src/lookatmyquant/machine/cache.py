"""Slow results and unfinished work, kept by what they were computed from."""

import hashlib
import json
import os
import zlib
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from ..errors import InputError
from ..files import check_writable, replacing
from ..progress import say


def cache_folder(name: str) -> Path:
    """Only its owner can open it, as what is kept holds calibration text."""
    folder = Path(os.environ.get("LAMQ_CACHE") or user_cache_path("lookatmyquant", appauthor=False)).expanduser() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the cache {folder}: {error.strerror}. Set LAMQ_CACHE to another.") from error
    return folder


def cache_path(suffix: str, *inputs: object) -> Path:
    """Where the result for `inputs` belongs."""
    return cache_folder("measured") / (cache_key(*inputs) + suffix)


def recall(path: Path) -> bytes | None:
    """What was kept there, unless a byte of it has changed. Refuses now if a result could not be kept there later."""
    check_writable(path)
    try:
        return zlib.decompress(path.read_bytes())
    except FileNotFoundError:
        return None
    except zlib.error:
        say("A result in the cache is damaged, so it will be worked out again.")
        return None


def keep(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(zlib.compress(content, 1))  # for the checksum


def cache_key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([code_digest(), *inputs]).encode()).hexdigest()[:32]


@cache
def code_digest() -> str:
    """Results depend on this package's code and text too, so an upgrade never reuses a stale one."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".jsonl", ".json"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
