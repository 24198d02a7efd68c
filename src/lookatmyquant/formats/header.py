"""The start of a GGUF file: its metadata, and where each tensor is.

The gguf package's reader takes seconds on a real vocabulary and trusts every count in the file, and its writer
cannot give a header without opening a file, so both directions are here.
"""

import math
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, GGMLQuantizationType, GGUFValueType, Keys

from ..errors import InputError

# An int is stored as uint32, a float as float32, a list as strings, and numpy's values as their own type.
Metadata = dict[str, bool | int | float | str | list[str] | np.ndarray]

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 * 2**20  # real headers reach about 16 MB
MAX_ENTRIES = 2**16  # keys, and tensors; real files have a few thousand at most
MAX_STRINGS = 2**22  # in all arrays together; real files have under a million
MAX_STRING_BYTES = 64 * 2**20  # a whole tokenizer.json takes up to 35 MB
MAX_DIMENSIONS = 4

NUMBERS: dict[int, np.dtype] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}


@dataclass(frozen=True)
class Entry:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # torch order: the row is last
    offset: int  # from the start of the tensor data

    @property
    def bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    entries: dict[str, Entry]
    data_start: int
    file_bytes: int
    packed: dict[str, bytes]  # each value of the metadata just as it is stored, which `pack_header` accepts


def aligned(size: int, alignment: int = GGUF_DEFAULT_ALIGNMENT) -> int:
    return size + -size % alignment


def pack_header(metadata: Mapping[str, Any], entries: Iterable[Entry]) -> bytes:
    """Everything before the first tensor's data. Its length does not depend on the types or offsets."""
    tensors = list(map(pack_entry, entries))
    fields = [_pack_string(key) + _pack_value(value) for key, value in metadata.items()]
    header = b"".join([MAGIC, struct.pack("<IQQ", GGUF_VERSION, len(tensors), len(fields)), *fields, *tensors])
    return header.ljust(aligned(len(header)), b"\0")


def pack_entry(entry: Entry) -> bytes:
    axes = len(entry.shape)
    return _pack_string(entry.name) + struct.pack(f"<I{axes}QIQ", axes, *entry.shape[::-1], entry.type, entry.offset)


def _pack_string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(8, "little") + encoded


def _pack_value(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _pack_string(value)
    if isinstance(value, list):
        strings = b"".join(map(_pack_string, value))
        return struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value)) + strings
    if isinstance(value, np.ndarray):
        kind = GGUFValueType[value.dtype.name.upper()]
        return struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(value)) + value.astype(NUMBERS[kind]).tobytes()
    kind = GGUFValueType[{bool: "BOOL", int: "UINT32", float: "FLOAT32"}.get(type(value)) or value.dtype.name.upper()]
    return struct.pack("<I", kind) + np.array(value, NUMBERS[kind]).tobytes()


def read_header(path: Path) -> Header:
    """The header of any GGUF file or part of one, checked so that every tensor lies whole inside the file."""
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on names that are too long)
        raise InputError(f"There is no file {path}. Give the path of a GGUF file.")
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise InputError(f"{path} is not a GGUF file. Give a file that llama.cpp can load.")
            return _parse(_Cursor(file, path.stat().st_size))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except _Damaged as error:
        raise InputError(f"Cannot read {path}: {error}. Download or build it again.") from None


class _Damaged(Exception):
    """Why a header cannot be read."""


@dataclass
class _Cursor:
    file: BinaryIO
    file_bytes: int
    position: int = len(MAGIC)
    strings: int = 0

    def reach(self, position: int) -> None:
        self.position = position
        if self.position > self.file_bytes:
            raise _Damaged("it is cut short or damaged inside its header")
        if self.position > MAX_HEADER_BYTES:
            raise _Damaged(f"its header is larger than the limit of {MAX_HEADER_BYTES // 2**20} MiB")

    def take(self, size: int) -> bytes:
        self.reach(self.position + size)
        return self.file.read(size)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.texts(1)[0]

    def texts(self, count: int) -> list[str]:
        """A vocabulary has most of a million, so this loop calls nothing of ours until it meets a fault."""
        read, found, position, end = self.file.read, [], self.position, min(self.file_bytes, MAX_HEADER_BYTES)
        for _ in range(count):
            size = int.from_bytes(read(8), "little")
            position += 8 + size
            if position > end or size > MAX_STRING_BYTES:
                self.reach(position)
                raise _Damaged(f"its header has a string over the limit of {MAX_STRING_BYTES // 2**20} MiB")
            found.append(read(size).decode("utf-8", "replace"))  # some vocabularies hold parts of characters
        self.position = position
        return found

    def numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in NUMBERS:
            raise _Damaged(f"its metadata has a nested array or an unknown type of value ({kind})")
        return np.frombuffer(self.take(count * NUMBERS[kind].itemsize), NUMBERS[kind])

    def field(self) -> tuple[str, Any, bytes]:
        """A key, its value, and the value's bytes."""
        key, start, value = self.string(), self.position, self.value()
        self.file.seek(start)
        return key, value, self.file.read(self.position - start)

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(kind, 1).item()
        kind, count = self.integer(4), self.integer(8)
        if kind != GGUFValueType.STRING:
            return self.numbers(kind, count)
        self.strings += count
        if self.strings > MAX_STRINGS:
            raise _Damaged(f"its metadata has more than the limit of {MAX_STRINGS:,} strings")
        return self.texts(count)


def _parse(cursor: _Cursor) -> Header:
    if (version := cursor.integer(4)) not in (2, 3):
        raise _Damaged(f"it has GGUF version {version}, and only little-endian versions 2 and 3 are read")
    tensor_count, key_count = cursor.integer(8), cursor.integer(8)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise _Damaged(f"it lists more than the limit of {MAX_ENTRIES:,} tensors or keys")
    fields = [cursor.field() for _ in range(key_count)]
    metadata = {key: value for key, value, _ in fields}
    entries = {entry.name: entry for entry in (_parse_entry(cursor) for _ in range(tensor_count))}
    if len(metadata) < key_count or len(entries) < tensor_count:
        raise _Damaged("it lists a key or a tensor twice")
    alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise _Damaged("its alignment is not a power of two")
    data_start, end = aligned(cursor.position, alignment), 0
    for entry in sorted(entries.values(), key=lambda entry: entry.offset):
        if entry.offset < end or entry.offset % alignment:
            raise _Damaged(f"the data of {entry.name!r} is misplaced")
        end = entry.offset + entry.bytes
    if entries and data_start + end > cursor.file_bytes:
        raise _Damaged(f"it is cut short, at {cursor.file_bytes:,} of {data_start + end:,} bytes")
    return Header(metadata, entries, data_start, cursor.file_bytes, {key: packed for key, _, packed in fields})


def _parse_entry(cursor: _Cursor) -> Entry:
    name, dimensions = cursor.string(), cursor.integer(4)
    if not 1 <= dimensions <= MAX_DIMENSIONS:
        raise _Damaged(f"{name[:80]!r} has {dimensions} dimensions")
    shape = tuple(cursor.integer(8) for _ in range(dimensions))[::-1]
    kind, offset = cursor.integer(4), cursor.integer(8)
    if kind not in GGML_QUANT_SIZES:
        raise _Damaged(f"{name[:80]!r} has type {kind}, which is damaged or newer than the installed gguf package")
    entry = Entry(name, GGMLQuantizationType(kind), shape, offset)
    if shape[-1] % GGML_QUANT_SIZES[entry.type][0]:
        raise _Damaged(f"the rows of {name[:80]!r} are not whole blocks of {entry.type.name}")
    return entry
