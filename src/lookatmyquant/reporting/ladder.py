"""What a ladder holds and what its canary found, as plain values."""

from pydantic import BaseModel

from ..formats.inspection import Total
from ..score.values import Score


class Rung(Score):
    name: str
    files: list[str]  # in the folder; more than one if it is split
    bytes: int  # of all parts
    bits_per_weight: float
    types: dict[str, Total]  # largest first
    named_share: float  # of the layers' weights, that have the type in its name
    memory: dict[int, int]  # by tokens of context: the bytes that llama.cpp allocates to run it


class StockFile(BaseModel):
    name: str
    bytes: int
    kl: float


class Trial(BaseModel):
    """One of our files against the stock curve."""

    name: str
    bytes: int
    kl: float
    stock_kl: float  # the curve's, at this size
    error: float  # the standard error of log(kl / stock_kl), paired by window
    lost: bool


class Verdict(BaseModel):
    passed: bool
    by_llama_quantize: bool  # if not, the stock layout was built by our encoder
    windows: int
    trials: list[Trial]
    stock: list[StockFile]
    remembered: bool = False  # from an earlier run, whose model or text may have been another

    @property
    def rival(self) -> str:
        return "llama-quantize's files" if self.by_llama_quantize else "the stock layout, built by our encoder"
