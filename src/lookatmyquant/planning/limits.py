"""Each budget as limits on the one knapsack."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..errors import InputError
from .budget import Budget
from .layout import Layout
from .menus import EXACT_CACHE
from .recipes.stock import RECIPES, stock_types
from .recipes.tiers import TIERS, body
from .solver import least_damage_within
from .targets import DISK, TARGETS, Target

WHOLE_CACHE = "cache"  # llama.cpp gives all layers one type, so for GGUF the cache is one piece

Menus = Mapping[str, Mapping[str, float]]  # the damage of each type, by piece or cache
Price = Callable[[str, str], int]  # of a piece or a cache, by its name, in a type


class Limit(NamedTuple):
    price: Price
    most: int
    what: str  # ends "No plan keeps within ..."


def solved(menus: Menus, limits: Sequence[Limit]) -> dict[str, str] | None:
    """The types of least damage within every limit, if there are any."""
    prices = [([[limit.price(name, kind) for kind in menus[name]] for name in menus], limit.most) for limit in limits]
    choice = least_damage_within(prices, [list(menu.values()) for menu in menus.values()])
    return None if choice is None else named(menus, choice)


def named(menus: Menus, choice: Sequence[int]) -> dict[str, str]:
    return {name: list(menu)[option] for (name, menu), option in zip(menus.items(), choice, strict=True)}


def limits_of(layout: Layout, menus: Menus, budget: Budget, smallest: int) -> list[Limit]:
    """The first is met exactly, and the others as nearly as the solver can. `smallest` is the least possible file."""
    limits, max_bytes = [], budget.max_bytes(layout)
    if max_bytes is not None:
        # A stock file from another converter may describe itself in fewer bytes, so stay a little below ours.
        stock = budget.like or budget.tier not in (None, "Q8_0")  # that rung has no slack to give up
        margin = min(1024, max_bytes // 10_000, max_bytes - smallest) if stock else 0
        limits.append(Limit(price_on(DISK, layout), 8 * (max_bytes - margin - layout.fixed_bytes), budget.text))
    if (most := max_price(layout, budget)) is not None:
        most -= budget.target.fixed_price(layout)
        limits.append(Limit(price_on(budget.target, layout), most, f"the price of {budget.text} on this target"))
    if budget.as_fast_as:
        limits.append(_speed(layout, menus, budget.as_fast_as, budget.target))
    if budget.tier:
        limits.append(_share(layout, budget.tier))
    return limits


def max_price(layout: Layout, budget: Budget) -> int | None:
    """In bits for one step of the target's batch, if the budget sets it."""
    size = budget.max_bytes(layout)
    bits = budget.bpw or (size and 8 * (size - layout.header_bytes) / layout.parameters)
    if budget.target == DISK or not bits:
        return None
    if budget.target.context and not (layout.caches or layout.state_bytes):
        raise InputError(
            "This target prices the cache, and the profile does not describe one: it is from before 0.3.0, or the "
            "model has attention code of its own. Measure again if it is old, or give a target whose context is 0."
        )
    return budget.target.uniform_price(layout, bits)


def price_on(target: Target, layout: Layout) -> Price:
    pieces, caches = {piece.name: piece for piece in layout.pieces}, {cache.name: cache for cache in layout.caches}

    def price(name: str, kind: str) -> int:
        if name in pieces:
            return target.price(pieces[name], kind)
        some = layout.caches if name == WHOLE_CACHE else [caches[name]]
        return sum(8 * target.batch * cache.bytes_as(kind, target.context) for cache in some)

    return price


def price_of(layout: Layout, target: Target, pieces: Mapping[str, str], cache: Mapping[str, str]) -> float:
    """The bits that one token of one sequence costs."""
    price, caches = price_on(target, layout), {each.name: EXACT_CACHE for each in layout.caches}
    chosen = sum(price(name, kind) for name, kind in {**pieces, **caches, **cache}.items())
    return (chosen + target.fixed_price(layout)) / target.batch


def _speed(layout: Layout, menus: Menus, recipe: str, target: Target) -> Limit:
    target, pieces = TARGETS["compute"] if target == DISK else target, {piece.name: piece for piece in layout.pieces}
    sparse = any(re.match(r"output\.|.*_(exps|token_embd)\.", piece.name) for piece in layout.stock.pieces)
    if sparse and not any(piece.idle for piece in layout.stock.pieces):
        raise InputError("The profile does not say which weights a token reads. Measure again, or give --like.")

    def time(name: str) -> int:
        stock = stock_types(layout.stock, name)
        if untimed := sorted(kind for kind in {stock[p.name] for p in layout.stock.pieces} if not target.knows(kind)):
            raise InputError(
                f"{name} holds {' and '.join(untimed)}, which the target did not time. "
                "Name another recipe, or run `lamq bench` with more --types."
            )
        return sum(target.time(piece, stock[piece.name]) for piece in layout.stock.pieces)

    least = sum(min(target.time(piece, kind) for kind in menus[name]) for name, piece in pieces.items())
    if (most := time(recipe)) < least:
        times = {}
        for name in RECIPES:
            with suppress(InputError):
                times[name] = time(name)
        slower = min((name for name in times if times[name] >= least), key=times.__getitem__, default=None)
        way_out = f"--as-fast-as {slower}" if slower else "another budget"
        raise InputError(f"No plan for this model decodes as fast as {recipe}. Give {way_out}.")
    return Limit(lambda name, kind: target.time(pieces[name], kind) if name in pieces else 0, most, f"{recipe}'s time")


def _share(layout: Layout, tier: str) -> Limit:
    (named, percent), weights = TIERS[tier], {piece.name: piece.weights for piece in body(layout)}
    most = sum(weights.values()) * (100 - percent) // 100
    what = f"{tier}'s size with {percent}% of the layers' weights as {named}"
    return Limit(lambda name, kind: weights.get(name, 0) * (kind != named), most, what)
