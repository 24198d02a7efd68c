"""Scores as plain values, which can be shown without importing torch."""

from pydantic import BaseModel


class Score(BaseModel):
    windows: int
    kl: float  # nats a token, from the original to the file
    kl_error: float | None  # the mean's standard error, taken across windows; none for a single window
    kl_99: float
    perplexity: float
    original_perplexity: float
    top1: float  # share of positions where both predict the same token
