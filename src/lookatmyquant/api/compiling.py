"""`compile`, and its steps that need the model. A mistyped argument is refused before torch is imported."""

from ..errors import InputError
from ..planning import Budget, Plan, Profile, load_plan, parse_pins
from .arguments import (
    PathLike,
    Paths,
    Pins,
    as_effort,
    as_output,
    as_path,
    as_resources,
    as_seed,
    calibration_files,
    model_files,
)
from .results import Built, Written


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
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Built:
    """Measure, plan, build and check: the GGUF file closest to `model` within one budget."""
    budget, pins, files = Budget.parse(size, bpw, like, max_kl), parse_pins(pin), calibration_files(calibration)
    level, seed, path = as_effort(effort), as_seed(seed), as_output(output, ".gguf", files or [])
    if files is None and budget.max_kl is not None:
        raise InputError("--max-kl needs calibration to predict KL. Drop --calibration none, or give a size.")
    resources = as_resources(device, max_memory, ray)
    from . import steps

    return steps.compile(model, path, budget, pins, files, level, seed, resources)


def measure(
    model: PathLike,
    output: PathLike | None = None,
    *,
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Profile:
    """The damage that each type does to each piece of `model`."""
    files, level, seed = calibration_files(calibration), as_effort(effort), as_seed(seed)
    path = None if output is None else as_output(output, None, [*(files or []), *model_files(model)])
    resources = as_resources(device, max_memory, ray)
    from . import steps

    profile = steps.measure(model, files, level, seed, resources)
    if path:
        profile.save(path)
    return profile


def build(
    plan: Plan | PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Built:
    """Write and check the file that `plan` describes. Give `model` if it has moved since it was measured."""
    path = as_output(output, ".gguf", [] if isinstance(plan, Plan) else [as_path(plan)])
    plan = plan if isinstance(plan, Plan) else load_plan(as_path(plan))
    resources = as_resources(device, max_memory, ray)
    from . import steps

    return steps.build(plan, path, model, resources)


def convert(model: PathLike, output: PathLike) -> Written:
    """Write the unquantized 16-bit GGUF file."""
    path = as_output(output, ".gguf")
    from . import steps

    return steps.convert(model, path)
