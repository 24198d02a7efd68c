"""The work of the verbs in `compiling`, once their arguments are checked. Importing this takes seconds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ..building.gguf import build_gguf
from ..effort import SETTINGS, Effort
from ..errors import InputError
from ..files import replacing
from ..formats import write
from ..formats.inspection import inspect_gguf
from ..machine.resources import check_disk, open_machine
from ..measuring.profile import measure_profile
from ..measuring.subject import Subject
from ..model.source import Source, open_source
from ..planning import Budget, Pin, Plan, Profile, check_feasible, kept_choices, make_plan, replan
from ..progress import say
from ..text.calibration import Windows
from ..text.choice import calibration_text
from ..text.writing import windows_at_once
from .arguments import PathLike, Resources
from .needs import compiling_needs
from .results import Built, Written


def compile(
    model: PathLike,
    path: Path,
    budget: Budget,
    pins: Sequence[Pin],
    files: list[Path] | None,
    effort: Effort,
    seed: int,
    resources: Resources,
) -> Built:
    with _opened(open_source(model), resources) as subject:
        layout = subject.pieces.layout
        check_feasible(layout, budget, pins)
        size = min(budget.max_bytes(layout) or layout.parameters, 4 * layout.parameters + layout.header_bytes)
        return _build(subject, make_plan(_measure(subject, files, effort, seed, path, size), budget, pins), path)


def measure(model: PathLike, files: list[Path] | None, effort: Effort, seed: int, resources: Resources) -> Profile:
    with _opened(open_source(model), resources) as subject:
        return _measure(subject, files, effort, seed)


def build(plan: Plan, path: Path, model: PathLike | None, resources: Resources) -> Built:
    source = open_source(plan.model.name, plan.model.revision) if model is None else open_source(model)
    with _opened(source, resources) as subject:
        tokens = plan.calibration.fit.size + plan.calibration.check.size if plan.calibration else 0
        needs = compiling_needs(subject, SETTINGS[plan.effort], tokens, plan.bytes, measuring=False)
        needs.check(subject.machine, path)
        if source.fingerprint != plan.model.fingerprint:
            raise InputError(
                f"{source.name} is not the model that this plan was measured on: its weights, config or tokenizer "
                "differ. Name the right one with --model, or measure and plan again."
            )
        needs.announce()
        return _build(subject, plan, path)


def convert(model: PathLike, path: Path) -> Written:
    source = open_source(model)
    check_disk([(path.parent, 2 * source.parameters)])
    with replacing(path) as partial:
        write.convert(source, partial)
        return _written(source, partial, path)


@contextmanager
def _opened(source: Source, resources: Resources) -> Iterator[Subject]:
    with torch.no_grad(), open_machine(*resources) as machine:
        yield Subject.of(source, machine)


def _measure(
    subject: Subject,
    files: Sequence[Path] | None,
    effort: Effort,
    seed: int,
    output: Path | None = None,
    size: int | None = None,
) -> Profile:
    """Checks first that there is room to measure, and to build an `output` of that `size` afterwards."""
    source, machine, settings = subject.source, subject.machine, SETTINGS[effort]
    text = calibration_text(source, files, effort, seed, machine) if files else None
    tokens = text.fit.numel() + text.check.numel() if text else 0 if files is None else settings.tokens
    writing = files == [] and windows_at_once(source, settings.window, machine) > 0
    needs = compiling_needs(subject, settings, tokens, size, measuring=True, writing=writing)
    needs.check(machine, output)
    needs.announce()
    return measure_profile(subject, text or calibration_text(source, files, effort, seed, machine), effort, seed)


def _build(subject: Subject, plan: Plan, path: Path) -> Built:
    pins: Sequence[Pin] | None = None
    with replacing(path) as partial:
        while True:
            score = build_gguf(subject, plan, partial)
            if plan.max_kl is None or plan.calibration is None or score.kl <= plan.max_kl:
                break
            say(f"The file measures KL {score.kl:.4g}, which is over {plan.max_kl}. Planning again.")
            profile = measure_profile(subject, Windows.of(plan.calibration), plan.effort, plan.seed)
            pins = kept_choices(profile, plan) if pins is None else pins
            plan = replan(profile, plan, score.kl, pins)
        written = _written(subject.source, partial, path)
    chats = bool(subject.source.tokenizer.chat_template)
    return Built(
        **dict(written),
        predicted_kl=plan.predicted_kl,
        measured_kl=score.kl,
        measured_kl_error=score.kl_error,
        command=["llama-cli", "-m", str(path)] if chats else ["llama-completion", "-m", str(path), "-p", "Once"],
    )


def _written(source: Source, partial: Path, path: Path) -> Written:
    found = inspect_gguf(partial)
    bits = 8 * sum(total.bytes for total in found.types.values())
    return Written(path=str(path), bytes=found.bytes, bits_per_weight=bits / source.parameters, types=found.types)
