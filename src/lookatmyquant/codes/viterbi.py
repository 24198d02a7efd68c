"""The Viterbi search of a bit-shift trellis, with 64 states in the lanes of one vector.

A state is the last `state_bits` bits of the stream. Its top `bits` are about to be shifted out, so states that differ
only there have the same future, and only the cheapest survives. The rest of a state is its tail. The search keeps the
cost of each tail after each weight and no back-pointers: the way back works out again the few choices that it meets.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from .feedback import Array, close_block, open_block
from .kernels import kernel
from .lanes import LANES, aligned, copy_rows, inner, least, load_repeated, splat, store

RUN = 256
FARTHEST = 16.0  # a target is brought in to here, or its cost would drown the others' in float32


class Search(NamedTuple):
    """A trellis, and room to search it."""

    bits: int
    tails: int  # 2^(state_bits − bits)
    stride: int  # `tails`, rounded up to whole lanes
    table: Array  # the value of each state, then padding
    costs: Array  # flat [weights + 1, stride], then padding
    states: Array  # [weights]: the path found


@njit
def new_search(table: Array, bits: int, length: int) -> Search:
    """For runs of up to `length` weights. States need 2·bits to 16 bits."""
    tails = len(table) >> bits
    stride = max(tails, LANES)
    padded, costs = aligned(len(table) // LANES + 2).ravel(), aligned((length + 1) * stride // LANES + 1).ravel()
    for state in range(len(table)):
        padded[state] = table[state]
    return Search(bits, tails, stride, padded, costs, np.zeros(length, np.int64))


@inner
def _forward(search: Search, targets: Array, bits: int) -> None:
    """Fill in the costs from the first row on. A state follows the tail `state >> bits`."""
    for t in range(len(targets)):
        before, target = t * search.stride, splat(targets[t])
        for tail in range(0, search.tails, LANES):
            best = splat(np.inf)
            for top in range(1 << bits):
                miss = load_repeated(search.table, top * search.tails + tail, 0) - target
                so_far = load_repeated(search.costs, before + (top * search.tails + tail >> bits), bits)
                best = least(best, so_far + miss * miss)
            store(search.costs, (before + search.stride + tail) // LANES, best)


@inner
def _backward(search: Search, targets: Array, tail: int, bits: int) -> None:
    """Fill in the states of the cheapest path that ends in `tail`."""
    for t in range(len(targets) - 1, -1, -1):
        best = 2**62
        for top in range(1 << bits):
            state = top * search.tails + tail
            miss = search.table[np.uint64(state)] - targets[t]
            cost = search.costs[np.uint64(t * search.stride + (state >> bits))] + miss * miss
            # Costs sort as their bits do, so one integer minimum chooses, with no branch to mispredict.
            best = min(best, int(np.int64(np.float32(cost).view(np.uint32))) << 16 | state)
        search.states[t] = best & 0xFFFF
        tail = (best & 0xFFFF) >> bits


@inner
def _both_ways(search: Search, targets: Array, seam: int, bits: int) -> None:
    for tail in range(search.tails):
        search.costs[tail] = 0.0 if seam < 0 or tail == seam else np.inf
    _forward(search, targets, bits)
    end, last = max(seam, 0), search.costs[len(targets) * search.stride :]
    for tail in range(search.tails if seam < 0 else 0):
        end = tail if last[tail] < last[end] else end
    _backward(search, targets, end, bits)


@njit(error_model="numpy", _nrt=False)
def best_path(search: Search, targets: Array, seam: int) -> None:
    """Find the cheapest path from the tail `seam` back to it, or between any two tails if `seam` is negative."""
    # One copy of the loops for each width, so that they unroll and their shuffles are constants.
    if search.bits == 1:
        _both_ways(search, targets, seam, 1)
    elif search.bits == 2:
        _both_ways(search, targets, seam, 2)
    elif search.bits == 3:
        _both_ways(search, targets, seam, 3)
    elif search.bits == 4:
        _both_ways(search, targets, seam, 4)
    elif search.bits == 5:
        _both_ways(search, targets, seam, 5)
    else:
        _both_ways(search, targets, seam, 6)


@inner
def _best_loop(search: Search, run: Array, window: Array) -> None:
    """A path that bites its tail, joined where a free path through a window around the run's two ends goes."""
    half = len(window) // 2
    for t in range(len(window)):
        window[t] = run[t - half]
    best_path(search, window, np.int64(-1))
    best_path(search, run, search.states[half] >> search.bits)


@kernel("trellises", error_model="numpy")
def settle_runs(
    first: int, last: int, weights: Array, pull: Array, table: Array, bits: int, height: int, reach: int, steps: Array
) -> None:
    """Fill `steps` for bands `first` to `last`, each of `height` rows. The seam's window is `reach` each way."""
    search, width = new_search(table, bits, RUN), RUN // height
    tile, run, window = aligned(len(weights)), np.empty(RUN, np.float32), np.empty(2 * reach, np.float32)
    for row in range(first * height, last * height, height):
        copy_rows(weights, row, tile, 0, height)
        for start in range(0, len(weights), width):
            open_block(tile, pull, start, start + width)
            for j in range(width):
                for i in range(height):
                    run[j * height + i] = min(max(tile[start + j, i], -FARTHEST), FARTHEST)
            _best_loop(search, run, window)
            for j in range(width):
                for i in range(height):
                    state = search.states[j * height + i]
                    steps[start + j, row + i] = state & (1 << bits) - 1
                    tile[start + j, i] -= table[state]
            close_block(tile, pull, start, start + width)
