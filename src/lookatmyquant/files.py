"""Reading users' text, and writing files so that a failure loses nothing."""

import os
import platform
import re
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from .errors import FULL, InputError, SetbackError

KEPT_SECONDS = 7 * 24 * 3600  # for what nobody comes back to
TEMPORARY = re.compile(r"\..*\.([0-9a-f]{8})-([0-9]{1,9})-([0-9a-f]{8})[0-9a-f]*\.partial(\.[^.]*)?", re.DOTALL)
RUN = secrets.token_hex(4)  # a container that starts again often gives its process the same number
OF_A_MODEL = re.compile(
    r"((generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab|.*\.index)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.(jinja|json)|readme\.md",
    re.IGNORECASE,
)


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8 text, without its byte-order mark and with Unix line ends."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB. Give a smaller file.")
        if "\0" in (text := path.read_text(encoding="utf-8-sig"))[:2]:
            raise InputError(f"{path} is UTF-16 or is not text. Save it as UTF-8.")
        return text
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
        if _is_of_a_model(path):
            raise InputError(f"{path} is the name of one of a model's own files. Choose another output path.")
        if path.exists():
            path.open("r+b").close()  # fails if it is read-only or, on Windows, if llama.cpp is running it
        clear_leftovers(path.parent)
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
        _remove(partial)


@contextmanager
def temporary_folder(parent: Path | None = None, mode: int = 0o700) -> Iterator[Path]:
    """After a kill, the next one in the same place deletes it."""
    clear_leftovers(parent := parent or Path(tempfile.gettempdir()))
    folder = _beside(parent / "lamq")
    try:
        folder.mkdir(mode)
        yield folder
    finally:
        _remove(folder)


def publish(moves: Mapping[Path, Path], earlier: Iterable[Path] = ()) -> None:
    """Give finished files their names, in order, once all are safely on disk. Then delete the `earlier` ones.

    If it is stopped, all are as they were. Those that they replace go aside first, so that not even a kill mixes them.
    """
    for partial in moves:
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
    aside = {path: _beside(path) for path in reversed([*moves.values()]) if len(moves) > 1 and path.is_file()}
    stale = [path for path in earlier if path not in moves.values()]
    renames = [*aside.items(), *moves.items()]
    try:
        for old, new in renames:
            old.replace(new)
    except BaseException:
        for old, new in reversed(renames) if len(moves) > 1 else ():
            if new.exists() and not old.exists():
                new.replace(old)
        raise
    try:
        for path in stale:
            path.unlink(missing_ok=True)
    finally:
        for path in aside.values():
            _remove(path)


def clear_leftovers(folder: Path) -> None:
    """Delete the temporary files of killed runs. Another machine's may be in use, so they get a week."""
    for path in folder.glob(".*.partial*"):
        if named := TEMPORARY.fullmatch(path.name):
            with suppress(OSError):  # another run may be clearing it too
                process = int(named[2])
                ended = named[3] != RUN if process == os.getpid() else not psutil.pid_exists(process)
                if ended if named[1] == _machine() else is_stale(path):
                    _remove(path)


def is_stale(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > KEPT_SECONDS


def _is_of_a_model(path: Path) -> bool:
    """Whichever model that is: `plan` and `prior` are not told of one."""
    template = path.parent.name == "additional_chat_templates"
    folder, named = path.parents[template], template or OF_A_MODEL.fullmatch(path.name)
    return bool(named and (folder / "config.json").exists() and [*folder.glob("*.safetensors")])


def _beside(path: Path) -> Path:
    owner = f"{_machine()}-{os.getpid()}-{RUN}{secrets.token_hex(4)}"
    return path.with_name(f".{path.stem[:32]}.{owner}.partial{path.suffix}")


@cache
def _machine() -> str:
    """Where a process's number holds. Containers can share a host's name, but not its numbers."""
    numbering = Path("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(platform.node()), numbering.stat().st_ino if numbering.exists() else 0):08x}"


def _remove(path: Path) -> None:
    with suppress(OSError):  # which would hide the fault that led here
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if TEMPORARY.fullmatch(path.name):  # work towards another file, whose name the user knows
            raise
        way = "Free some space, and run the same command again" if error.errno in FULL else "Choose another output path"
        raise SetbackError(f"Cannot write {path}: {error.strerror or error}. {way}.") from error
