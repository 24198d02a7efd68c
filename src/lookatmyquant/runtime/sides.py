"""The nodes around a matrix's codes that touch one index. They act on inputs and outputs, not on the weights."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..codes.hadamard import mixed
from ..codes.matmul import linear
from .devices import kernels_for

WIDEST_FACTOR = 2048  # of a Hadamard transform


class Side(NamedTuple):
    """It acts on [count, its index]."""

    role: str
    values: Tensor  # a vector, or a basis as [outer, inner]

    def applied(self, x: Tensor, inward: bool) -> Tensor:
        """From the codes' index to the model's, or `inward`, the transpose of that."""
        if self.role == "order":
            return x.index_select(1, self.values if inward else self.values.argsort())
        if self.role == "basis":
            return linear(x, self.values.T if inward else self.values)
        if self.role == "scale":
            return x * self.values
        if 0 < len(x) <= (kernels := kernels_for(x.device)).FEW:
            return kernels.turned(x, self.values, inward)
        left, right = factors(x.shape[1], x.device)
        turned = left @ ((x * self.values if inward else x).reshape(-1, len(left), len(right)) @ right)
        return turned.view(x.shape) if inward else turned.view(x.shape) * self.values


def through(sides: Sequence[Side], x: Tensor, inward: bool = False) -> Tensor:
    """`sides` are listed from the inside out."""
    for side in reversed(sides) if inward else sides:
        x = side.applied(x, inward)
    return x


def factor_sizes(width: int) -> tuple[int, int]:
    """A Hadamard transform is the Kronecker product of two smaller ones. The first holds any odd factor."""
    right = min(width & -width, 2 ** (width.bit_length() // 2))
    return width // right, right


@cache
@torch.inference_mode(False)
def factors(width: int, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(mixed(torch.eye(size, dtype=torch.float32)).contiguous().to(device) for size in factor_sizes(width))
