"""`plan`, which needs neither the model nor torch."""

from ..planning import Budget, Plan, Profile, load_profile, make_plan, parse_pins
from .arguments import PathLike, Pins, as_output, as_path


def plan(
    profile: Profile | PathLike,
    output: PathLike | None = None,
    *,
    size: str | int | None = None,
    bpw: float | None = None,
    like: str | None = None,
    max_kl: float | None = None,
    pin: Pins = (),
) -> Plan:
    """Choose the type of every piece that does the least damage within one budget."""
    budget, pins = Budget.parse(size, bpw, like, max_kl), parse_pins(pin)
    path = (
        None if output is None else as_output(output, None, [] if isinstance(profile, Profile) else [as_path(profile)])
    )
    result = make_plan(profile if isinstance(profile, Profile) else load_profile(as_path(profile)), budget, pins)
    if path:
        result.save(path)
    return result
