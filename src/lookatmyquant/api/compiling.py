"""`compile`, and its steps that need the model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..building.gguf import build_gguf, check_gguf
from ..effort import Effort
from ..errors import InputError
from ..files import replacing
from ..formats import write
from ..formats.inspection import inspect_gguf
from ..measuring.profile import calibration_text, measure_profile
from ..model.source import Source, open_source
from ..model.trace import possible_pieces
from ..planning import (
    Budget,
    Pin,
    Plan,
    Profile,
    check_feasible,
    kept_choices,
    load_plan,
    make_plan,
    parse_pins,
    replan,
)
from ..progress import say
from ..text.calibration import Windows
from .arguments import PathLike, Paths, Pins, as_effort, as_output, as_path, as_seed, calibration_files, model_files
from .results import Built, Written


@torch.no_grad()
def compile(
    model: PathLike,
    output: PathLike,
    *,
    size: str | int | None = None,
    bpw: float | None = None,
    like: str | None = None,
    max_kl: float | None = None,
    pin: Pins = (),
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
) -> Built:
    """Measure, plan, build and check: the GGUF file closest to `model` within one budget."""
    budget, pins, files = Budget.parse(size, bpw, like, max_kl), parse_pins(pin), calibration_files(calibration)
    level, seed, path = as_effort(effort), as_seed(seed), as_output(output, ".gguf", files or [])
    if files is None and budget.max_kl is not None:
        raise InputError("--max-kl needs calibration to predict KL. Drop --calibration none, or give a size.")
    source = open_source(model)
    check_feasible(write.gguf_layout(source, possible_pieces(source)), budget, pins)
    return _build(source, make_plan(_measure(source, files, level, seed), budget, pins), path)


@torch.no_grad()
def measure(
    model: PathLike,
    output: PathLike | None = None,
    *,
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
) -> Profile:
    """The damage that each type does to each piece of `model`."""
    files, level, seed = calibration_files(calibration), as_effort(effort), as_seed(seed)
    path = None if output is None else as_output(output, None, [*(files or []), *model_files(model)])
    source = open_source(model)
    write.gguf_layout(source, possible_pieces(source))  # refuses an unsupported model before its weights are fetched
    profile = _measure(source, files, level, seed)
    if path:
        profile.save(path)
    return profile


@torch.no_grad()
def build(plan: Plan | PathLike, output: PathLike, *, model: PathLike | None = None) -> Built:
    """Write and check the file that `plan` describes. Give `model` if it has moved since it was measured."""
    path = as_output(output, ".gguf", [] if isinstance(plan, Plan) else [as_path(plan)])
    plan = plan if isinstance(plan, Plan) else load_plan(as_path(plan))
    source = open_source(plan.model.name, plan.model.revision) if model is None else open_source(model)
    if source.fingerprint != plan.model.fingerprint:
        raise InputError(
            f"{source.name} is not the model that this plan was measured on: its weights, config or tokenizer differ. "
            "Name the right one with --model, or measure and plan again."
        )
    return _build(source, plan, path)


@torch.no_grad()
def convert(model: PathLike, output: PathLike) -> Written:
    """Write the unquantized 16-bit GGUF file."""
    path, source = as_output(output, ".gguf"), open_source(model)
    with replacing(path) as partial:
        write.convert(source, partial)
    return _written(source, path)


def _measure(source: Source, files: Sequence[Path] | None, effort: Effort, seed: int) -> Profile:
    return measure_profile(source, calibration_text(source, files, effort, seed), effort, seed)


def _build(source: Source, plan: Plan, path: Path) -> Built:
    pins: Sequence[Pin] | None = None
    with replacing(path) as partial:
        while True:
            build_gguf(source, plan, partial)
            score = check_gguf(source, plan, partial)
            if plan.max_kl is None or plan.calibration is None or score.kl <= plan.max_kl:
                break
            say(f"The file measures KL {score.kl:.4g}, which is over {plan.max_kl}. Planning again.")
            profile = measure_profile(source, Windows.of(plan.calibration), plan.effort, plan.seed)
            pins = kept_choices(profile, plan) if pins is None else pins
            plan = replan(profile, plan, score.kl, pins)
    chats = bool(source.tokenizer.chat_template)
    return Built(
        **dict(_written(source, path)),
        predicted_kl=plan.predicted_kl,
        measured_kl=score.kl,
        measured_kl_error=score.kl_error,
        command=["llama-cli", "-m", str(path)] if chats else ["llama-completion", "-m", str(path), "-p", "Once"],
    )


def _written(source: Source, path: Path) -> Written:
    found = inspect_gguf(path)
    bits = 8 * sum(total.bytes for total in found.types.values())
    return Written(path=str(path), bytes=found.bytes, bits_per_weight=bits / source.parameters, types=found.types)
