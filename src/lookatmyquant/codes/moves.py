"""A matrix product whose left factor is nearly all zeros, as the moves of a coordinate descent are."""

import numpy as np
from torch import Tensor

from .feedback import floats
from .kernels import kernel
from .threads import in_parallel


def subtract_product(result: Tensor, moves: Tensor, right: Tensor) -> None:
    """result −= moves·right, for a contiguous float32 result."""
    in_parallel(_subtract, len(result), result.numpy(), floats(moves), floats(right))


@kernel("descent")
def _subtract(first: int, last: int, result: np.ndarray, moves: np.ndarray, right: np.ndarray) -> None:
    for row in range(first, last):
        into = result[row]
        for j in range(len(right)):
            move, values = moves[row, j], right[j]
            if move:
                for k in range(len(into)):
                    into[k] -= move * values[k]
