"""Tensors on disk, read a few rows at a time.

Files are read, not mapped: a mapping reserves the whole file's size, which Windows charges for as if it were memory.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from .loading import brief

Rows = slice | torch.Tensor | None  # of a tensor's first axis; None is all of them

BLOCK = 2**21  # values that a loop over a large tensor takes at a time
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
BYTES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.uint8, "U8": torch.uint8}


class Weight(Protocol):
    """One of the model's tensors, made from one or more of the checkpoint's."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def parts(self) -> "tuple[Stored, ...]": ...

    def read(self, rows: Rows = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class Stored:
    """A tensor just as a file holds it."""

    path: Path
    offset: int
    kind: str  # safetensors' name for its type
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return FLOATS.get(self.kind) or BYTES[self.kind]

    @property
    def parts(self) -> "tuple[Stored, ...]":
        return (self,)

    def read(self, rows: Rows = None) -> torch.Tensor:
        chosen = indices(self.shape[0] if self.shape else 1, rows)
        values = torch.empty(len(chosen), *self.shape[1:], dtype=self.dtype)
        size, space = math.prod(self.shape[1:]) * self.dtype.itemsize, values.view(-1).view(torch.uint8).numpy()
        ends = [0, *(np.flatnonzero(np.diff(chosen) != 1) + 1).tolist(), len(chosen)] if space.size else []
        try:
            with self.path.open("rb") as file:
                for start, end in pairwise(ends):  # each run of neighbouring rows
                    file.seek(self.offset + int(chosen[start]) * size)
                    if file.readinto(space[start * size : end * size].data) != (end - start) * size:
                        raise EOFError("it ends inside a tensor")
        except (OSError, EOFError) as error:
            raise _damaged(self.path, error) from error
        return values if self.shape else values[0]

    def chunks(self) -> Iterator[memoryview]:
        """Its bytes, a few megabytes at a time."""
        size = math.prod(self.shape) * self.dtype.itemsize
        for start in range(0, size, BLOCK):
            yield Stored(self.path, self.offset + start, "U8", (1, min(BLOCK, size - start))).read().numpy().data


def indices(count: int, rows: Rows) -> np.ndarray:
    if isinstance(rows, torch.Tensor):
        return np.arange(count)[rows.numpy(force=True)]
    return np.arange(*(rows or slice(None)).indices(count))


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Slices of the first axis that cover it, each of about BLOCK values or one row."""
    step = max(1, BLOCK // max(1, math.prod(shape[1:])))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def list_tensors(path: Path) -> dict[str, Stored]:
    try:
        # The library checks the header against the file, but does not tell where a tensor starts.
        with safe_open(path, framework="pt", backend="pread") as checked, path.open("rb") as file:
            keys, header = checked.keys(), json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError, ValueError) as error:
        raise _damaged(path, error) from error
    entries = ((key, header[key]) for key in keys)
    return {key: Stored(path, start + e["data_offsets"][0], e["dtype"], tuple(e["shape"])) for key, e in entries}


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged or cut short ({brief(error)}). Download it again.")
