"""From a profile and a budget to a plan."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal

from ..errors import InputError
from .budget import Budget
from .layout import Layout, fitting_types, padded
from .pins import Pin, parse_pins, pinned_types
from .plan import Plan
from .profile import Option, Profile
from .solver import least_damage, least_price, total

SAFETY = 0.95  # aim a little lower after a miss, since each try costs a whole build


def check_feasible(layout: Layout, budget: Budget, pins: Sequence[Pin] = ()) -> None:
    """Refuse, with no measuring, pins and budgets that no plan could meet."""
    _check_room(layout, budget, layout.file_bytes(smallest_types(layout, pins)), bool(pins))


def smallest_types(layout: Layout, pins: Sequence[Pin]) -> dict[str, str]:
    smallest = {piece.name: min(fitting_types(piece), key=piece.bytes_as) for piece in layout.pieces}
    return smallest | pinned_types(layout, pins)


def make_plan(profile: Profile, budget: Budget, pins: Sequence[Pin] = ()) -> Plan:
    layout = profile.layout
    pinned = pinned_types(layout, pins)
    menus = {piece.name: _menu(profile, piece.name, pinned.get(piece.name)) for piece in layout.pieces}
    prices = [[padded(option.bytes) for option in menu] for menu in menus.values()]
    damages = [[option.damage for option in menu] for menu in menus.values()]
    max_bytes = budget.max_bytes(layout)
    if max_bytes is not None:
        smallest = layout.fixed_bytes + sum(map(min, prices))
        _check_room(layout, budget, smallest, bool(pinned))
        # A stock file from another converter may describe itself in fewer bytes, so stay a little below ours.
        margin = min(1024, max_bytes // 10_000, max_bytes - smallest) if budget.like else 0
        choice = least_damage(prices, damages, max_bytes - margin - layout.fixed_bytes)
    else:
        assert budget.max_kl is not None
        _check_reachable(profile, budget.max_kl, math.fsum(map(min, damages)), bool(pinned))
        choice = least_price(prices, damages, budget.max_kl)
    pieces = {name: menus[name][option].program for name, option in zip(menus, choice, strict=True)}
    return Plan(
        model=profile.model,
        budget=budget.text,
        like=budget.like,
        max_kl=budget.max_kl,
        pins=tuple(map(str, pins)),
        max_bytes=max_bytes,
        bytes=layout.file_bytes(pieces),
        predicted_kl=None if profile.calibration is None else total(damages, choice),
        effort=profile.effort,
        seed=profile.seed,
        pieces=pieces,
        calibration=profile.calibration,
        rewrite=profile.rewrite,
    )


def replan(profile: Profile, plan: Plan, measured_kl: float, pins: Sequence[Pin]) -> Plan:
    """A plan for the same `max_kl`, after the file built from `plan` measured above it."""
    assert plan.max_kl is not None
    damages = {name: {option.program: option.damage for option in options} for name, options in profile.options.items()}
    predicted = math.fsum(damages[name].get(kind, 0) for name, kind in plan.types_for(profile.layout).items())
    least = math.fsum(
        min(option.damage for option in _menu(profile, name, pin))
        for name, pin in (dict.fromkeys(damages) | pinned_types(profile.layout, pins)).items()
    )
    if predicted <= least:
        raise InputError(
            f"The closest file possible measures KL {_rounded_up(measured_kl, 1)}, which is over {plan.max_kl}. "
            "Give a larger --max-kl, or drop pins and edits."
        )
    target = max(least, predicted * SAFETY * plan.max_kl / measured_kl, math.ulp(0))
    tighter = make_plan(profile, Budget(plan.budget, max_kl=target), pins)
    return tighter.model_copy(update={"max_kl": plan.max_kl, "max_bytes": plan.max_bytes})


def kept_choices(profile: Profile, plan: Plan) -> tuple[Pin, ...]:
    """A `max_kl` plan's pins, and each edit made to it as one more."""
    pins = parse_pins(plan.pins)
    made = make_plan(profile, Budget.of(plan.budget), pins).pieces  # `max_kl` itself may have been edited
    types = plan.types_for(profile.layout)
    chosen = pinned_types(profile.layout, pins)
    return tuple(Pin(name, kind) for name, kind in types.items() if name in chosen or kind != made[name])


def _menu(profile: Profile, name: str, pin: str | None) -> list[Option]:
    options = profile.options[name]
    menu = [option for option in options if pin in (None, option.program)]
    if not menu:
        measured = ", ".join(option.program for option in options)
        raise InputError(f"The profile did not measure {name} as {pin}. Pin it to one of {measured}.")
    # The solver keeps the first of equals, so a tie goes to the option that decodes fastest.
    return sorted(menu, key=lambda option: (option.bytes, option.decode_ops))


def _check_room(layout: Layout, budget: Budget, smallest: int, pinned: bool) -> None:
    max_bytes = budget.max_bytes(layout)
    if max_bytes is None or max_bytes >= smallest:
        return
    way_out = f"--size {_rounded_up(smallest, 10**6)}MB"
    if budget.bpw is not None:
        way_out = f"--bpw {_rounded_up(8 * (smallest - layout.header_bytes), layout.parameters)}"
    raise InputError(
        f"The smallest possible file{' with these pins' if pinned else ''} is {smallest:,} bytes, "
        f"and {budget.text} allows {max_bytes:,}. Give {way_out} or more."
    )


def _check_reachable(profile: Profile, max_kl: float, least: float, pinned: bool) -> None:
    if profile.calibration is None:
        raise InputError(
            "--max-kl needs a predicted KL, and this profile was measured with --calibration none. "
            "Measure with calibration, or give --size, --bpw or --like."
        )
    if least > max_kl:
        reachable = _rounded_up(least, 1)
        raise InputError(
            f"The least predicted KL{' with these pins' if pinned else ''} is {reachable}, "
            f"which is over {max_kl}. Give --max-kl {reachable} or more."
        )


def _rounded_up(numerator: float, denominator: int) -> str:
    """The ratio to four figures, never below its true value, so that it works when pasted back."""
    context = Context(prec=4, rounding=ROUND_CEILING)
    return f"{context.divide(Decimal(str(numerator)), denominator):f}"
