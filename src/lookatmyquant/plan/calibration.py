"""The tokens that a profile was measured on, and that its plans are built on."""

import numpy as np
from pydantic import field_validator

from .values import Array, Value


class Calibration(Value):
    origin: str  # a short description of where the text came from
    fit: Array  # int32 [windows, length]: the encoders' statistics come from these
    check: Array  # int32 [windows, length]: held out from fitting

    @field_validator("fit", "check")
    @classmethod
    def _are_tokens(cls, tokens: np.ndarray) -> np.ndarray:
        if tokens.dtype != np.int32 or tokens.ndim != 2 or tokens.size == 0 or tokens.min() < 0:
            raise ValueError("tokens must be int32 [windows, length], with at least one and none negative")
        return tokens

    def __eq__(self, other: object) -> bool:
        # Arrays compare element by element, so compare what is stored.
        return isinstance(other, Calibration) and self.model_dump() == other.model_dump()
