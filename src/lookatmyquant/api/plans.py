"""`plan`, which needs neither the model nor torch."""

from typing import Unpack

from ..planning import Budget, Plan, Profile, load_profile, parse_pins
from ..planning.budget import BudgetOptions
from .arguments import PathLike, Pins, as_output, as_path, as_split_size
from .parts import plan_parts


def plan(
    profile: Profile | PathLike,
    output: PathLike | None = None,
    *,
    pin: Pins = (),
    split_size: str | int | None = None,
    **options: Unpack[BudgetOptions],
) -> Plan:
    """Choose the type of every piece that does the least damage within one budget."""
    budget, pins, limit = Budget.parse(**options), parse_pins(pin), as_split_size(split_size)
    path = (
        None if output is None else as_output(output, None, [] if isinstance(profile, Profile) else [as_path(profile)])
    )
    profile = profile if isinstance(profile, Profile) else load_profile(as_path(profile))
    result = plan_parts(profile, budget, pins, limit)
    if path:
        result.save(path)
    return result
