"""The work of the verbs that write files, once their arguments are checked. Importing this takes seconds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from ..building.files import building_file
from ..building.search import searched
from ..effort import SETTINGS, Effort
from ..errors import InputError
from ..estimating.needs import Needs, compiling_needs, scoring_needs
from ..files import beside, publish, replacing
from ..formats import write
from ..formats.bases.base import base_fingerprint
from ..formats.inspection import inspect_gguf
from ..formats.native.header import inspect_native
from ..formats.split import split_file
from ..machine.resources import PROGRAM_BYTES, Machine
from ..measuring.importance import write_imatrix
from ..measuring.profile import measure_profile
from ..measuring.subject import Subject
from ..model.equivalent import Equivalent, check_rewritable, possible_widths, resized
from ..model.source import Source, open_source
from ..planning import BaseId, Budget, Pin, Plan, Profile, check_feasible, kept_choices, replan
from ..planning.allocate import smallest_types
from ..planning.menus import is_program
from ..progress import say
from ..text.calibration import Windows, origin_of
from ..text.choice import calibration_text
from ..text.scoring import WINDOW, whole_windows
from ..text.tokens import window_length
from .arguments import Menu, Method, Output, PathLike, Resources, is_native
from .parts import check_parts, plan_parts, with_parts, within_parts
from .profiles import checked, opened, profile_of, text_of
from .results import Built, Imatrix, Written


def compile(
    model: PathLike,
    base: Path | None,
    output: Output,
    budget: Budget,
    pins: Sequence[Pin],
    menu: Menu,
    method: Method,
    resources: Resources,
) -> Built:
    cached = method.files is not None or method.guide is not None
    check = partial(check_possible, budget=budget, pins=pins, output=output, cached=cached)
    with opened(open_source(model, base=base), resources, menu) as subject:
        shapes, layout = _possible(subject, method.rewrite, check), subject.pieces.layout
        size = min(
            budget.max_bytes(layout) or _likely_bytes(budget, layout.parameters),
            4 * layout.parameters + layout.header_bytes,
        )
        text = text_of(shapes[-1], method, output, size)
        subject, profile = profile_of(subject, shapes, text, method, budget, pins)
        plan_of = partial(plan_parts, budget=budget, pins=pins, limit=output.split_size)
        if not (SETTINGS[method.effort].search and text and budget.max_kl is None):
            return build_plan(subject, plan_of(profile), output, pins)
        with beside(output.path) as rough:
            plan = searched(subject, profile, plan_of, rough)
        return build_plan(subject, plan, output, pins)


def measure(model: PathLike, base: Path | None, menu: Menu, method: Method, resources: Resources) -> Profile:
    with opened(open_source(model, base=base), resources, menu) as subject:
        if method.rewrite:
            check_rewritable(subject.source)
        # Padding helps small files and hurts large ones, so without a budget the shapes stay as they are.
        layout = subject.pieces.layout
        usual = Budget.parse(size=max(layout.parameters // 2, layout.file_bytes(smallest_types(layout, ())) * 5 // 4))
        _, profile = profile_of(subject, [subject], text_of(subject, method), method, usual, ())
    if base is None:
        return profile
    known = BaseId(path=str(base), fingerprint=base_fingerprint(base))
    return profile.model_copy(update={"model": profile.model.model_copy(update={"base": known})})


def imatrix(
    model: PathLike, base: Path | None, path: Path, files: list[Path], effort: Effort, seed: int, resources: Resources
) -> Imatrix:
    with opened(open_source(model, base=base), resources) as subject, replacing(path) as unfinished:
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
    another = InputError(
        f"{source.name} is not the model that this plan was measured on: its weights, config or tokenizer "
        "differ. Name the right one with --model, or measure and plan again. If only its chat template or sampling "
        "settings changed, `lamq compile --profile` takes the old profile."
    )
    if profile := _profile(plan):  # these are known with no weight read
        if profile.layout.parameters not in (source.parameters, source.run_parameters):
            raise another
        _check_ranges(plan, profile)
    if base and plan.model.base and base_fingerprint(base) != plan.model.base.fingerprint:
        raise InputError(
            f"{base} is not the base that this plan was measured with: its metadata or tensors differ. "
            "Name the right one with --base, or measure and plan again."
        )
    menu = Menu(plan.native, tuple(_programs(plan)))
    with opened(Equivalent(source, plan.rewrite) if plan.rewrite else source, resources, menu) as subject:
        tokens = plan.calibration.fit.size + plan.calibration.check.size if plan.calibration else 0
        needs = compiling_needs(subject, SETTINGS[plan.effort], tokens, plan.bytes, measuring=False)
        needs = checked(needs, subject, output)
        if source.fingerprint != plan.model.fingerprint:
            raise another
        needs.announce()
        return build_plan(subject, plan, output)


def convert(model: PathLike, base: Path | None, output: Output) -> Written:
    source = open_source(model, base=base)
    Needs(PROGRAM_BYTES, 0, output.disk(2 * source.parameters)).check(source, Machine(), output.path)
    check_parts(*write.planned(source, write.converted_types(source)), output.split_size)
    with beside(output.path) as unfinished:
        write.convert(source, unfinished)
        return published(source, unfinished, output)


def check_possible(subject: Subject, budget: Budget, pins: Sequence[Pin], output: Output, cached: bool = True) -> None:
    """Refuse, with no measuring, what no plan could meet."""
    layout = subject.pieces.layout
    check_split(subject, smallest_types(layout, pins), output)
    check_feasible(with_parts(layout, budget, pins, output.split_size), budget, pins, cached)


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


def _likely_bytes(budget: Budget, parameters: int) -> int:
    """Where the budget sets no ceiling on the file."""
    if budget.hardware:
        return min(2 * parameters, sum(budget.hardware.rooms.values()))
    return int(parameters * (budget.bpw or 8) / 8)


def _profile(plan: Plan) -> Profile | None:
    """Building can do without it."""
    with suppress(InputError):
        return plan.profile()
    return None


def _check_ranges(plan: Plan, profile: Profile) -> None:
    """An edit may give a piece a type that measuring ruled out. F16 is always one of those."""
    narrowed = {name: menu for name, menu in profile.damages.items() if "F16" not in menu}
    for name, kind in plan.chosen_types(profile.layout).items() if narrowed else ():
        if (menu := narrowed.get(name)) and kind not in menu and not is_program(kind):
            raise InputError(f"The values or inputs of {name} rule out {kind!r}. Choose from {', '.join(menu)}.")


def _programs(plan: Plan) -> list[str]:
    """Those on the menu of a build. Planning again, after a missed `max_kl`, may take any that was measured."""
    if plan.max_kl is None or not (profile := plan.profile()):
        return plan.programs
    measured = dict.fromkeys(kind for menu in profile.damages.values() for kind in menu if is_program(kind))
    if stray := next((program for program in plan.programs if program not in measured), None):
        raise InputError(f"A plan for --max-kl cannot take {stray}, which was not measured. Measure with --program.")
    return list(measured)


def build_plan(subject: Subject, plan: Plan, output: Output, pins: Sequence[Pin] | None = None) -> Built:
    """Without `pins`, they are the plan's own and any edits to it."""
    with beside(output.path) as unfinished:
        while True:
            check_split(subject, plan.types_for(subject.pieces.layout), output, plan.max_bytes)
            with building_file(subject, plan, unfinished) as score:
                if plan.max_kl is None or plan.calibration is None or score.kl <= plan.max_kl:
                    written = published(subject.source, unfinished, output)
                    break
            say(f"The file measures KL {score.kl:.4g}, which is over {plan.max_kl}. Planning again.")
            profile = plan.profile() or measure_profile(subject, Windows.of(plan.calibration), plan.effort, plan.seed)
            pins = kept_choices(profile, plan) if pins is None else pins
            plan = replan(within_parts(profile, output.split_size), plan, score.kl, pins)
    return Built(
        **dict(written),
        predicted_kl=plan.predicted_kl,
        guessed=plan.guessed,
        measured_kl=score.kl,
        measured_kl_error=score.kl_error,
        cache=Counter(plan.cache.values()),
        memory=plan.memory,
        command=plan.command(written.path, bool(subject.source.tokenizer.chat_template)),
    )


def check_split(subject: Subject, types: Mapping[str, str], output: Output, max_bytes: int | None = None) -> None:
    if output.split_size:
        check_parts(*write.planned(subject.source, types), output.split_size, max_bytes)


def published(source: Source, unfinished: Path, output: Output) -> Written:
    native = is_native(output.path)
    found, parts = inspect_native(unfinished) if native else inspect_gguf(unfinished), []
    parameters = source.run_parameters if native else source.parameters
    if output.split_size:
        parts = split_file(unfinished, output.path, output.split_size)
    else:
        publish({unfinished: output.path})
    return Written(
        path=str(parts[0] if parts else output.path),
        parts=list(map(str, parts)),
        bytes=sum(part.stat().st_size for part in parts) or found.bytes,
        bits_per_weight=8 * sum(total.bytes for total in found.types.values()) / parameters,
        types=found.types,
    )
