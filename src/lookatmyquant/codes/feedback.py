"""Error feedback inside a kernel, on a tile of 64 rows. See `Metric` for the algebra."""

import numpy as np
import torch
from torch import Tensor

from .base import Metric
from .lanes import Lanes, inner, load, store

Array = np.ndarray


def floats(tensor: Tensor) -> Array:
    """A tensor as the kernels take it: contiguous float32."""
    return tensor.detach().float().contiguous().numpy()


def pull_of(metric: Metric | None) -> Array:
    """The feedback transposed, so that what pulls on one column is contiguous. Empty for no metric."""
    return floats(metric.feedback.T if metric else torch.empty(0, 0))


@inner
def pulled(x: Lanes, column: int, misses: Array, pull: Array, start: int, stop: int) -> Lanes:
    """A column's target x, once moved by the misses of columns `start` to `stop`."""
    for k in range(start, stop if pull.size else 0):
        x -= load(misses, k) * pull[np.uint64(column), np.uint64(k)]
    return x


@inner
def open_block(tile: Array, pull: Array, start: int, stop: int) -> None:
    """Turn a block's weights into its targets, in a tile whose earlier columns hold their misses."""
    for j in range(start, stop):
        store(tile, j, pulled(load(tile, j), j, tile, pull, 0, start))


@inner
def close_block(tile: Array, pull: Array, start: int, stop: int) -> None:
    """Turn a block's errors into its misses, by solving error = feedbackᵀ·misses."""
    for j in range(start, stop):
        store(tile, j, pulled(load(tile, j), j, tile, pull, start, j))
