"""`compile`, and its steps that need the model. A mistyped argument is refused before torch is imported."""

import os

from ..errors import InputError
from ..planning import Budget, Plan, Profile, load_plan, parse_pins
from .arguments import (
    PathLike,
    Paths,
    Pins,
    as_base,
    as_effort,
    as_gguf_output,
    as_method,
    as_output,
    as_path,
    as_resources,
    as_seed,
    calibration_files,
    model_files,
)
from .devices import or_on_the_cpu
from .results import Built, Imatrix, Written


@or_on_the_cpu
def compile(
    model: PathLike,
    output: PathLike,
    *,
    size: str | int | None = None,
    bpw: float | None = None,
    like: str | None = None,
    max_kl: float | None = None,
    pin: Pins = (),
    base: PathLike | None = None,
    split_size: str | int | None = None,
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
    rewrite: bool = False,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Built:
    """Measure, plan, build and check: the GGUF file closest to `model` within one budget."""
    budget, pins, files = Budget.parse(size, bpw, like, max_kl), parse_pins(pin), calibration_files(calibration)
    level, seed, (base, inputs) = as_effort(effort), as_seed(seed), as_base(base)
    target = as_gguf_output(output, split_size, [*inputs, *(files or [])])
    if files is None and budget.max_kl is not None:
        raise InputError("--max-kl needs calibration to predict KL. Drop --calibration none, or give a size.")
    method, resources = as_method(files, level, seed, rewrite), as_resources(device, max_memory, ray)
    from . import steps

    return steps.compile(model, base, target, budget, pins, method, resources)


@or_on_the_cpu
def measure(
    model: PathLike,
    output: PathLike | None = None,
    *,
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
    files, level, seed = calibration_files(calibration), as_effort(effort), as_seed(seed)
    base, inputs = as_base(base)
    path = None if output is None else as_output(output, None, [*inputs, *(files or []), *model_files(model)])
    importance = None if imatrix is None else as_output(imatrix, ".gguf", [*inputs, *(files or [])])
    if importance and files is None:
        raise InputError("--imatrix needs text to run. Drop --calibration none.")
    if importance and rewrite:
        raise InputError("--imatrix is for the model as it is, not a rewrite of it. Drop --rewrite.")
    method, resources = as_method(files, level, seed, rewrite), as_resources(device, max_memory, ray)
    from . import steps

    if importance:
        written = steps.imatrix(model, base, importance, files or [], level, seed, resources)
        if not path:
            return written
    profile = steps.measure(model, base, method, resources)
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
    target = as_gguf_output(output, split_size, [*own, *inputs])
    resources = as_resources(device, max_memory, ray)
    from . import steps

    return steps.build(plan, target, model, base, resources)


def convert(
    model: PathLike, output: PathLike, *, base: PathLike | None = None, split_size: str | int | None = None
) -> Written:
    """Write the unquantized 16-bit GGUF file."""
    base, inputs = as_base(base)
    target = as_gguf_output(output, split_size, inputs)
    from . import steps

    return steps.convert(model, base, target)
