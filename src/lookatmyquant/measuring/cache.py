"""Slow results, kept by what they were computed from."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from ..errors import InputError


def cache_path(suffix: str, *inputs: object) -> Path:
    """Where the result for `inputs` belongs. Only its owner can open the folder, as profiles hold calibration text."""
    folder = Path(os.environ.get("LAMQ_CACHE") or user_cache_path("lookatmyquant", appauthor=False)) / "measured"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the cache {folder}: {error.strerror}. Set LAMQ_CACHE to another.") from error
    return folder / (hashlib.sha256(json.dumps([_code_digest(), *inputs]).encode()).hexdigest()[:32] + suffix)


@cache
def _code_digest() -> str:
    """Results depend on this package's code too, so an upgrade never reuses a stale one."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
