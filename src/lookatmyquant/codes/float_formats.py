"""Floating-point formats from 4 to 32 bits. eXmY has X exponent bits and Y mantissa bits, as the OCP defines them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .base import Fields
from .floats import FloatCode
from .levels import Levels

Wide = Literal["f32", "bf16", "f16"]


@dataclass(frozen=True)
class WideFloat(FloatCode):
    """16 or 32 bits, which need no scale."""

    extent = (-1.0, 1.0)
    spread = 1.0

    @property
    def least_normal(self) -> float:
        return torch.finfo(self.dtype).tiny

    def stored_bytes(self, fields: Fields) -> int:
        return fields["values"].numel() * self.dtype.itemsize

    def pack(self, fields: Fields) -> np.ndarray:
        rows = fields["values"].T
        return torch.empty(rows.numel(), dtype=self.dtype).copy_(rows.flatten()).view(torch.uint8).numpy()

    def unpack(self, data: np.ndarray, columns: int, rows: int) -> Tensor:
        if len(data) != columns * rows * self.dtype.itemsize:
            raise ValueError(f"{columns * rows} values of {self.name} do not take {len(data)} bytes")
        return torch.tensor(data).view(self.dtype).float().view(rows, columns).T if len(data) else torch.empty(0, 1)


@dataclass(frozen=True)
class SmallFloat(Levels):
    """8 bits or fewer: a set of levels, so that it takes error feedback."""

    least_normal: float


def _small(exponent_bits: int, mantissa_bits: int, largest: float) -> SmallFloat:
    """Codes above `largest` stand for infinity or NaN, and are left out."""
    least, steps = 2.0 ** (2 - 2 ** (exponent_bits - 1)), 2**mantissa_bits
    normal = [least * 2**e * (1 + m / steps) for e in range(2**exponent_bits - 1) for m in range(steps)]
    positive = [least * m / steps for m in range(1, steps)] + [x for x in normal if x <= largest]
    return SmallFloat((*(-x for x in reversed(positive)), 0.0, *positive), least)


WIDE: dict[Wide, WideFloat] = {
    "f32": WideFloat("f32", torch.float32),
    "bf16": WideFloat("bf16", torch.bfloat16),
    "f16": WideFloat("f16", torch.float16),
}
FLOATS: dict[str, WideFloat | SmallFloat] = {
    **{code.name: code for code in WIDE.values()},
    "e5m2": _small(5, 2, 57344),
    "e4m3": _small(4, 3, 448),
    "e3m2": _small(3, 2, 28),
    "e2m3": _small(2, 3, 7.5),
    "e2m1": _small(2, 1, 6),
    "e8m0": SmallFloat(tuple(2.0**e for e in range(-126, 128)), 2.0**-126),  # powers of two, for scales
}
