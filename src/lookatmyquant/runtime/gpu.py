"""The Triton kernels. Importing this needs Triton.

Tiles are the first axis of every block, along which Triton then spreads a warp for lookups as it does for loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..codes import trellis, viterbi
from .layout import Codes
from .sides import factors

FEW = 8  # tokens; for more, decoding once and a matrix product is quicker
BLOCK = 2**24  # weights decoded at a time
TILES = 256  # that a program takes at a time
CORNER = 32  # rows and columns of a Hadamard transform's factors that a program takes at a time

RUN, CEILING, LIFT = map(tl.constexpr, (viterbi.RUN, trellis.CEILING, trellis.LIFT))


def product(codes: Codes, x: Tensor) -> Tensor:
    """[tokens, rows] from [tokens, columns]."""
    shape, y = codes.shape, x.new_empty(len(x), codes.shape.rows)
    together = 4 if shape.bits <= 8 else 2  # rows whose states lie within 32 bits
    with torch.cuda.device_of(x):
        _product[-(-shape.rows // together), len(x)](x.contiguous(), y, *_arrays(codes), shape, TILES, together)
    return y


def rows(codes: Codes, chosen: Tensor) -> Tensor:
    """[chosen rows, columns]."""
    shape, found = codes.shape, codes.table.new_empty(len(chosen), codes.shape.columns)
    with torch.cuda.device_of(found):
        _rows[len(chosen), -(-shape.tiles // TILES)](chosen.contiguous(), found, *_arrays(codes), shape, TILES)
    return found


def turned(x: Tensor, signs: Tensor, inward: bool) -> Tensor:
    """A few tokens' Hadamard transform and signs, in one launch. See `sides.Side`."""
    left, right = factors(x.shape[1], x.device)
    y, grid = x.new_empty(x.shape), (len(left), -(-len(right) // CORNER), len(x))
    with torch.cuda.device_of(x):
        _turned[grid](x.contiguous(), y, left, right, signs, inward, len(left), len(right), CORNER)
    return y


def _arrays(codes: Codes) -> list[Tensor | None]:
    return [part if len(part) else None for part in (codes.words, codes.table, codes.scales, codes.zeros)]


@triton.jit
def _weights(
    row: tl.tensor, above: tl.tensor, tile: tl.tensor, j: tl.constexpr, arrays: tl.tuple, shape: tl.constexpr
) -> tl.tensor:
    """Column j of each tile, in the rows so far `above` this one. Beyond the matrix, values are finite."""
    words, table, scales, zeros = arrays
    place, inside = (RUN - 1 - j * shape.height - row % shape.height) * shape.bits, tile < shape.tiles
    band, shift = words + (row // shape.height).to(tl.int64) * (shape.planes * shape.tiles), (place % 32).to(tl.uint32)
    low = tl.load(band + place // 32 * shape.tiles + tile, inside, 0).to(tl.uint32)
    high = tl.load(band + (place // 32 + 1) % shape.planes * shape.tiles + tile, inside, 0).to(tl.uint32)
    states = (low >> shift | high << 1 << 31 - shift) >> (above * shape.bits).to(tl.uint32)
    if shape.multiplier != 0:
        h = (states.to(tl.int32) * shape.multiplier).to(tl.float32)
        values = h * (LIFT - (CEILING - h * h).to(tl.int32, bitcast=True)).to(tl.float32) * shape.unit
    elif table is None:
        values = (states << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(table + (states & (1 << shape.state_bits) - 1))
    if scales is not None:
        group = tl.minimum(tile * shape.width + j, shape.columns - 1) // shape.group
        at = (row - above).to(tl.int64) * shape.groups + group
        if zeros is not None:
            values -= tl.load(zeros + at)
        values *= tl.load(scales + at)
    return values


# With wide loads, words would lie across the threads in another way than the values that they pick.
@triton.jit(do_not_specialize_on_alignment=["words"])
def _product(
    x: tl.tensor,
    y: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    shape: tl.constexpr,
    step: tl.constexpr,
    together: tl.constexpr,
) -> None:
    last, token, above = (tl.program_id(0) + 1) * together - 1, tl.program_id(1), tl.arange(0, together)
    sums = tl.zeros((step, together), tl.float32)
    for first in range(0, shape.tiles, step):
        tile = first + tl.arange(0, step)[:, None]
        for j in tl.static_range(tl.constexpr(shape.width)):
            column = tile * shape.width + j
            inputs = tl.load(x + token * shape.columns + column, column < shape.columns, 0)
            sums += _weights(last, above[None, :], tile, j, (words, table, scales, zeros), shape) * inputs
    tl.store(y + token * shape.rows + last - above, tl.sum(sums, 0), last - above < shape.rows)


@triton.jit(do_not_specialize_on_alignment=["words"])
def _rows(
    chosen: tl.tensor,
    found: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    shape: tl.constexpr,
    step: tl.constexpr,
) -> None:
    i, tile = tl.program_id(0), tl.program_id(1) * step + tl.arange(0, step)
    row = tl.load(chosen + i).to(tl.int32)
    for j in tl.static_range(tl.constexpr(shape.width)):
        values = _weights(row, tl.zeros_like(row), tile, j, (words, table, scales, zeros), shape)
        column = tile * shape.width + j
        tl.store(found + i.to(tl.int64) * shape.columns + column, values, column < shape.columns)


@triton.jit
def _turned(
    x: tl.tensor,
    y: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    signs: tl.tensor,
    inward: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    corner: tl.constexpr,
) -> None:
    """Some of one row of left·X·right, where X is a token's inputs as [height, width]."""
    i, wanted = tl.program_id(0), tl.program_id(1) * corner + tl.arange(0, corner)
    start, every, sums = tl.program_id(2) * height * width, tl.arange(0, width), tl.zeros((corner, width), tl.float32)
    for first in range(0, height, corner):
        k = first + tl.arange(0, corner)[:, None]
        inputs = tl.load(x + start + k * width + every[None, :], k < height, 0)
        if inward:
            inputs *= tl.load(signs + k * width + every[None, :], k < height, 0)
        sums += inputs * tl.load(left + i * height + k, k < height, 0)
    mixing = tl.load(right + wanted[:, None] * width + every[None, :], wanted[:, None] < width, 0)  # it is symmetric
    found = tl.sum(mixing * tl.sum(sums, 0)[None, :], 1)
    if not inward:
        found *= tl.load(signs + i * width + wanted, wanted < width, 0)
    tl.store(y + start + i * width + wanted, found, wanted < width)
