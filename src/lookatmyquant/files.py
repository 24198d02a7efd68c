"""Reading users' text, and writing files so that a failure loses nothing."""

import glob
import os
import platform
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .errors import InputError


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8 text, without its byte-order mark and with Unix line ends."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB. Give a smaller file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any slow work, an output that cannot be written or would replace one of `inputs`."""
    with _writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
            raise InputError(f"{path} is also an input. Choose another output path.")
        if path.exists():
            path.open("r+b").close()  # fails if it is read-only or, on Windows, if llama.cpp is running it
        probe = _beside(path)
        probe.touch()
        probe.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` only if the block finishes."""
    with beside(path) as partial:
        yield partial
        publish({partial: path})


@contextmanager
def beside(path: Path) -> Iterator[Path]:
    """A temporary name for work towards `path`. Nothing is left under it."""
    partial = _beside(path)
    try:
        with _writing(path):
            yield partial
    finally:
        partial.unlink(missing_ok=True)


def publish(moves: Mapping[Path, Path], earlier: Iterable[Path] = ()) -> None:
    """Give finished files their names, in order, once all are safely on disk and the `earlier` ones are gone."""
    for partial in moves:
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
    for path in earlier:
        path.unlink()
    for partial, path in moves.items():
        partial.replace(path)


def _beside(path: Path) -> Path:
    """A new temporary name. Those that killed processes on this machine left for the same output are deleted."""
    start, end = f".{path.stem[:32]}.{zlib.crc32(os.fsencode(platform.node())):08x}-", f".partial{path.suffix}"
    for left in path.parent.glob(f"{glob.escape(start)}*-*{glob.escape(end)}"):
        process = left.name.removeprefix(start).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            with suppress(OSError):  # it may be another user's
                left.unlink()
    return path.with_name(f"{start}{os.getpid()}-{secrets.token_hex(4)}{end}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another output path.") from error
