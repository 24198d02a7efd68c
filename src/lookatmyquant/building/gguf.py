"""From a plan to a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ..effort import SETTINGS
from ..errors import InputError
from ..formats.pieces import Pieces
from ..formats.read import read_weights
from ..formats.write import write_gguf
from ..machine.journal import resumable
from ..measuring.subject import Subject
from ..planning import Calibration, Plan
from ..score.kl import scoring, summary
from ..score.values import Score
from ..text.builtin import builtin_windows
from .layers import Builder

UNCALIBRATED_CHECK = 3, 256  # windows, and tokens in each


@contextmanager
def building_gguf(subject: Subject, plan: Plan, path: Path) -> Iterator[Score]:
    """Write straight to `path`, and score the file. A run that is stopped before the block ends can be resumed."""
    source, pieces = subject.source, subject.pieces
    types = plan.types_for(pieces.layout)
    if plan.calibration:
        _check_calibration(plan.calibration, source.config.vocab_size, pieces)
    calibration = plan.calibration and plan.calibration.model_dump(mode="json")
    with resumable(source.name, "build", subject.key, types, calibration, plan.effort) as journal:
        builder = Builder(subject, types, plan.calibration, SETTINGS[plan.effort], journal)
        write_gguf(path, source, types, builder.encoded(), plan.like)
        yield check_gguf(subject, plan, path)


def check_gguf(subject: Subject, plan: Plan, path: Path) -> Score:
    """Score the file, as read back from disk, on windows that no statistics were fitted to."""
    source, calibration = subject.source, plan.calibration
    windows = torch.from_numpy(calibration.check) if calibration else builtin_windows(source, *UNCALIBRATED_CHECK)
    with scoring(source, {"check": windows}, subject.machine) as scorer:
        return summary(scorer.compare(read_weights(path, source))["check"])


def _check_calibration(calibration: Calibration, vocabulary: int, pieces: Pieces) -> None:
    stages = [group.stage for step in pieces.groups.values() for group in step]
    covered = all(stage.name in calibration.damping and stage.kind in calibration.emphasis for stage in stages)
    if not covered or np.max([calibration.fit.max(), calibration.check.max()]) >= vocabulary:
        raise InputError("The plan's calibration does not belong to this model. Make a new plan with `lamq plan`.")
