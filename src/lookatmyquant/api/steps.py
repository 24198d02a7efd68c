"""The work of the verbs in `compiling`, once their arguments are checked. Importing this takes seconds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..building.gguf import building_gguf
from ..building.search import searched
from ..effort import SETTINGS, Effort
from ..errors import InputError
from ..files import beside, publish, replacing
from ..formats import write
from ..formats.base import base_fingerprint
from ..formats.inspection import inspect_gguf
from ..formats.split import split_file
from ..machine.resources import PROGRAM_BYTES, Machine, open_machine
from ..measuring.importance import write_imatrix
from ..measuring.profile import measure_profile
from ..measuring.rewrites import best_rewrite
from ..measuring.subject import Subject
from ..model.equivalent import Equivalent, check_rewritable, possible_widths, resized
from ..model.source import Source, open_source
from ..planning import BaseId, Budget, Pin, Plan, Profile, check_feasible, kept_choices, replan
from ..planning.allocate import smallest_types
from ..progress import say
from ..text.calibration import Windows, origin_of
from ..text.choice import calibration_text
from ..text.scoring import WINDOW, whole_windows
from ..text.tokens import window_length
from ..text.writing import windows_at_once
from .arguments import Method, Output, PathLike, Resources
from .needs import Needs, compiling_needs, scoring_needs
from .parts import check_parts, plan_parts, with_parts, within_parts
from .results import Built, Imatrix, Written


def compile(
    model: PathLike,
    base: Path | None,
    output: Output,
    budget: Budget,
    pins: Sequence[Pin],
    method: Method,
    resources: Resources,
) -> Built:
    def check(subject: Subject) -> None:
        layout = subject.pieces.layout
        check_parts(*write.planned(subject.source, smallest_types(layout, pins)), output.split_size)
        check_feasible(with_parts(layout, budget, pins, output.split_size), budget, pins)

    with _opened(open_source(model, base=base), resources) as subject:
        shapes, layout = _possible(subject, method.rewrite, check), subject.pieces.layout
        size = min(budget.max_bytes(layout) or layout.parameters, 4 * layout.parameters + layout.header_bytes)
        text = _text(shapes[-1], method, output, size)
        subject, profile = _measure(subject, shapes, text, method, budget, pins)
        plan_of = partial(plan_parts, budget=budget, pins=pins, limit=output.split_size)
        if not (SETTINGS[method.effort].search and text and budget.max_kl is None):
            return _build(subject, plan_of(profile), output, pins)
        with beside(output.path) as rough:
            plan = searched(subject, profile, plan_of, rough)
        return _build(subject, plan, output, pins)


def measure(model: PathLike, base: Path | None, method: Method, resources: Resources) -> Profile:
    with _opened(open_source(model, base=base), resources) as subject:
        if method.rewrite:
            check_rewritable(subject.source)
        # Padding helps small files and hurts large ones, so without a budget the shapes stay as they are.
        layout = subject.pieces.layout
        usual = Budget.parse(size=max(layout.parameters // 2, layout.file_bytes(smallest_types(layout, ())) * 5 // 4))
        _, profile = _measure(subject, [subject], _text(subject, method), method, usual, ())
    if base is None:
        return profile
    known = BaseId(path=str(base), fingerprint=base_fingerprint(base))
    return profile.model_copy(update={"model": profile.model.model_copy(update={"base": known})})


def imatrix(
    model: PathLike, base: Path | None, path: Path, files: list[Path], effort: Effort, seed: int, resources: Resources
) -> Imatrix:
    with _opened(open_source(model, base=base), resources) as subject, replacing(path) as unfinished:
        source, machine = subject.source, subject.machine
        windows = whole_windows(files, source.tokenizer, window_length(source, WINDOW)) if files else None
        tokens = SETTINGS[effort].tokens if windows is None else windows.numel()
        scoring_needs(source, subject.stack, tokens).check(source, machine)
        if windows is None:
            text = calibration_text(source, [], effort, seed, machine)
            assert text
            windows = torch.cat([text.fit, text.check])
        write_imatrix(subject, windows, [origin_of([file]) for file in files] or ["default text"], unfinished)
    return Imatrix(path=str(path), tokens=windows.numel())


def build(plan: Plan, output: Output, model: PathLike | None, base: Path | None, resources: Resources) -> Built:
    source = open_source(plan.model.name, plan.model.revision, base) if model is None else open_source(model, base=base)
    if base and plan.model.base and base_fingerprint(base) != plan.model.base.fingerprint:
        raise InputError(
            f"{base} is not the base that this plan was measured with: its metadata or tensors differ. "
            "Name the right one with --base, or measure and plan again."
        )
    with _opened(Equivalent(source, plan.rewrite) if plan.rewrite else source, resources) as subject:
        tokens = plan.calibration.fit.size + plan.calibration.check.size if plan.calibration else 0
        needs = compiling_needs(subject, SETTINGS[plan.effort], tokens, plan.bytes, measuring=False)
        needs = _checked(needs, subject, output)
        if source.fingerprint != plan.model.fingerprint:
            raise InputError(
                f"{source.name} is not the model that this plan was measured on: its weights, config or tokenizer "
                "differ. Name the right one with --model, or measure and plan again."
            )
        needs.announce()
        return _build(subject, plan, output)


def convert(model: PathLike, base: Path | None, output: Output) -> Written:
    source = open_source(model, base=base)
    Needs(PROGRAM_BYTES, 0, output.disk(2 * source.parameters)).check(source, Machine(), output.path)
    check_parts(*write.planned(source, write.converted_types(source)), output.split_size)
    with beside(output.path) as unfinished:
        write.convert(source, unfinished)
        return _published(source, unfinished, output)


@contextmanager
def _opened(source: Source, resources: Resources) -> Iterator[Subject]:
    with torch.no_grad(), open_machine(*resources) as machine:
        yield Subject.of(source, machine)


def _possible(subject: Subject, rewrite: bool, check: Callable[[Subject], None]) -> list[Subject]:
    """The shapes that the model may take and that pass `check`, narrowest first. Reads no weights."""
    source, passed = subject.source, []
    if rewrite:
        check_rewritable(source)
    padded = [resized(source, *widths) for widths in possible_widths(source.config)[1:]] if rewrite else []
    for shape in (subject, *(Subject.of(wider, subject.machine) for wider in padded)):
        try:
            check(shape)
            passed.append(shape)
        except InputError as error:
            refusal = error
    if not passed:
        raise refusal
    return passed


def _text(subject: Subject, method: Method, output: Output | None = None, size: int | None = None) -> Windows | None:
    """Checks first that there is room to measure, and to build an `output` of that `size` afterwards."""
    source, machine, (files, effort, seed, rewrite) = subject.source.original, subject.machine, method
    chosen, settings = partial(calibration_text, source, files, effort, seed, machine, extra=True), SETTINGS[effort]
    text = chosen() if files else None

    tokens = text.fit.numel() + text.check.numel() if text else 0 if files is None else settings.tokens
    writing = files == [] and windows_at_once(source, settings.window, machine) > 0
    needs = compiling_needs(subject, settings, tokens, size, measuring=True, writing=writing, rewriting=rewrite)
    _checked(needs, subject, output).announce()
    return text or chosen()


def _measure(
    subject: Subject, shapes: list[Subject], text: Windows | None, method: Method, budget: Budget, pins: Sequence[Pin]
) -> tuple[Subject, Profile]:
    if method.rewrite and text:
        subject = best_rewrite(subject, shapes, text, budget, pins, method.seed)
    return subject, measure_profile(subject, text, method.effort, method.seed)


def _checked(needs: Needs, subject: Subject, output: Output | None) -> Needs:
    needs = replace(needs, output=output.disk(needs.output)) if output else needs
    needs.check(subject.source, subject.machine, output.path if output else None)
    return needs


def _build(subject: Subject, plan: Plan, output: Output, pins: Sequence[Pin] | None = None) -> Built:
    """Without `pins`, they are the plan's own and any edits to it."""
    with beside(output.path) as unfinished:
        while True:
            types = plan.types_for(subject.pieces.layout)
            check_parts(*write.planned(subject.source, types), output.split_size, plan.max_bytes)
            with building_gguf(subject, plan, unfinished) as score:
                if plan.max_kl is None or plan.calibration is None or score.kl <= plan.max_kl:
                    written = _published(subject.source, unfinished, output)
                    break
            say(f"The file measures KL {score.kl:.4g}, which is over {plan.max_kl}. Planning again.")
            profile = measure_profile(subject, Windows.of(plan.calibration), plan.effort, plan.seed)
            pins = kept_choices(profile, plan) if pins is None else pins
            plan = replan(within_parts(profile, output.split_size), plan, score.kl, pins)
    chats, path = bool(subject.source.tokenizer.chat_template), written.path
    return Built(
        **dict(written),
        predicted_kl=plan.predicted_kl,
        measured_kl=score.kl,
        measured_kl_error=score.kl_error,
        command=["llama-cli", "-m", path] if chats else ["llama-completion", "-m", path, "-p", "Once"],
    )


def _published(source: Source, unfinished: Path, output: Output) -> Written:
    found, parts = inspect_gguf(unfinished), []
    if output.split_size:
        parts = split_file(unfinished, output.path, output.split_size)
    else:
        publish({unfinished: output.path})
    return Written(
        path=str(parts[0] if parts else output.path),
        parts=list(map(str, parts)),
        bytes=sum(part.stat().st_size for part in parts) or found.bytes,
        bits_per_weight=8 * sum(total.bytes for total in found.types.values()) / source.parameters,
        types=found.types,
    )
