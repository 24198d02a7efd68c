"""A GGUF file in one part or several, named and marked as llama-gguf-split does it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, Keys

from ..errors import InputError
from ..files import beside, publish
from ..progress import say
from .header import Entry, Header, Metadata, aligned, pack_entry, pack_header, read_header

MARKS = _, COUNT, _ = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)
PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
CHUNK = 2**24  # bytes read at a time


@dataclass(frozen=True)
class Gguf:
    """All the parts of a file."""

    parts: dict[Path, Header]
    entries: dict[str, Entry]
    homes: dict[str, Path]  # the part that holds each tensor

    @property
    def path(self) -> Path:
        return next(iter(self.parts))

    @property
    def metadata(self) -> Metadata:
        return self.parts[self.path].metadata

    @property
    def packed(self) -> dict[str, bytes]:
        """The metadata as it is stored, without the marks of a split."""
        return {key: value for key, value in self.parts[self.path].packed.items() if key not in MARKS}

    @property
    def size(self) -> int:
        return sum(header.file_bytes for header in self.parts.values())

    def start(self, name: str) -> int:
        """Of a tensor's data, in its part."""
        return self.parts[self.homes[name]].data_start + self.entries[name].offset

    def chunks(self, name: str) -> Iterator[bytes]:
        size = self.entries[name].bytes
        with self.homes[name].open("rb") as file:
            file.seek(self.start(name))
            for done in range(0, size, CHUNK):
                yield file.read(min(CHUNK, size - done))


def open_gguf(path: Path) -> Gguf:
    """`path` may be any part of a split file."""
    header = read_header(path)
    split = str(header.metadata.get(COUNT, 0)) not in ("0", "1")
    parts = _all_parts(path, header) if split else {path: header}
    entries: dict[str, Entry] = {}
    homes: dict[str, Path] = {}
    for part, found in parts.items():
        if repeated := found.entries.keys() & homes:
            name = min(repeated)
            raise _mismatched(part, homes[name], f"both hold {name[:80]!r}")
        entries |= found.entries
        homes |= dict.fromkeys(found.entries, part)
    if split and str(len(entries)) != _marks(header)[2]:
        raise InputError(
            f"The parts of {path} hold {len(entries)} tensors, not {_marks(header)[2]}, so they come from different "
            "splits. Download or build them all again."
        )
    return Gguf(parts, entries, homes)


def _all_parts(path: Path, header: Header) -> dict[Path, Header]:
    named, (number, count, tensors) = PART.fullmatch(path.name), _marks(header)
    if not named or (number, count) != (str(int(named[2]) - 1), str(int(named[3]))) or int(number) >= int(count):
        raise InputError(
            f"{path} is one of {count} parts of a split file, and its name does not say which. Give each part the "
            "name that it was written with, such as NAME-00001-of-00003.gguf."
        )
    parts = {}
    for index, part in enumerate(part_paths(path.with_name(f"{named[1]}.gguf"), int(count))):
        if not part.is_file():
            raise InputError(f"{part} is missing: it is part of {path.name}. Put all {count} parts in one folder.")
        parts[part] = header if part == path else read_header(part)
        if _marks(parts[part]) != (str(index), count, tensors):
            raise _mismatched(part, path, f"it is not marked as part {index + 1} of {count}, of {tensors} tensors")
    return parts


def _marks(header: Header) -> tuple[str, ...]:
    return tuple(str(header.metadata.get(key))[:20] for key in MARKS)


def _mismatched(part: Path, other: Path, reason: str) -> InputError:
    return InputError(f"{part} does not belong with {other.name}: {reason}. Download or build all the parts again.")


def part_paths(path: Path, count: int) -> list[Path]:
    return [path.with_name(f"{path.stem}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]


def existing_parts(path: Path) -> list[Path]:
    """What earlier splits under this name have left, first parts first."""
    found = ((other, PART.fullmatch(other.name)) for other in path.parent.glob("*-of-*.gguf"))
    return sorted(other for other, named in found if named and named[1] == path.stem)


def _header(metadata: Mapping[str, Any], entries: Iterable[Entry], marks: tuple[int, int, int] = (0, 0, 0)) -> bytes:
    typed = np.uint16(marks[0]), np.uint16(marks[1]), np.int32(marks[2])
    return pack_header({**metadata, **dict(zip(MARKS, typed, strict=True))}, entries)


PART_BYTES = len(_header({}, [])) + GGUF_DEFAULT_ALIGNMENT  # the most that each part adds to the total


def bytes_alone(entry: Entry) -> int:
    """Of a part that holds only this tensor."""
    return len(_header({}, [entry])) + aligned(entry.bytes)


def partition(metadata: Mapping[str, Any], entries: Iterable[Entry], limit: int) -> list[tuple[bytes, list[Entry]]]:
    """Each part's header and tensors. The first has the metadata, and may have nothing else."""
    entries, used = list(entries), len(_header(metadata, []))
    needs = {"The metadata": used} | {f"{entry.name} as {entry.type.name}": bytes_alone(entry) for entry in entries}
    if needs[largest := max(needs, key=needs.__getitem__)] > limit:
        raise InputError(
            f"{largest} cannot be divided, and needs a part of {needs[largest]:,} bytes. "
            f"Give --split-size {needs[largest]}B or more, not {limit}B."
        )
    parts: list[list[Entry]] = [[]]
    offset = 0
    for entry in entries:
        used += len(pack_entry(entry))
        if aligned(used) + offset + aligned(entry.bytes) > limit:
            parts.append([])
            used, offset = len(_header({}, [entry])), 0
        parts[-1].append(replace(entry, offset=offset))
        offset += aligned(entry.bytes)
    return [(_header({} if i else metadata, part, (i, len(parts), len(entries))), part) for i, part in enumerate(parts)]


def split_file(whole: Path, path: Path, limit: int) -> list[Path]:
    """Move a finished file into the parts of `path`, which take the place of any earlier ones.

    The last part is written first and cut off `whole`, so the disk holds only one part more than the file.
    """
    file = open_gguf(whole)
    parts = partition(file.packed, file.entries.values(), limit)
    with ExitStack() as stack:
        moves = {stack.enter_context(beside(path)): final for final in reversed(part_paths(path, len(parts)))}
        for partial, (header, entries) in zip(moves, reversed(parts), strict=True):
            with partial.open("wb") as part:
                part.write(header)
                for entry in entries:
                    part.seek(len(header) + entry.offset)
                    part.writelines(file.chunks(entry.name))
                part.truncate(aligned(part.tell()))
            with whole.open("r+b") as rest:
                rest.truncate(file.start(entries[0].name) if entries else 0)
        earlier = existing_parts(path)
        publish(moves, earlier)  # llama.cpp opens the first part, which goes first and comes last
    if stale := [part.name for part in earlier if part not in moves.values()]:
        say(f"Removed the parts of an earlier split under this name, such as {stale[0]}.")
    return part_paths(path, len(parts))
