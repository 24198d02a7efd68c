"""From a profile and a budget to a plan."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..errors import InputError
from .budget import Budget, rounded_up
from .caches import ROTATED
from .layout import Layout, Tensor, fitting_types
from .limits import WHOLE_CACHE, Menus, limits_of, max_price, named, price_of, price_on, solved
from .memory.fitting import Fitting
from .memory.serving import Serving
from .menus import EXACT_CACHE, decode_ops
from .pins import Pin, parse_pins, pinned_types
from .plan import Plan
from .profile import Profile
from .recipes.tiers import allowed, check_tier, tier_recipe
from .solver import least_price
from .targets import DISK

SAFETY = 0.95  # aim a little lower after a miss, since each try costs a whole build
HEADER_SLACK = 1024  # a model that has moved may have a longer name


def check_feasible(layout: Layout, budget: Budget, pins: Sequence[Pin] = (), cached: bool = True) -> None:
    """Refuse, with no measuring, pins and budgets that no plan could meet. `cached`: the caches will be weighed."""
    pieces = {piece.name: dict.fromkeys(fitting_types(piece), 0.0) for piece in layout.pieces}
    caches = {cache.name: dict.fromkeys(cache.types(layout.native), 0.0) for cache in layout.caches if cached}
    menus = _menus(layout, pieces, caches, budget, pins)
    if budget.hardware:
        Fitting(layout, menus, budget).placed()
    elif budget.max_kl is None:
        _within_budget(layout, menus, budget, bool(pins))


def smallest_types(layout: Layout, pins: Sequence[Pin]) -> dict[str, str]:
    smallest = {piece.name: min(fitting_types(piece), key=piece.bytes_as) for piece in layout.pieces}
    return smallest | pinned_types(layout, pins)


def make_plan(profile: Profile, budget: Budget, pins: Sequence[Pin] = ()) -> Plan:
    layout = profile.layout
    if budget.quantizes_cache and layout.caches and not profile.caches:
        raise InputError(f"{budget.text} weighs the cache here, which takes text. Measure with calibration.")
    menus = _menus(layout, profile.damages, profile.caches, budget, pins)
    flags: tuple[str, ...] = ()
    memory: dict[str, int] = {}
    if budget.hardware:
        types, flags, memory = Fitting(layout, menus, budget).best()
    elif budget.max_kl is None:
        types = _within_budget(layout, menus, budget, bool(pins))
    else:
        types = _within_kl(profile, menus, budget, bool(pins))
    if budget.quantizes_cache and WHOLE_CACHE in types:
        flags = Serving(budget.target.context, budget.target.batch, types[WHOLE_CACHE]).cache_flags()
    pieces = {piece.name: types[piece.name] for piece in layout.pieces}
    cache = {cache.name: types.get(cache.name) or types.get(WHOLE_CACHE, EXACT_CACHE) for cache in layout.caches}
    priced = max_price(layout, budget) is not None or (budget.max_kl and budget.target != DISK)
    return Plan(
        model=profile.model,
        budget=budget.text,
        like=tier_recipe(budget.tier) if budget.tier else budget.like,
        max_kl=budget.max_kl,
        pins=tuple(map(str, pins)),
        max_bytes=layout.file_bytes(pieces) + HEADER_SLACK if memory else budget.max_bytes(layout),
        bytes=layout.file_bytes(pieces),
        predicted_kl=math.fsum(menus[name][kind] for name, kind in types.items()) if profile.calibration else None,
        guessed=bool(profile.guessed),
        target=None if budget.target == DISK else budget.target,
        price=price_of(layout, budget.target, pieces, cache) if priced else None,
        effort=profile.effort,
        seed=profile.seed,
        native=layout.native,
        pieces=pieces,
        cache=cache if budget.quantizes_cache or memory else {},
        flags=flags,
        memory=memory,
        calibration=profile.calibration,
        rewrite=profile.rewrite,
        measured=profile.packed(),
    )


def replan(profile: Profile, plan: Plan, measured_kl: float, pins: Sequence[Pin]) -> Plan:
    """A plan for the same `max_kl`, after the file built from `plan` measured above it."""
    assert plan.max_kl is not None
    budget, damages = _budget(plan), profile.damages
    predicted = math.fsum(damages[name].get(kind, 0) for name, kind in plan.types_for(profile.layout).items())
    least = math.fsum(min(menu.values()) for menu in _menus(profile.layout, damages, {}, budget, pins).values())
    if predicted <= least:
        raise InputError(
            f"The closest file possible measures KL {rounded_up(measured_kl, 1)}, which is over {plan.max_kl}. "
            "Give a larger --max-kl, or drop pins and edits."
        )
    aim = max(least, predicted * SAFETY * plan.max_kl / measured_kl, math.ulp(0))
    tighter = make_plan(profile, replace(budget, max_kl=aim), pins)
    return tighter.model_copy(update={"max_kl": plan.max_kl, "max_bytes": plan.max_bytes, "cache": plan.cache})


def kept_choices(profile: Profile, plan: Plan) -> tuple[Pin, ...]:
    """A `max_kl` plan's pins, and each edit made to it as one more."""
    pins = parse_pins(plan.pins)
    budget = replace(Budget.of(plan.budget), target=plan.target or DISK)  # `max_kl` itself may have been edited
    made, types = make_plan(profile, budget, pins).pieces, plan.types_for(profile.layout)
    chosen = pinned_types(profile.layout, pins)
    return tuple(Pin(name, kind) for name, kind in types.items() if name in chosen or kind != made[name])


def _budget(plan: Plan) -> Budget:
    return Budget(plan.budget, max_kl=plan.max_kl, target=plan.target or DISK)


def _menus(layout: Layout, pieces: Menus, caches: Menus, budget: Budget, pins: Sequence[Pin]) -> Menus:
    """What the pins and the budget leave to choose from."""
    if budget.tier:
        check_tier(layout, budget.tier)
    if layout.native and budget.target.timed:
        raise InputError("The target holds llama.cpp's times, and it does not run native files. Write a .gguf file.")
    pinned = pinned_types(layout, pins)

    def menu(piece: Tensor) -> dict[str, float]:
        measured, pin = pieces[piece.name], pinned.get(piece.name)
        if pin and pin not in measured:
            raise InputError(
                f"The profile did not measure {piece.name} as {pin}. Pin it to one of {', '.join(measured)}."
            )
        kinds = [
            k for k in measured if pin in (None, k) and (not budget.tier or allowed(layout, budget.tier, piece, k))
        ]
        if not kinds:
            raise InputError(f"{budget.text} does not allow {piece.name} as {pin}. Drop the pin, or give --like.")
        if not (kinds := [kind for kind in kinds if budget.target.knows(kind)]):
            raise InputError(
                f"The target did not time {pin or 'any type that is open'} for {piece.name}. "
                "Run `lamq bench` with more --types."
            )
        if budget.hardware or budget.as_fast_as:  # spare room is no reason to double a 16-bit weight
            kinds = [kind for kind in kinds if kind != "F32"] or kinds
        # The solver keeps the first of equals, so a tie goes to the option that decodes fastest.
        return {kind: measured[kind] for kind in sorted(kinds, key=lambda k: (piece.bytes_as(k), decode_ops(k)))}

    if not (caches and (budget.quantizes_cache or budget.hardware)):
        caches = {cache.name: {EXACT_CACHE: 0} for cache in layout.caches}
    if caches and not layout.native:
        common = [kind for kind in layout.caches[0].types(False) if all(kind in menu for menu in caches.values())]
        if any(cache.width % ROTATED for cache in layout.caches):  # the damage was measured with a rotation
            common = [kind for kind in common if kind != "Q4_0"]
        caches = {WHOLE_CACHE: {kind: math.fsum(menu[kind] for menu in caches.values()) for kind in common}}
    return {**{piece.name: menu(piece) for piece in layout.pieces}, **caches}


def _within_budget(layout: Layout, menus: Menus, budget: Budget, pinned: bool) -> dict[str, str]:
    smallest = layout.file_bytes({piece.name: next(iter(menus[piece.name])) for piece in layout.pieces})
    _check_room(layout, budget, smallest, pinned)
    limits = limits_of(layout, menus, budget, smallest)
    if (types := solved(menus, limits)) is None:
        raise InputError(f"No plan{' with these pins' * pinned} keeps within {limits[-1].what}. Give another budget.")
    return types


def _within_kl(profile: Profile, menus: Menus, budget: Budget, pinned: bool) -> dict[str, str]:
    assert budget.max_kl is not None
    if profile.calibration is None:
        raise InputError(
            "--max-kl needs a predicted KL, and this profile was measured with --calibration none. "
            "Measure with calibration, or give --size, --bpw or --like."
        )
    damages, price = [list(menu.values()) for menu in menus.values()], price_on(budget.target, profile.layout)
    if (least := math.fsum(map(min, damages))) > budget.max_kl:
        reachable = rounded_up(least, 1)
        raise InputError(
            f"The least predicted KL{' with these pins' * pinned} is {reachable}, "
            f"which is over {budget.max_kl}. Give --max-kl {reachable} or more."
        )
    prices = [[price(name, kind) for kind in menu] for name, menu in menus.items()]
    return named(menus, least_price(prices, damages, budget.max_kl))


def _check_room(layout: Layout, budget: Budget, smallest: int, pinned: bool) -> None:
    max_bytes = budget.max_bytes(layout)
    if max_bytes is None or max_bytes >= smallest:
        return
    way_out = f"--size {rounded_up(smallest, 10**6)}MB"
    if budget.bpw is not None:
        way_out = f"--bpw {rounded_up(8 * (smallest - layout.header_bytes), layout.parameters)}"
    raise InputError(
        f"The smallest possible file{' with these pins' * pinned} is {smallest:,} bytes, "
        f"and {budget.text} allows {max_bytes:,}. Give {way_out} or more."
    )
