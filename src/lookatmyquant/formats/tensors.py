"""The values of a GGUF file's tensors, a few rows at a time."""

import zlib
from collections.abc import Iterator

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES

from ..codes.bounds import is_finite
from ..errors import InputError
from ..model.stored import FLOATS, Rows, Stored, row_blocks
from .header import Entry
from .split import Gguf

RUN = 2**17  # weights decoded by one call: few enough to stay in the cache, whatever the length of a row


def read_tensor(file: Gguf, name: str, rows: Rows = None) -> torch.Tensor:
    """Floats as they are stored, and anything else in float32. `rows` are of the first axis of a matrix or stack."""
    entry = file.entries[name]
    count = entry.shape[0] if len(entry.shape) > 1 else 1
    values = _decoded(Stored(file.homes[name], file.start(name), "U8", (count, entry.bytes // count)).read(rows), entry)
    if values.numel() and not is_finite(values):
        raise InputError(f"{name} in {file.homes[name]} holds NaN or infinity. Download or build the file again.")
    return values.reshape(-1, *entry.shape[1:])


def read_blocks(file: Gguf, name: str, start: int = 0) -> Iterator[torch.Tensor]:
    """In order, from row `start` on."""
    count, *rest = file.entries[name].shape
    if not rest:
        yield read_tensor(file, name)
    for rows in row_blocks((count - start, *rest)) if rest else ():
        yield read_tensor(file, name, slice(start + rows.start, start + rows.stop))


def checksum(file: Gguf, name: str) -> int:
    """Of the values, whatever their type."""
    total = 0
    for values in read_blocks(file, name):
        total = zlib.crc32(values.float().numpy().data, total)
    return total


def _decoded(stored: torch.Tensor, entry: Entry) -> torch.Tensor:
    if entry.type.name in FLOATS:
        return stored.view(FLOATS[entry.type.name])
    weights, size = GGML_QUANT_SIZES[entry.type]
    blocks, step = stored.numpy().reshape(-1, size), RUN // weights
    values = np.empty((len(blocks), weights), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(blocks), step):
            run = gguf.dequantize(blocks[start : start + step].ravel(), entry.type)
            values[start : start + step] = run.reshape(-1, weights)
    return torch.from_numpy(values)
