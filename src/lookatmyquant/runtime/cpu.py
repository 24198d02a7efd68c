"""The numba kernels. A vector holds one weight from each of 64 tiles of a band."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..codes.cache import levels, scales
from ..codes.feedback import Array
from ..codes.hadamard import mixed
from ..codes.kernels import kernel
from ..codes.lanes import LANES, Lanes, inner, load, part, splat
from ..codes.trellis import CEILING, LIFT
from ..codes.viterbi import RUN
from .computed import ROWS, row_sums, top_bit
from .layout import NEAR, Codes, Shape
from .team import claim, on_team, together
from .vectors import (
    REGISTER,
    as_float,
    eight_bytes,
    look_up,
    lowered,
    masked,
    prefetch,
    raised,
    read,
    scatter,
    top_times,
    total,
    window,
)

FEW = 4  # tokens; for more, decoding once and a matrix product is quicker
BLOCK = 2**21  # weights decoded at a time
NEIGHBOURS = 16  # rows that a thread decodes at a time
VECTORS = 256  # keys or values that a thread decodes at a time
AHEAD = 3  # planes of words that are fetched before they are needed

_BARE = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_in_one, _in_two, _in_four = (look_up(max(1, registers * REGISTER)) for registers in (1, 2, 4))
_anywhere, _near = look_up(2**16), look_up(NEAR)


def product(codes: Codes, x: Tensor) -> Tensor:
    """[tokens, rows] from [tokens, columns]."""
    shape, arrays = codes.shape, _arrays(codes)
    y = np.zeros((len(x), shape.bands * shape.height), np.float32)
    spread = torch.zeros(len(x), shape.width, len(arrays[5]) // shape.width, dtype=torch.float32).numpy()  # aligned
    _spread(x.contiguous().numpy(), spread)
    on_team(_computed if shape.multiplier and not shape.group else _product, shape.bands, shape, arrays, spread, y)
    return torch.from_numpy(np.ascontiguousarray(y[:, : shape.rows]))


def rows(codes: Codes, chosen: Tensor) -> Tensor:
    """[chosen rows, columns]."""
    shape = codes.shape
    found = torch.empty(len(chosen), shape.columns + -shape.columns % (LANES * shape.width), dtype=torch.float32)
    on_team(_rows, len(chosen) // NEIGHBOURS, shape, _arrays(codes), chosen.contiguous().numpy(), found.numpy())
    return found[:, : shape.columns]


def unpacked(data: Tensor, width: int, bits: int) -> Tensor:
    """As `codes.cache.unpacked`."""
    rows = data.new_empty(data.numel() + 16)[: data.numel()].view(data.shape).copy_(data).flatten(0, -2)  # to overrun
    found = torch.empty(len(rows), width + -width % 8, dtype=torch.float32)
    arrays = levels(bits, data.device)[0].numpy(), scales(rows)[:, 0].numpy(), found.numpy()
    on_team(_unpacked, len(rows) // VECTORS, rows.numpy(), bits, *arrays)
    return found[:, :width].unflatten(0, data.shape[:-1])


def turned(x: Tensor, signs: Tensor, inward: bool) -> Tensor:
    """A few tokens' Hadamard transform and signs, in one call. See `sides.Side`."""
    found, work = np.empty(x.shape, np.float32), np.empty((2, len(signs)), np.float32)
    _turned(x.contiguous().numpy(), signs.numpy(), inward, _odd_factor(len(signs)), work, found)
    return torch.from_numpy(found)


@cache
def _odd_factor(width: int) -> Array:
    """The transform's Hartley factor, scaled for the rest too."""
    even = width & -width
    return (mixed(torch.eye(width // even, dtype=torch.float32)) / even**0.5).contiguous().numpy()


def _arrays(codes: Codes) -> tuple[np.ndarray, ...]:
    parts = (part.numpy() for part in (codes.words, codes.table, codes.scales, codes.zeros))
    return *parts, *_groups(codes.shape.columns, codes.shape.width, codes.shape.group)


@cache
def _groups(columns: int, width: int, group: int) -> tuple[np.ndarray, np.ndarray]:
    """The first group of each vector in a row, and how far beyond it each lane's is."""
    lanes = np.arange(columns + -columns % (LANES * width), dtype=np.int32).clip(max=columns - 1).reshape(-1, width).T
    groups = lanes.reshape(-1, LANES) // max(group, 1)
    return groups[:, 0].copy(), (groups - groups[:, :1]).ravel()


@inner
def _place(shape: Shape, band: int, row: int, j: int, lowest: int) -> tuple[int, int, int]:
    """For column j of each tile in a row: where two planes of words start, and the shift that puts it at `lowest`."""
    place = (RUN - 1 - j * shape.height - (row - band * shape.height)) * shape.bits - lowest
    if place < 0:
        place += RUN * shape.bits
    low = band * shape.planes + (place >> 5)
    high = low + 1 if (place >> 5) + 1 < shape.planes else band * shape.planes
    return low * shape.tiles, high * shape.tiles, place & 31


@inner
def _states(words: np.ndarray, place: tuple[int, int, int], v: int) -> Lanes:
    """Vector `v` of a place. Those of the row above start `bits` higher in the same lanes."""
    return window(read(words, place[0] + v * LANES), read(words, place[1] + v * LANES), place[2])


@inner
def _weights(shape: Shape, arrays: Any, states: Lanes, row: int, vector: int) -> Lanes:
    """`vector` counts through all of a row's places."""
    _, table, sizes, zeros, firsts, beyond = arrays
    if shape.multiplier:
        h = as_float(top_times(raised(states, 16), shape.multiplier))
        values = h * (LIFT * shape.unit - as_float(CEILING - h * h) * shape.unit)
    elif not len(table):
        values = raised(states, 16)
    elif 1 << shape.state_bits <= REGISTER:
        values = _in_one(table, 0, masked(states, (1 << shape.state_bits) - 1))
    elif 1 << shape.state_bits <= 2 * REGISTER:
        values = _in_two(table, 0, states)
    elif 1 << shape.state_bits <= 4 * REGISTER:
        values = _in_four(table, 0, states)
    else:
        values = _anywhere(table, 0, masked(states, (1 << shape.state_bits) - 1))
    if shape.group:
        first, index = row * shape.groups + firsts[np.uint64(vector)], read(beyond, vector * LANES)
        if len(zeros):
            values = values - _near(zeros, first, index)
        values = values * _near(sizes, first, index)
    return values


@kernel("packed matrices' inputs", **_BARE)
def _spread(x: Array, spread: Array) -> None:
    """x in the order of the lanes: [tokens, columns of a tile, tiles]."""
    width = spread.shape[1]
    for token in range(len(x)):
        for j in range(width):
            for tile in range((x.shape[1] - j + width - 1) // width):
                spread[token, j, tile] = x[token, np.uint64(tile * width + j)]


@kernel("products with packed codes", **_BARE)
def _product(team: np.ndarray, shape: Shape, arrays: Any, spread: Array, y: Array) -> None:
    together(_multiply_bands, (team, shape, arrays, spread, y))


@part
def _multiply_bands(team: np.ndarray, shape: Shape, arrays: Any, x: Array, y: Array) -> None:
    """A band is read in the order that it lies in memory, two rows at a time."""
    vectors = len(arrays[4]) // shape.width
    while True:
        job = claim(team)
        if job >= shape.bands * len(y):
            return
        band, token = job // len(y), job % len(y)
        for j in range(shape.width - 1, -1, -1):
            for row in range((band + 1) * shape.height - 1, band * shape.height, -2):
                place, sums, sums_above = _place(shape, band, row, j, 0), splat(0.0), splat(0.0)
                coming = place[0] + AHEAD * shape.tiles + (place[2] * shape.tiles >> 5)  # each row fetches its share
                for v in range(vectors):
                    for share in range(4):  # enough for 16 bits
                        prefetch(arrays[0], coming + (4 * v + share) * shape.bits)
                    states, vector = _states(arrays[0], place, v), j * vectors + v
                    inputs = load(x, token * shape.width * vectors + vector)
                    sums += _weights(shape, arrays, states, row, vector) * inputs
                    sums_above += _weights(shape, arrays, lowered(states, shape.bits), row - 1, vector) * inputs
                y[token, row] += total(sums)
                y[token, row - 1] += total(sums_above)


@kernel("products with trellises", **_BARE)
def _computed(team: np.ndarray, shape: Shape, arrays: Any, spread: Array, y: Array) -> None:
    together(_compute_bands, (team, shape, arrays[0], spread, y))


@part
def _compute_bands(team: np.ndarray, shape: Shape, words: np.ndarray, x: Array, y: Array) -> None:
    """As `_multiply_bands`, for a computed trellis with no grid."""
    while True:
        job = claim(team)
        if job >= shape.bands * len(y):
            return
        band, token = job // len(y), job % len(y)
        for j in range(shape.width - 1, -1, -1):
            for row in range((band + 1) * shape.height - ROWS, band * shape.height - 1, -ROWS):
                low, high, shift = _place(shape, band, row, j, top_bit(shape.bits))
                numbers = shape.bits, shape.tiles, low, high, low + AHEAD * shape.tiles, shift
                sums = row_sums(words, x[token, j], numbers)
                for i in range(ROWS):
                    y[token, np.uint64(row + i)] += sums[i] * shape.unit


@kernel("the quantized cache", **_BARE)
def _unpacked(team: np.ndarray, data: np.ndarray, bits: int, table: Array, sizes: Array, found: Array) -> None:
    together(_unpack_vectors, (team, data, bits, table, sizes, found))


@part
def _unpack_vectors(team: np.ndarray, data: np.ndarray, bits: int, table: Array, sizes: Array, found: Array) -> None:
    """Eight entries take `bits` bytes."""
    mask, step = np.uint64((1 << bits) - 1), np.uint64(bits)
    while True:
        first = claim(team) * VECTORS
        if first >= len(data):
            return
        for i in range(first, min(first + VECTORS, len(data))):
            row, into, size = data[i], found[i], sizes[i]
            for eighth in range(len(into) // 8):
                word = eight_bytes(row, eighth * bits)
                for k in range(8):
                    into[np.uint64(8 * eighth + k)] = table[word & mask] * size
                    word >>= step


@kernel("decoding rows", **_BARE)
def _rows(team: np.ndarray, shape: Shape, arrays: Any, chosen: np.ndarray, found: Array) -> None:
    together(_decode_rows, (team, shape, arrays, chosen, found))


@part
def _decode_rows(team: np.ndarray, shape: Shape, arrays: Any, chosen: np.ndarray, found: Array) -> None:
    """Neighbouring rows share their words, so a thread takes several."""
    vectors = len(arrays[4]) // shape.width
    while True:
        first = claim(team) * NEIGHBOURS
        if first >= len(chosen):
            return
        for i in range(first, min(first + NEIGHBOURS, len(chosen))):
            for j in range(shape.width):
                place = _place(shape, chosen[i] // shape.height, chosen[i], j, 0)
                for v in range(vectors):
                    weights = _weights(shape, arrays, _states(arrays[0], place, v), chosen[i], j * vectors + v)
                    start = i * found.shape[1] + v * LANES * shape.width + j
                    scatter(found, start, shape.width, weights)


@kernel("Hadamard transforms", **_BARE)
def _turned(x: Array, signs: Array, inward: bool, odd: Array, work: Array, found: Array) -> None:
    """`work` is [2, width]."""
    width, even = len(signs), len(signs) // len(odd)
    for token in range(len(x)):
        for i in range(width):
            work[0, i], work[1, i] = 0.0, x[token, i] * signs[i] if inward else x[token, i]
        for i in range(len(odd)):
            for k in range(len(odd)):
                for j in range(even):
                    work[0, np.uint64(i * even + j)] += odd[i, k] * work[1, np.uint64(k * even + j)]
        old, size = 0, 1
        while size < even:  # each turn mixes neighbours and moves them half the width apart, so all turns are alike
            for i in range(width // 2):
                left, right = work[old, 2 * i], work[old, 2 * i + 1]
                work[1 - old, i], work[1 - old, np.uint64(width // 2 + i)] = left + right, left - right
            old, size = 1 - old, 2 * size
        for i in range(len(odd)):  # the turns have left the odd index running fastest
            for j in range(even):
                found[token, np.uint64(i * even + j)] = work[old, np.uint64(j * len(odd) + i)]
        for i in range(0 if inward else width):
            found[token, i] *= signs[i]
