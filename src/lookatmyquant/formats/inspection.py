"""What is stored where in a file. `native.header` fills in the same values for a native one."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from .split import open_gguf

SHORT_ARRAY = 16  # longer arrays are summarised

Scalar = bool | int | float | str


class StoredTensor(BaseModel):
    name: str
    type: str
    shape: tuple[int, ...]  # torch order: the row is last
    bytes: int
    offset: int  # from the start of the file, or of its part
    part: int = 0  # its index in `parts`


class Total(BaseModel):
    tensors: int
    weights: int
    bytes: int
    bits_per_weight: float


class Inspection(BaseModel):
    """The strings are the file's own, so escape them before they reach a terminal."""

    path: str
    bytes: int
    header_bytes: int
    weights: int
    bits_per_weight: float  # of the tensors, scales included
    metadata: dict[str, Scalar | list[Scalar]]
    types: dict[str, Total]  # largest first
    tensors: list[StoredTensor]
    parts: list[str] = []  # of a split file, whose sizes above are totals


def inspect_gguf(path: Path) -> Inspection:
    file = open_gguf(path)
    tensors = [
        StoredTensor(
            name=e.name, type=e.type.name, shape=e.shape, bytes=e.bytes, offset=h.data_start + e.offset, part=i
        )
        for i, h in enumerate(file.parts.values())
        for e in h.entries.values()
    ]
    found = summarised(path, file.size, sum(h.data_start for h in file.parts.values()), file.metadata, tensors)
    return found.model_copy(update={"parts": list(map(str, file.parts))}) if len(file.parts) > 1 else found


def summarised(
    path: Path, file_bytes: int, header_bytes: int, metadata: Mapping[str, Any], tensors: list[StoredTensor]
) -> Inspection:
    types = {kind: _total([t for t in tensors if t.type == kind]) for kind in sorted({t.type for t in tensors})}
    whole = _total(tensors)
    return Inspection(
        path=str(path),
        bytes=file_bytes,
        header_bytes=header_bytes,
        weights=whole.weights,
        bits_per_weight=whole.bits_per_weight,
        metadata={key: _summary(value) for key, value in metadata.items()},
        types=dict(sorted(types.items(), key=lambda item: -item[1].bytes)),
        tensors=tensors,
    )


def _total(tensors: Sequence[StoredTensor]) -> Total:
    weights, size = sum(math.prod(t.shape) for t in tensors), sum(t.bytes for t in tensors)
    return Total(tensors=len(tensors), weights=weights, bytes=size, bits_per_weight=8 * size / max(weights, 1))


def _summary(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if len(value) <= SHORT_ARRAY else f"[{len(value)} {value.dtype.name} values]"
    if isinstance(value, list) and len(value) > SHORT_ARRAY:
        return f"[{len(value)} strings]"
    return value
