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


class TaskScore(BaseModel):
    questions: int
    shots: int  # worked examples before each question
    metric: str  # lm-eval's name for what `accuracy` counts
    accuracy: float
    error: float | None  # its standard error; none for a single question
    metrics: dict[str, float]  # all that lm-eval reports for the task
    change: float | None = None  # a file's accuracy less the original's
    change_error: float | None = None  # its standard error, taken question by question
