"""Codes as the kernels read them: the file's bits, in an order that suits vector units.

A matrix is cut into bands of `height` rows, and a band into tiles of 256 weights, which are a trellis's runs. A tile is
a loop of bits, last weight first, so a weight's state is the `state_bits` that start at its place in the loop. Levels
and 16-bit floats are the case where a state is only the weight's own bits. The same word of every tile in a band lies
side by side, so one shift serves a whole vector of columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..codes.bounds import is_finite
from ..codes.float_formats import WideFloat
from ..codes.kernels import kernel
from ..codes.lanes import LANES
from ..codes.levels import Levels
from ..codes.packing import packed_size
from ..codes.threads import in_parallel
from ..codes.trellis import ComputedTrellis, Trellis
from ..codes.viterbi import RUN

NEAR = 16  # the most groups that the columns of LANES tiles may belong to
READ_BYTES = 2**23  # of the file at a time


class Shape(NamedTuple):
    """All that a kernel is told."""

    rows: int
    columns: int
    bits: int
    state_bits: int
    height: int  # of a tile
    width: int
    bands: int
    planes: int  # words in a tile
    tiles: int  # in a band
    multiplier: int = 0  # of a computed trellis, as a signed 32-bit integer
    unit: float = 0.0
    group: int = 0  # columns that share a scale, if there is a grid
    groups: int = 0  # in a row


@dataclass(frozen=True)
class Codes:
    """A weight is table[state], or (table[state] − zero)·scale if there is a grid. Arrays end with room to overrun."""

    shape: Shape
    words: Tensor  # int32, flat [bands, planes, tiles]
    table: Tensor  # empty for bfloat16, whose state is the top half of its float32
    scales: Tensor  # flat [rows, groups], or empty
    zeros: Tensor

    def to(self, device: torch.device) -> "Codes":
        return Codes(self.shape, *(part.to(device) for part in (self.words, self.table, self.scales, self.zeros)))

    def on_grid(self, group: int, scales: Tensor, zeros: Tensor | None) -> "Codes | None":
        """From nodes of [groups or 1, rows or 1]. None if the groups are too small for the kernels."""
        rows, columns, span = self.shape.rows, self.shape.columns, LANES * self.shape.width
        if any((min(start + span, columns) - 1) // group - start // group >= NEAR for start in range(0, columns, span)):
            return None

        def flat(values: Tensor) -> Tensor:
            spare = (shape.bands * shape.height - rows) * shape.groups + NEAR
            return functional.pad(values.expand(shape.groups, rows).T.flatten(), (0, spare))

        shape = self.shape._replace(group=group, groups=-(-columns // group))
        return replace(self, shape=shape, scales=flat(scales), zeros=self.zeros if zeros is None else flat(zeros))


def shape_of(code: Any, columns: int, rows: int) -> Shape | None:
    """None for a code that has no kernel."""
    if isinstance(code, Trellis):
        bits, state_bits, height = code.bits, code.state_bits, code.tile_height(columns, rows)
    elif isinstance(code, Levels) or (isinstance(code, WideFloat) and code.dtype.itemsize == 2):
        bits = code.widths["levels"] if isinstance(code, Levels) else 16
        state_bits, height = bits, LANES
    else:
        return None
    counts = -(-rows // height), RUN * bits // 32, -(-columns * height // RUN)
    formula = ((code.multiplier ^ 2**31) - 2**31, code.unit) if isinstance(code, ComputedTrellis) else (0, 0.0)
    return Shape(rows, columns, bits, state_bits, height, RUN // height, *counts, *formula)


def arranged(code: Any, shape: Shape, size: int, read: Callable[[slice], np.ndarray]) -> Codes:
    """From `size` bytes as a file holds them, read a few bands at a time. Damaged ones raise ValueError."""
    if size != packed_size(shape.rows * shape.columns, shape.bits):
        raise ValueError(f"{shape.rows * shape.columns} entries of {shape.bits} bits do not take {size} bytes")
    band_bytes = shape.height * shape.columns * shape.bits // 8
    words = torch.zeros(shape.bands * shape.planes * shape.tiles + LANES, dtype=torch.int32)
    bands = words[:-LANES].view(shape.bands, shape.planes, shape.tiles).numpy()
    step, most = max(1, READ_BYTES // band_bytes), np.zeros(shape.bands, np.int64)
    for first in range(0, shape.bands, step):
        data, some = read(slice(first * band_bytes, (first + step) * band_bytes)), slice(first, first + step)
        if isinstance(code, WideFloat) and not is_finite(torch.from_numpy(data).view(code.dtype)):
            raise ValueError("it holds NaN or infinity")
        rest = shape._replace(rows=shape.rows - first * shape.height)
        in_parallel(_arrange, len(bands[some]), np.pad(data, (0, 2)), rest, bands[some], most[some])
    if isinstance(code, Levels) and most.max() >= len(code.values):
        raise ValueError(f"it holds a code beyond its {len(code.values)} levels")
    return Codes(shape, words, _table(code, shape.state_bits), torch.empty(0), torch.empty(0))


@cache
def _table(code: Any, state_bits: int) -> Tensor:
    if not isinstance(code, WideFloat):
        return functional.pad(code.table, (0, max(2**state_bits, LANES) - len(code.table)))
    every = torch.arange(2**16 if code.dtype == torch.float16 else 0, dtype=torch.int32)
    return every.to(torch.int16).view(torch.float16).float()


@kernel("loading packed codes", error_model="numpy", _nrt=False)
def _arrange(first: int, last: int, data: np.ndarray, shape: Shape, words: np.ndarray, most: np.ndarray) -> None:
    """Fill bands `first` to `last` of `words`, and note the greatest code in each."""
    bits, width, planes = shape.bits, shape.width, shape.planes
    for band in range(first, last):
        greatest = 0
        for i in range(min(shape.height, shape.rows - band * shape.height)):
            for j in range(width):
                place = (RUN - 1 - j * shape.height - i) * bits
                low, high, shift = words[band, place >> 5], words[band, ((place >> 5) + 1) % planes], place & 31
                at = ((band * shape.height + i) * shape.columns + j) * bits
                for tile in range((shape.columns - j + width - 1) // width):
                    byte = at >> 3
                    three = data[np.uint64(byte)] | data[np.uint64(byte + 1)] << 8 | data[np.uint64(byte + 2)] << 16
                    field = int(np.int64(three)) >> (at & 7) & (1 << bits) - 1
                    low[tile] |= field << shift
                    if shift + bits > 32:
                        high[tile] |= field >> 32 - shift
                    greatest = max(greatest, field)
                    at += width * bits
        most[band] = greatest
