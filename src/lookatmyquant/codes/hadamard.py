"""A randomized Hadamard transform of any width, stored as its signs."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .levels import Levels

RADIX = 32  # places mixed by one matrix product


@dataclass(frozen=True)
class Signs(Levels):
    seed: int

    def drawn(self, width: int, stream: int) -> Tensor:
        """[width, 1] of ±1. Each `stream` has signs of its own."""
        return torch.from_numpy(np.random.default_rng([self.seed, stream]).integers(2, size=(width, 1)) * 2 - 1).float()


def mixed(x: Tensor) -> Tensor:
    """M·x, for x [width, count]. M is symmetric and its own inverse, and no entry is above √(2 / width).

    A width is odd·2^k. M is the Kronecker product of a Hartley matrix of the odd size and Sylvester's of size 2^k.
    """
    width, count = x.shape
    left = width & -width
    if left < width:
        waves = torch.fft.fft(x.reshape(width // left, -1), dim=0, norm="ortho")
        x = waves.real - waves.imag
    while left > 1:
        size = min(left, RADIX)
        left //= size
        x = _sylvester(size) @ x.reshape(-1, size, left * count)
    return x.reshape(width, count)


@cache
def _sylvester(size: int) -> Tensor:
    places = np.arange(size)
    return torch.tensor((-1.0) ** np.bitwise_count(places[:, None] & places) / size**0.5, dtype=torch.float32)
