"""Opening a model, and getting its profile. Importing this takes seconds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from ..effort import SETTINGS
from ..estimating.needs import Needs, compiling_needs
from ..machine.resources import open_machine
from ..measuring.prior import prior_profile, reused_profile
from ..measuring.profile import measure_profile
from ..measuring.rewrites import best_rewrite
from ..measuring.subject import Subject
from ..model.source import Source
from ..planning import Budget, Pin, Profile
from ..planning.priors.prior import Prior
from ..planning.priors.reuse import check_serves
from ..planning.stored import VERSION
from ..progress import warn
from ..text.calibration import Windows
from ..text.choice import calibration_text
from ..text.writing import windows_at_once
from .arguments import Menu, Method, Output, Resources
from .priors import announced, check_guessable


@contextmanager
def opened(source: Source, resources: Resources, menu: Menu = Menu()) -> Iterator[Subject]:  # noqa: B008
    with torch.no_grad(), open_machine(*resources) as machine:
        yield Subject.of(source, machine, *menu)


def text_of(subject: Subject, method: Method, output: Output | None = None, size: int | None = None) -> Windows | None:
    """Checks first that `method` suits the subject, and that there is room for it and for an `output` of `size`."""
    _check_guide(subject, method)
    source, machine, files, settings = subject.source.original, subject.machine, method.files, SETTINGS[method.effort]
    chosen = partial(calibration_text, source, files, method.effort, method.seed, machine, extra=True)
    text = chosen() if files else None

    tokens = text.fit.numel() + text.check.numel() if text else 0 if files is None else settings.tokens
    writing = files == [] and windows_at_once(source, settings.window, machine) > 0
    measuring = method.guide is None
    needs = compiling_needs(subject, settings, tokens, size, measuring, writing, method.rewrite, method.name)
    checked(needs, subject, output).announce()
    return text or chosen()


def profile_of(
    subject: Subject, shapes: list[Subject], text: Windows | None, method: Method, budget: Budget, pins: Sequence[Pin]
) -> tuple[Subject, Profile]:
    """With a rewrite, the subject becomes the best of `shapes` for this budget."""
    if method.rewrite and text:
        subject = best_rewrite(subject, shapes, text, budget, pins, method.seed)
    guide, how = method.guide, (method.effort, method.seed)
    if isinstance(guide, Prior):
        name = announced(guide, method.prior, subject.pieces.layout)
        profile = prior_profile(subject, text, guide, *how).model_copy(update={"guessed": name})
    elif guide:
        profile = reused_profile(subject, text, guide, *how)
    else:
        profile = measure_profile(subject, text, *how, method.name)
    return subject, profile.model_copy(update={"version": VERSION})


def _check_guide(subject: Subject, method: Method) -> None:
    guide, layout = method.guide, subject.pieces.layout
    if isinstance(guide, Profile):
        check_serves(guide, layout, calibrated=method.files is not None)
        if guide.version != VERSION:
            warn(
                f"The profile was made by {f'version {guide.version}' if guide.version else 'an earlier version'}, "
                f"and this is {VERSION}. Measuring again would follow any change in the encoders."
            )
    elif guide:
        check_guessable(layout)


def checked(needs: Needs, subject: Subject, output: Output | None) -> Needs:
    needs = replace(needs, output=output.disk(needs.output)) if output else needs
    needs.check(subject.source, subject.machine, output.path if output else None)
    return needs
