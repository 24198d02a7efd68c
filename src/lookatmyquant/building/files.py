"""From a plan to a file, or from several to several."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from ..effort import SETTINGS
from ..errors import InputError
from ..machine.journal import Journal, resumable
from ..machine.resources import Machine
from ..measuring.subject import Subject
from ..model.source import Source
from ..planning import Calibration, Plan
from ..planning.caches import by_reader
from ..progress import say
from ..score.kl import Scorer, scoring, summary
from ..score.values import Score
from ..text.builtin import builtin_windows
from .layers import Builder
from .sharing import encode_together, shared_settings
from .tuning import tune

UNCALIBRATED_CHECK = 3, 256  # windows, and tokens in each


@contextmanager
def building_file(subject: Subject, plan: Plan, path: Path) -> Iterator[Score]:
    """Write straight to `path`, and score the file. A run that is stopped before the block ends can be resumed."""
    settings, types = SETTINGS[plan.effort], plan.types_for(subject.pieces.layout)
    with _journal(subject, plan, types) as journal:
        subject = subject.ranked(plan.calibration)
        subject.files.write(path, plan, Builder(subject, types, plan.calibration, settings, journal).encoded())
        with checking(subject.source.original, subject.machine, plan.calibration) as scorer:
            check = partial(check_file, scorer, subject, plan, path)
            tuned = tune(subject, types, plan.calibration, settings, journal, path, check) if plan.calibration else None
            score = tuned or check()
        yield score


@contextmanager
def building_files(subject: Subject, plans: Mapping[Path, Plan]) -> Iterator[None]:
    """As `building_file`, for GGUF plans of one profile, which share much of the work. They are not scored."""
    first, types = next(iter(plans.values())), [plan.types_for(subject.pieces.layout) for plan in plans.values()]
    calibration, settings = first.calibration, shared_settings(SETTINGS[first.effort], first.calibration)
    with _journal(subject, first, types) as journal:
        builders = encode_together(subject, types, calibration, settings, journal)
        with ExitStack() as stack:
            scorer = cache(lambda: stack.enter_context(checking(subject.source.original, subject.machine, calibration)))

            def check(plan: Plan, path: Path) -> Score:
                return check_file(scorer(), subject, plan, path)

            for (path, plan), builder in zip(plans.items(), builders, strict=True):
                say(f"Writing {path.name}")
                subject.files.write(path, plan, builder.encoded())
                if calibration:
                    checked = partial(check, plan, path)
                    tune(subject, builder.programs, calibration, settings, journal, path, checked, builder.name)
        yield


def _journal(subject: Subject, plan: Plan, types: object) -> AbstractContextManager[Journal]:
    plan.cache_for(subject.pieces.layout)
    if plan.calibration:
        _check_calibration(plan.calibration, subject)
    calibration = plan.calibration and plan.calibration.model_dump(mode="json")
    return resumable(subject.source.name, "build", subject.key, types, calibration, plan.effort)


def checking(source: Source, machine: Machine, calibration: Calibration | None) -> AbstractContextManager[Scorer]:
    """A scorer on windows that no statistics were fitted to."""
    windows = torch.from_numpy(calibration.check) if calibration else builtin_windows(source, *UNCALIBRATED_CHECK)
    return scoring(source, {"check": windows}, machine)


def check_file(scorer: Scorer, subject: Subject, plan: Plan, path: Path) -> Score:
    """As read back from disk, and with the plan's cache."""
    layout = subject.pieces.layout
    cache = by_reader(layout.caches, plan.cache_for(layout))
    return summary(scorer.compare(subject.files.read(path), cache=cache)["check"])


def _check_calibration(calibration: Calibration, subject: Subject) -> None:
    source, stages = subject.source, [group.stage for step in subject.pieces.groups.values() for group in step]
    covered = all(stage.name in calibration.damping and stage.kind in calibration.emphasis for stage in stages)
    covered &= all(source.shapes.get(name, ())[:1] == order.shape for name, order in calibration.ranks.items())
    if not covered or max(tokens.max() for tokens in calibration.windows) >= source.config.vocab_size:
        raise InputError("The plan's calibration does not belong to this model. Make a new plan with `lamq plan`.")
