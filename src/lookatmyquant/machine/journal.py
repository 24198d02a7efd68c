"""Work in progress, kept on disk: it takes no memory there, and a run that is killed can go on from its last step."""

import json
import os
import re
import shutil
import threading
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import InputError, SetbackError
from ..files import clear_leftovers, is_stale, temporary_folder
from ..progress import say
from .cache import cache_folder, cache_key
from .heap import release_memory

OURS = re.compile(r"lamq-[0-9a-f]{8}-\w+(\.lock)?")  # LAMQ_CACHE may name a folder that holds the user's own files
SYNC_SECONDS = 20  # a step that took longer is worth waiting for the disk, so that it outlasts a power cut


class Journal:
    """Named series of records. A record is any nest of tensors, numbers, strings, lists, tuples and dicts."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._log = folder, folder / "log"
        self._steps: set[str] = set()
        self._files: dict[str, set[int]] = {}  # by series
        self._fresh: list[tuple[str, int]] = []  # written since the last step finished
        self._lock, self._since = threading.Lock(), time.monotonic()

    def put(self, series: str, index: int, record: Any) -> None:
        path = self._path(series, index)
        with self._disk():
            with (partial := path.with_name(path.name + ".partial")).open("wb") as file:
                torch.save(tree_map_only(Tensor, _compact, record), file)
            partial.replace(path)
        with self._lock:
            self._fresh.append((series, index))

    def get(self, series: str, index: int, device: torch.device | str = "cpu") -> Any:
        with self._disk():
            return torch.load(self._path(series, index), map_location=device, weights_only=True)

    def has(self, series: str, index: int) -> bool:
        return self._path(series, index).exists()

    def series(self, series: str) -> Iterator[Any]:
        """All records that finished steps have left in it."""
        return (self.get(series, index) for index in sorted(self._files.get(series, ())))

    def finished(self, step: str) -> bool:
        return step in self._steps

    def finish(self, step: str, drop: Iterable[str] = ()) -> None:
        """Keep what has been written, and delete the series that no later step reads."""
        with self._lock:
            made, self._fresh = self._fresh, []
        entry = {"step": step, "made": made, "drop": list(drop)}
        with self._disk():
            slow = time.monotonic() - self._since > SYNC_SECONDS
            for name in made if slow else ():
                with self._path(*name).open("r+b") as file:
                    os.fsync(file.fileno())
            with self._log.open("ab") as log:
                log.write(_signed(json.dumps(entry).encode()) + b"\n")
                log.flush()
                if slow:
                    os.fsync(log.fileno())
            for path in self._apply(entry):
                path.unlink()
        release_memory()
        self._since = time.monotonic()

    def recover(self) -> None:
        """Take up what an earlier run finished, if all of it is sound, and delete the rest."""
        self._log.touch()
        try:
            whole = self._log.read_bytes().rfind(b"\n") + 1  # a line that was cut short never took effect
            os.truncate(self._log, whole)
            for line in self._log.read_bytes().splitlines():
                if line != _signed(entry := line.partition(b" ")[2]):
                    raise ValueError(line)
                self._apply(json.loads(entry))
            kept = {self._path(series, index) for series, indices in self._files.items() for index in indices}
            for path in kept:
                with zipfile.ZipFile(path) as record:
                    if record.testzip():
                        raise ValueError(path)
        except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
            say("The work that an earlier run left is damaged, so this one starts from the beginning.")
            self._steps, self._files, kept = set(), {}, set()
        if self._steps:
            say("Carrying on from where an earlier run stopped.")
            kept.add(self._log)
        for path in set(self._folder.iterdir()) - kept:
            path.unlink()

    def _apply(self, entry: dict[str, Any]) -> list[Path]:
        self._steps.add(entry["step"])
        for series, index in entry["made"]:
            self._files.setdefault(series, set()).add(index)
        return [self._path(series, index) for series in entry["drop"] for index in self._files.pop(series, ())]

    def _path(self, series: str, index: int) -> Path:
        return self._folder / f"{series}.{index}"

    @contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch reports a failed write as its own error
            reason = next((e.strerror for e in (error, error.__context__) if isinstance(e, OSError)), error)
            raise SetbackError(
                f"Cannot keep work in {self._folder.parent}: {reason}. Free some disk space and run the same command "
                "again, or set LAMQ_CACHE to another folder."
            ) from error


@contextmanager
def resumable(model: str, *inputs: object) -> Iterator[Journal]:
    """The journal of the work on `model` that `inputs` define. It is deleted when the work is done or is refused."""
    folder = _work_folder() / (_prefix(model) + cache_key(*inputs))
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another run that is doing the same work.")
        lock.acquire()
    try:
        folder.mkdir(exist_ok=True)
        journal = Journal(folder)
        journal.recover()
        yield journal
    except InputError as error:
        if not isinstance(error, SetbackError) and not isinstance(error.__cause__, OSError):
            shutil.rmtree(folder)
        raise
    else:
        shutil.rmtree(folder, ignore_errors=True)  # the work is done, whatever has become of the cache
    finally:
        lock.release()


@contextmanager
def scratch() -> Iterator[Journal]:
    """A journal that no later run takes up."""
    with temporary_folder(_work_folder()) as folder:
        yield Journal(folder)


def bytes_kept(model: str) -> int:
    """The most that one stopped run on `model` has left, which it will not need to find again when it carries on."""

    def size(folder: Path) -> int:
        with suppress(OSError):  # a run that is still going may delete a file
            return sum(path.stat().st_size for path in folder.iterdir())
        return 0

    return max((size(log.parent) for log in _work_folder().glob(f"{_prefix(model)}*/log")), default=0)


def _prefix(model: str) -> str:
    return f"lamq-{cache_key(model)[:8]}-"


def _work_folder() -> Path:
    clear_leftovers(folder := cache_folder("work"))
    for path in folder.iterdir():
        with suppress(OSError):  # another run may be clearing it too, or may hold the lock: some take weeks
            if OURS.fullmatch(path.name) and is_stale(path):
                with FileLock(path.with_suffix(".lock"), blocking=False):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
    return folder


def _compact(tensor: Tensor) -> Tensor:
    """torch would save all of the tensor that a view is of."""
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _signed(entry: bytes) -> bytes:
    return b"%08x %b" % (zlib.crc32(entry), entry)
