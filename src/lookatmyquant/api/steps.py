"""The work of the verbs in `compiling`, once their arguments are checked. Importing this takes seconds."""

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
from ..planning import Budget, Pin, Plan, Profile, check_feasible, kept_choices, make_plan, replan
from ..progress import say
from ..text.calibration import Windows
from .arguments import PathLike
from .results import Built, Written


@torch.no_grad()
def compile(
    model: PathLike,
    path: Path,
    budget: Budget,
    pins: Sequence[Pin],
    files: list[Path] | None,
    effort: Effort,
    seed: int,
) -> Built:
    source = open_source(model)
    check_feasible(write.gguf_layout(source, possible_pieces(source)), budget, pins)
    return _build(source, make_plan(_measure(source, files, effort, seed), budget, pins), path)


@torch.no_grad()
def measure(model: PathLike, files: list[Path] | None, effort: Effort, seed: int) -> Profile:
    source = open_source(model)
    write.gguf_layout(source, possible_pieces(source))  # refuses an unsupported model before its weights are fetched
    return _measure(source, files, effort, seed)


@torch.no_grad()
def build(plan: Plan, path: Path, model: PathLike | None) -> Built:
    source = open_source(plan.model.name, plan.model.revision) if model is None else open_source(model)
    if source.fingerprint != plan.model.fingerprint:
        raise InputError(
            f"{source.name} is not the model that this plan was measured on: its weights, config or tokenizer differ. "
            "Name the right one with --model, or measure and plan again."
        )
    return _build(source, plan, path)


def convert(model: PathLike, path: Path) -> Written:
    source = open_source(model)
    with replacing(path) as partial:
        write.convert(source, partial)
        return _written(source, partial, path)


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
        written = _written(source, partial, path)
    chats = bool(source.tokenizer.chat_template)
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
