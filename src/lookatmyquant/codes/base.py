"""What the sweep, a scale and a file each ask of a value type."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

Fields = dict[str, Tensor]
"""What is stored, before packing. A field with one entry for every k columns is [columns / k, rows]."""


@dataclass(frozen=True)
class Metric:
    """The cost of an error in one row, factored for settling columns left to right.

    Column j misses its target by r[j], which costs cost[j]·r[j]² and moves each later target k by −r[j]·feedback[j, k].
    The sum is eᵀ·H·e for the row's error e, where H⁻¹ = feedbackᵀ·diag(1 / cost)·feedback.
    """

    feedback: Tensor  # [columns, columns], unit upper triangular; empty where columns are weighed but pass nothing on
    cost: Tensor  # [columns]


class Code(Protocol):
    """A set of values that a matrix may take. Matrices are [columns, rows] here, so that a column is contiguous."""

    @property
    def block(self) -> int:
        """How many adjacent columns must be settled together."""

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        """The nearest stored values that it can find, for a whole number of blocks. No metric means plain distance."""

    def decode(self, fields: Fields) -> Tensor:
        """The float32 values, [columns, rows]."""


class Storable(Code, Protocol):
    """A code that a file can hold."""

    def stored_bytes(self, fields: Fields) -> int:
        """How long `pack`'s result is."""

    def pack(self, fields: Fields) -> np.ndarray:
        """Flat uint8."""

    def unpack(self, data: np.ndarray, columns: int, rows: int) -> Tensor:
        """The float32 values, [columns, rows], of what `pack` gave. Damaged data raises ValueError or IndexError."""


@runtime_checkable
class Scalable(Protocol):
    """A code with no scale of its own, and what a scale needs to know about it."""

    @property
    def extent(self) -> tuple[float, float]:
        """Its lowest and highest value."""

    @property
    def spread(self) -> float:
        """The standard deviation of the Gaussian that it suits best."""
