"""Fields as bytes: row by row, lowest bit first, with no gaps inside a field."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from torch import Tensor

from .base import Fields, Metric
from .blocks import BlockCode
from .vectors import VectorCode


def packed_size(count: int, width: int) -> int:
    return -(-count * width // 8)


def pack_bits(values: np.ndarray, width: int) -> np.ndarray:
    """Flat uint8 that holds each of `values` in `width` bits, which is 16 at most."""
    flat: np.ndarray = values.astype(np.uint8 if width <= 8 else np.uint16).ravel()
    bits = np.empty((values.size, width), np.uint8)
    for bit in range(width):
        bits[:, bit] = flat >> bit & 1
    return np.packbits(bits, bitorder="little")


def unpack_bits(data: np.ndarray, count: int, width: int) -> np.ndarray:
    if len(data) != packed_size(count, width):
        raise ValueError(f"{count} entries of {width} bits do not take {len(data)} bytes")
    bits = np.unpackbits(data, count=count * width, bitorder="little").reshape(count, width)
    values: np.ndarray = np.zeros(count, np.uint8 if width <= 8 else np.int32)
    for bit in range(width):
        values |= bits[:, bit].astype(values.dtype) << bit
    return values


class BitFields(ABC):
    """Storage for any code whose fields are small whole numbers."""

    columns_an_entry = 1

    @property
    @abstractmethod
    def widths(self) -> dict[str, int]:
        """The bits of an entry of each field, in the order that they are stored."""

    @abstractmethod
    def decode(self, fields: Fields) -> Tensor: ...

    def stored_bytes(self, fields: Fields) -> int:
        return sum(packed_size(fields[name].numel(), width) for name, width in self.widths.items())

    def pack(self, fields: Fields) -> np.ndarray:
        return np.concatenate([pack_bits(fields[name].T.contiguous().numpy(), n) for name, n in self.widths.items()])

    def unpack(self, data: np.ndarray, columns: int, rows: int) -> Tensor:
        count = columns // self.columns_an_entry * rows
        parts = np.split(data, np.cumsum([packed_size(count, width) for width in self.widths.values()])[:-1])
        entries = [unpack_bits(part, count, width) for part, width in zip(parts, self.widths.values(), strict=True)]
        fields = [torch.from_numpy(field).view(rows, -1).T.contiguous() for field in entries]
        return self.decode(dict(zip(self.widths, fields, strict=True)))


@dataclass(frozen=True)
class GgmlBlocks:
    """One of ggml's block types, stored just as it is in a GGUF file."""

    code: BlockCode | VectorCode
    descents: int = 0  # passes of coordinate descent after a sweep

    @property
    def block(self) -> int:
        return self.code.block

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        return self.code.settle(weights, metric)

    def decode(self, fields: Fields) -> Tensor:
        return self.code.decode(fields)

    def stored_bytes(self, fields: Fields) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.code.name]]
        return fields["levels"].numel() // weights * size

    def pack(self, fields: Fields) -> np.ndarray:
        return self.code.pack(fields).ravel()

    def unpack(self, data: np.ndarray, columns: int, rows: int) -> Tensor:
        with np.errstate(invalid="ignore", over="ignore"):
            values = gguf.dequantize(data.reshape(rows, -1), gguf.GGMLQuantizationType[self.code.name])
        return torch.from_numpy(values.reshape(rows, columns)).T
