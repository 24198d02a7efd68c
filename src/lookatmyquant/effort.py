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

    window: int  # tokens; for the same total, shorter windows are quicker to write and more varied
    fit_windows: int  # of calibration text, for the statistics
    check_windows: int  # held out, for damping, damage and the final check
    sample_rows: int  # of each matrix, encoded with every option when measuring
    tries: int  # candidate scales for each group of weights, when building
    descents: int  # passes of coordinate descent after each sweep
    refinement: float  # the share of a trial's damage that is left with those tries and passes
    extra_windows: int = 0  # not measured: for tuning, and for building wide matrices
    tuning_rounds: int = 0  # the held-out text is scored after each
    tuning_windows: int = 0  # in each round
    least_tuned: float = 1  # the codes' mean relative error, below which tuning is not worth its time
    repair: float = 0  # the share of a code's damage that tuning removes, over the code's relative error
    search: bool = False  # whether to correct the plan by real evaluations

    @property
    def tokens(self) -> int:
        return self.window * (self.fit_windows + self.check_windows)


SETTINGS = {
    Effort.fast: Settings(
        window=128, fit_windows=58, check_windows=12, sample_rows=64, tries=32, descents=0, refinement=1
    ),
    Effort.default: Settings(
        window=256,
        fit_windows=104,
        check_windows=16,
        sample_rows=128,
        tries=96,
        descents=1,
        refinement=0.91,
        extra_windows=208,
        tuning_rounds=1,
        tuning_windows=104,
        least_tuned=0.09,
        repair=0.45,
    ),
    Effort.max: Settings(
        window=256,
        fit_windows=464,
        check_windows=58,
        sample_rows=256,
        tries=256,
        descents=4,
        refinement=0.88,
        extra_windows=208,
        tuning_rounds=2,
        tuning_windows=240,
        least_tuned=0.03,
        repair=0.65,
        search=True,
    ),
}
