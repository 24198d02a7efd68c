"""A ladder's folder, in which only files that a ladder wrote are ever replaced."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Self

from ...errors import InputError, SetbackError
from ...files import check_writable, publish, read_text, replacing, temporary_folder
from ...formats.split import PART, existing_parts

RECORD = ".lamq-written"  # a line for each file that was ever written here: its SHA-256 and its name
MAX_RECORD_BYTES = 2**24


class Folder:
    """As a context, it is made if need be, and is removed again if nothing was put in it."""

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        self.path, self._inputs, self._made = path, inputs, False

    def __enter__(self) -> Self:
        if self.path.suffix.lower() in (".gguf", ".lamq") and not self.path.is_dir():
            raise InputError(
                f"A ladder is a folder, and {self.path} is a file's name. For one file, use `lamq compile`."
            )
        try:
            self._made = not self.path.exists()
            self.path.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {self.path}: {error.strerror}. Name another.") from error
        return self

    def __exit__(self, *_: object) -> None:
        if self._made:
            with suppress(OSError):
                self.path.rmdir()

    def check(self, names: Iterable[str]) -> list[Path]:
        """What writing these would replace, with any parts. Refuses to replace what is the user's."""
        paths = [self.path / name for name in names]
        paths += [part for path in paths if path.suffix == ".gguf" for part in existing_parts(path)]
        for path in (self.path / RECORD, *paths):
            check_writable(path, self._inputs)
        found, known = [path for path in paths if path.exists()], self._record()
        for path in found:
            if _line(path) not in known:
                raise SetbackError(
                    f"{path} would be replaced, and `lamq ladder` did not write it as it is now. "
                    "Move or delete it, or name another folder."
                )
        return found

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Where files wait under their own names until all are finished."""
        try:
            with temporary_folder(self.path, 0o777) as waiting:  # on Windows, files keep a private folder's rights
                yield waiting
        except OSError as error:
            raise SetbackError(
                f"Cannot write in {self.path}: {error.strerror or error}. Check its free space and permissions, and "
                "run the same command again."
            ) from error

    def publish(self, files: Sequence[Path]) -> None:
        """Move them in, in order. They are recorded first, so that a run which is killed here can be run again."""
        wholes = {f"{part[1]}.gguf" if (part := PART.fullmatch(file.name)) else file.name for file in files}
        earlier, lines = self.check(wholes), self._record() | set(map(_line, files))
        with replacing(self.path / RECORD) as partial:
            partial.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8", newline="\n")
        publish({file: self.path / file.name for file in files}, earlier)

    def _record(self) -> set[str]:
        path = self.path / RECORD
        return set(read_text(path, MAX_RECORD_BYTES).splitlines()) if path.exists() else set()


def digest(path: Path) -> str:
    found = path.stat()
    return _digest(path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@lru_cache(maxsize=1024)  # a large file takes minutes
def _digest(path: Path, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _line(path: Path) -> str:
    return f"{digest(path)}  {path.name}"
