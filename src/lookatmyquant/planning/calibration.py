"""The tokens that a profile was measured on, and how to weigh them when its plans are built."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from .values import Array, Sparing

MOST_EMPHASIS = 30  # shares average 1, so none comes near; far beyond it, H overflows


class Calibration(Sparing):
    optional = ("extra", "ranks")
    origin: str  # a short description of where the text came from
    fit: Array  # int32 [windows, length]: the encoders' statistics come from these
    check: Array  # int32 [windows, length]: held out from fitting
    extra: Array | None = None  # int32 [windows, length]: not measured, for tuning and for wide matrices
    # By kind of stage, float16 like `fit`: the logarithm of each token's share in H. Its squared gradient sets it.
    emphasis: dict[str, Array]
    damping: dict[str, Annotated[float, Field(gt=0, le=1e12)]]  # by stage
    # A tied table's H gains the identity, times this share of its mean diagonal.
    lookup: Annotated[float, Field(ge=0, le=1e30)]

    # By table or stack of experts, for a native file: int32, its rows or experts from the most used down.
    ranks: dict[str, Array] = Field(default_factory=dict)

    @property
    def windows(self) -> list[np.ndarray]:
        return [tokens for tokens in (self.fit, self.check, self.extra) if tokens is not None]

    @field_validator("fit", "check", "extra")
    @classmethod
    def _are_tokens(cls, tokens: np.ndarray | None) -> np.ndarray | None:
        if tokens is not None and (tokens.dtype != np.int32 or tokens.ndim != 2 or not tokens.size or tokens.min() < 0):
            raise ValueError("tokens must be int32 [windows, length], with at least one and none negative")
        return tokens

    @field_validator("ranks")
    @classmethod
    def _are_orders(cls, ranks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not all(x.dtype == np.int32 and np.array_equal(np.sort(x, None), np.arange(x.size)) for x in ranks.values()):
            raise ValueError("ranks must be int32, and hold each number once")
        return {name: order.ravel() for name, order in ranks.items()}

    @model_validator(mode="after")
    def _covers_every_token(self) -> Self:
        if any(values.shape != self.fit.shape for values in self.emphasis.values()):
            raise ValueError("each emphasis must have the shape of the fit tokens")
        if any(values.max() > MOST_EMPHASIS for values in self.emphasis.values()):
            raise ValueError(f"an emphasis is over the limit of {MOST_EMPHASIS}")
        if self.extra is not None and self.extra.shape[1] != self.fit.shape[1]:
            raise ValueError("extra windows must be as long as the fit ones")
        return self
