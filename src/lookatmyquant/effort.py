"""How much time to trade for quality. Standard library only, because `lamq --help` imports it."""

from dataclasses import dataclass
from enum import StrEnum


class Effort(StrEnum):
    fast = "fast"
    default = "default"
    max = "max"


@dataclass(frozen=True)
class Settings:
    """What an effort buys."""

    fit_windows: int  # of calibration text, for the statistics
    check_windows: int  # held out, for damping, damage and the final check
    sample_rows: int  # of each matrix, encoded with every option when measuring
    tries: int  # candidate scales for each group of weights


SETTINGS = {
    Effort.fast: Settings(fit_windows=48, check_windows=8, sample_rows=64, tries=32),
    Effort.default: Settings(fit_windows=116, check_windows=20, sample_rows=128, tries=96),
    Effort.max: Settings(fit_windows=464, check_windows=58, sample_rows=256, tries=256),
}
