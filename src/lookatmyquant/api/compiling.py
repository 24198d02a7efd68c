"""`compile`, and its steps that need the model. A mistyped argument is refused before torch is imported."""

import os
from typing import Unpack

from ..errors import InputError
from ..planning import Budget, Plan, Profile, load_plan, parse_pins
from ..planning.budget import BudgetOptions
from .arguments import (
    PathLike,
    Paths,
    Pins,
    Programs,
    as_base,
    as_choice,
    as_menu,
    as_method,
    as_model_output,
    as_output,
    as_path,
    as_resources,
    budget_files,
    is_native,
    method_inputs,
    model_files,
)
from .devices import or_on_the_cpu
from .results import Built, Imatrix, Written


@or_on_the_cpu
def compile(
    model: PathLike,
    output: PathLike,
    *,
    pin: Pins = (),
    program: Programs = (),
    base: PathLike | None = None,
    split_size: str | int | None = None,
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
    rewrite: bool = False,
    method: str = "curvature",
    prior: bool | PathLike = False,
    profile: PathLike | None = None,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
    **budget: Unpack[BudgetOptions],
) -> Built:
    """Measure, plan, build and check: the file closest to `model` within one budget. Its suffix picks the menu."""
    limit, pins, (base, inputs) = Budget.parse(**budget), parse_pins(pin), as_base(base)
    how = as_method(calibration, effort, seed, rewrite, method, prior, profile)
    target = as_model_output(
        output, split_size, [*inputs, *method_inputs(how), *budget_files(budget)], ".gguf", ".lamq"
    )
    if how.files is None and (limit.max_kl is not None or (limit.quantizes_cache and not how.guide)):
        raise InputError(f"{limit.text} needs calibration to predict KL. Drop --calibration none, or give a size.")
    known = how.guide if isinstance(how.guide, Profile) else None
    weighed = limit.quantizes_cache or limit.hardware
    if known and weighed and not known.caches and (known.layout.caches or not known.layout.state_bytes):
        raise InputError(f"{limit.text} weighs the cache, which {how.profile} did not measure. Give --prior instead.")
    menu = as_menu(is_native(target.path), program, pins, base, rewrite)
    resources = as_resources(device, max_memory, ray)
    from . import steps

    return steps.compile(model, base, target, limit, pins, menu, how, resources)


@or_on_the_cpu
def measure(
    model: PathLike,
    output: PathLike | None = None,
    *,
    menu: str = "gguf",
    program: Programs = (),
    method: str = "curvature",
    prior: bool | PathLike = False,
    imatrix: PathLike | None = None,
    base: PathLike | None = None,
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
    rewrite: bool = False,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Profile | Imatrix:
    """The damage that each type does to each piece of `model`. Given `imatrix` and no `output`, only that is made."""
    how, (base, inputs) = as_method(calibration, effort, seed, rewrite, method, prior), as_base(base)
    codes = as_menu(as_choice(menu, ("gguf", "native"), "a menu") == "native", program, (), base, rewrite)
    files, inputs = how.files, [*inputs, *method_inputs(how)]
    path = None if output is None else as_output(output, None, [*inputs, *model_files(model)])
    importance = None if imatrix is None else as_output(imatrix, ".gguf", inputs)
    if importance and files is None:
        raise InputError("--imatrix needs text to run. Drop --calibration none.")
    if importance and rewrite:
        raise InputError("--imatrix is for the model as it is, not a rewrite of it. Drop --rewrite.")
    resources = as_resources(device, max_memory, ray)
    from . import steps

    if importance:
        written = steps.imatrix(model, base, importance, files or [], how.effort, how.seed, resources)
        if not path:
            return written
    profile = steps.measure(model, base, codes, how, resources)
    if path:
        profile.save(path)
    return profile


@or_on_the_cpu
def build(
    plan: Plan | PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    base: PathLike | None = None,
    split_size: str | int | None = None,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Built:
    """Write and check the file that `plan` describes. Give `model` or `base` if it has moved since it was measured."""
    own = [] if isinstance(plan, Plan) else [as_path(plan)]
    plan = plan if isinstance(plan, Plan) else load_plan(as_path(plan))
    if base is None and plan.model.base and not os.path.exists(base := plan.model.base.path):  # noqa: PTH110
        raise InputError(f"The plan's base, {base}, is no longer there. Say where it is with --base.")
    base, inputs = as_base(base)
    as_menu(plan.native, plan.programs, (), base, bool(plan.rewrite))
    target = as_model_output(output, split_size, [*own, *inputs], ".lamq" if plan.native else ".gguf")
    resources = as_resources(device, max_memory, ray)
    from . import steps

    return steps.build(plan, target, model, base, resources)


def convert(
    model: PathLike, output: PathLike, *, base: PathLike | None = None, split_size: str | int | None = None
) -> Written:
    """Write the unquantized 16-bit GGUF file."""
    base, inputs = as_base(base)
    target = as_model_output(output, split_size, inputs, ".gguf")
    from . import steps

    return steps.convert(model, base, target)
