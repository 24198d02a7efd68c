"""From a plan to a GGUF file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import torch

from ..effort import SETTINGS
from ..errors import InputError
from ..formats.pieces import Pieces
from ..formats.read import read_weights
from ..formats.write import write_gguf
from ..machine.journal import resumable
from ..machine.resources import Machine
from ..measuring.subject import Subject
from ..model.source import Source
from ..planning import Calibration, Plan
from ..score.kl import Scorer, scoring, summary
from ..score.values import Score
from ..text.builtin import builtin_windows
from .layers import Builder
from .tuning import tune

UNCALIBRATED_CHECK = 3, 256  # windows, and tokens in each


@contextmanager
def building_gguf(subject: Subject, plan: Plan, path: Path) -> Iterator[Score]:
    """Write straight to `path`, and score the file. A run that is stopped before the block ends can be resumed."""
    source, pieces, settings = subject.source, subject.pieces, SETTINGS[plan.effort]
    types = plan.types_for(pieces.layout)
    if plan.calibration:
        _check_calibration(plan.calibration, source.config.vocab_size, pieces)
    calibration = plan.calibration and plan.calibration.model_dump(mode="json")
    with resumable(source.name, "build", subject.key, types, calibration, plan.effort) as journal:
        builder = Builder(subject, types, plan.calibration, settings, journal)
        write_gguf(path, source, types, builder.encoded(), plan.like)
        with checking(source.original, subject.machine, plan.calibration) as scorer:
            check = partial(check_gguf, scorer, path, source)
            score = check()
            if plan.calibration:
                score = tune(subject, types, plan.calibration, settings, journal, path, score, check)
        yield score


def checking(source: Source, machine: Machine, calibration: Calibration | None) -> AbstractContextManager[Scorer]:
    """A scorer on windows that no statistics were fitted to."""
    windows = torch.from_numpy(calibration.check) if calibration else builtin_windows(source, *UNCALIBRATED_CHECK)
    return scoring(source, {"check": windows}, machine)


def check_gguf(scorer: Scorer, path: Path, source: Source) -> Score:
    """Of the file as read back from disk."""
    return summary(scorer.compare(read_weights(path, source))["check"])


def _check_calibration(calibration: Calibration, vocabulary: int, pieces: Pieces) -> None:
    stages = [group.stage for step in pieces.groups.values() for group in step]
    covered = all(stage.name in calibration.damping and stage.kind in calibration.emphasis for stage in stages)
    if not covered or max(tokens.max() for tokens in calibration.windows) >= vocabulary:
        raise InputError("The plan's calibration does not belong to this model. Make a new plan with `lamq plan`.")
