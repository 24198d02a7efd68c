"""The numba kernels. A vector holds one weight from each of 64 tiles of a band."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ..codes.feedback import Array
from ..codes.lanes import LANES, Lanes, aligned, inner, load, part, splat
from ..codes.trellis import CEILING, LIFT
from ..codes.viterbi import RUN
from .layout import NEAR, Codes, Shape
from .team import claim, on_team, together
from .vectors import REGISTER, as_float, look_up, masked, prefetch, raised, read, scatter, times, total, window

FEW = 4  # tokens; for more, decoding once and a matrix product is quicker
BLOCK = 2**21  # weights decoded at a time
NEIGHBOURS = 16  # rows that a thread decodes at a time
AHEAD = 3  # planes of words that are fetched before they are needed

_in_one, _in_two, _in_four = (look_up(max(1, registers * REGISTER)) for registers in (1, 2, 4))
_anywhere, _near = look_up(2**16), look_up(NEAR)


def product(codes: Codes, x: Tensor) -> Tensor:
    """[tokens, rows] from [tokens, columns]."""
    y = np.zeros((len(x), codes.shape.rows), np.float32)
    on_team(_product, codes.shape.bands, codes.shape, _arrays(codes), x.contiguous().numpy(), y)
    return torch.from_numpy(y)


def rows(codes: Codes, chosen: Tensor) -> Tensor:
    """[chosen rows, columns]."""
    shape = codes.shape
    found = torch.empty(len(chosen), shape.columns + -shape.columns % (LANES * shape.width), dtype=torch.float32)
    on_team(_rows, len(chosen) // NEIGHBOURS, shape, _arrays(codes), chosen.contiguous().numpy(), found.numpy())
    return found[:, : shape.columns]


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
def _place(shape: Shape, band: int, row: int, j: int) -> tuple[int, int, int, int]:
    """For column j of each tile in a row: where its two planes of words start, its shift, and its first scale."""
    place = (RUN - 1 - j * shape.height - (row - band * shape.height)) * shape.bits
    low = band * shape.planes + (place >> 5)
    high = low + 1 if (place >> 5) + 1 < shape.planes else band * shape.planes
    return low * shape.tiles, high * shape.tiles, place & 31, row * shape.groups


@inner
def _weights(shape: Shape, arrays: Any, place: tuple[int, int, int, int], v: int, vector: int) -> Lanes:
    """Vector `v` of one place. `vector` counts through all of a row's places."""
    (words, table, scales, zeros, firsts, beyond), (low, high, shift, grid) = arrays, place
    states = window(read(words, low + v * LANES), read(words, high + v * LANES), shift)
    if shape.multiplier:
        h = as_float(times(states, shape.multiplier))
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
        first, index = grid + firsts[np.uint64(vector)], read(beyond, vector * LANES)
        if len(zeros):
            values = values - _near(zeros, first, index)
        values = values * _near(scales, first, index)
    return values


@njit(nogil=True, cache=True, error_model="numpy")
def _product(team: np.ndarray, shape: Shape, arrays: Any, x: Array, y: Array) -> None:
    spread = aligned(len(x) * len(arrays[4]))  # x in the order of the lanes
    lanes = spread.reshape(len(x), shape.width, -1)
    for token in range(len(x)):
        for j in range(shape.width):
            for tile in range((shape.columns - j + shape.width - 1) // shape.width):
                lanes[token, j, tile] = x[token, np.uint64(tile * shape.width + j)]
    together(_multiply_bands, (team, shape, arrays, spread, y))


@part
def _multiply_bands(team: np.ndarray, shape: Shape, arrays: Any, x: Array, y: Array) -> None:
    """A band is read in the order that it lies in memory."""
    vectors = len(arrays[4]) // shape.width
    while True:
        job = claim(team)
        if job >= shape.bands * len(y):
            return
        band, token = job // len(y), job % len(y)
        for j in range(shape.width - 1, -1, -1):
            for row in range(min((band + 1) * shape.height, shape.rows) - 1, band * shape.height - 1, -1):
                place, sums = _place(shape, band, row, j), splat(0.0)
                coming = place[0] + AHEAD * shape.tiles + (place[2] * shape.tiles >> 5)  # each row fetches its share
                for v in range(vectors):
                    prefetch(arrays[0], coming + 2 * shape.bits * v)
                    prefetch(arrays[0], coming + 2 * shape.bits * v + shape.bits)
                    inputs = load(x, (token * shape.width + j) * vectors + v)
                    sums += _weights(shape, arrays, place, v, j * vectors + v) * inputs
                y[token, row] += total(sums)


@njit(nogil=True, cache=True, _nrt=False)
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
                place = _place(shape, chosen[i] // shape.height, chosen[i], j)
                for v in range(vectors):
                    start = i * found.shape[1] + v * LANES * shape.width + j
                    scatter(found, start, shape.width, _weights(shape, arrays, place, v, j * vectors + v))
