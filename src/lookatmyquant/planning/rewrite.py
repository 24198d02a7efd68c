"""An exact rewrite of a model, as profiles and plans hold it."""

import numpy as np
from pydantic import field_validator

from .values import Array, Positive, Value


class Rewrite(Value):
    order: Array  # int32: the original's channel at each place of the residual stream; padding repeats some
    inner: Positive  # the MLP's width, with any zeros that pad it
    scales: dict[str, Array]  # float32, by the first weight of a stage: what its columns are multiplied by

    @field_validator("order")
    @classmethod
    def _has_every_channel(cls, order: np.ndarray) -> np.ndarray:
        if order.dtype != np.int32 or order.ndim != 1 or order.size == 0:
            raise ValueError("the order must be a list of int32")
        if order.min() != 0 or order.max() != len(np.unique(order)) - 1:
            raise ValueError("the order must hold every channel")
        return order

    @field_validator("scales")
    @classmethod
    def _can_be_undone(cls, scales: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not all(s.dtype == np.float32 and s.ndim == 1 and ((s >= 1e-3) & (s <= 1e3)).all() for s in scales.values()):
            raise ValueError("scales must be lists of float32 between 0.001 and 1000")
        return scales
