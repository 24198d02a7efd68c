"""A plan as it stands, beside the stock and uniform layouts that the same profile can price."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..planning import GGUF_MENU, RECIPES, Layout, Plan, Profile, Tensor, stock_bytes, stock_types
from ..planning.layout import padded
from ..planning.menus import EXACT_CACHE, is_program
from ..planning.solver import least_damage, total
from .wording import NOTHING

UNIFORM = "uniform"
SIZES = 12  # along the curve
STEPS = 2_000  # of the solver, at each of them


class File(NamedTuple):
    name: str
    types: dict[str, str]  # by the tensors of its own layout
    bytes: int
    damage: float  # of the weights alone; NaN if the profile cannot price it


@dataclass(frozen=True)
class Comparison:
    plan: Plan
    profile: Profile
    ours: File
    cache: dict[str, str]
    stock: File | None  # the plan's own recipe, or the nearest in size
    stocks: list[File]  # all that have a damage
    start: File  # of the replay: `stock` if that has a damage, or else the uniform plan

    @property
    def cache_damage(self) -> float | None:
        """None if the cache is quantized and was not measured."""
        if set(self.cache.values()) <= {EXACT_CACHE}:
            return 0
        measured = self.profile.caches
        return math.fsum(measured[name][kind] for name, kind in self.cache.items()) if measured else None

    @property
    def predicted_kl(self) -> float | None:
        return self.ours.damage + (self.cache_damage or 0) if self.profile.calibration else None

    @property
    def edited(self) -> bool:
        same_kl = math.isclose(self.predicted_kl or 0, self.plan.predicted_kl or 0, rel_tol=1e-6, abs_tol=NOTHING)
        return self.ours.bytes != self.plan.bytes or not same_kl


def bits(tensor: Tensor, kind: str) -> float:
    return 8 * tensor.bytes_as(kind) / tensor.weights


def compare(plan: Plan, profile: Profile) -> Comparison:
    layout, damages = profile.layout, profile.damages
    types = plan.chosen_types(layout)
    for name, kind in types.items():
        if kind not in damages[name]:
            raise InputError(
                f"The profile did not measure {name} as {kind}, so a report cannot price the plan. "
                f"Give it one of {', '.join(damages[name])}."
            )
    ours = File("this plan", types, layout.file_bytes(types), _damage(damages, types))
    recipes = _recipes(layout, damages, plan.like) if layout.original or not layout.native else []
    priced = [file for file in recipes if not math.isnan(file.damage)]
    nearest = min(priced or recipes, key=lambda file: abs(file.bytes - ours.bytes), default=None)
    stock = next((file for file in recipes if file.name == plan.like), nearest)
    start = stock if stock and not math.isnan(stock.damage) else uniform(profile, [ours.bytes])[0]
    return Comparison(plan, profile, ours, plan.cache_for(layout), stock, priced, start)


def uniform(profile: Profile, sizes: list[int]) -> list[File]:
    """Within each size, the plan that gives every piece the same bits per weight, to within one step of its menu."""
    layout, damages = profile.layout, profile.damages
    steps = []  # of each piece, the best type of each size
    for piece in layout.pieces:
        options = sorted(profile.options[piece.name], key=lambda option: -option.damage)
        best = {padded(option.bytes): option.program for option in options if not is_program(option.program)}
        steps += [(bits(piece, kind), piece.name, kind, size) for size, kind in best.items()]
    steps.sort(key=lambda step: step[0])
    least = {name: (kind, size) for _, name, kind, size in reversed(steps)}

    def within(ceiling: int) -> File:
        held, level = dict(least), math.inf
        used = layout.fixed_bytes + sum(size for _, size in held.values())
        for step_bits, name, kind, size in steps:
            if step_bits < level and used + size - held[name][1] <= ceiling:
                used, held[name] = used + size - held[name][1], (kind, size)
            elif size > held[name][1]:  # smaller pieces may still take this step, but not the next
                level = min(level, step_bits + 0.5)
        types = {name: kind for name, (kind, _) in held.items()}
        return File(UNIFORM, types, used, _damage(damages, types))

    return [within(size) for size in sizes]


def best_by_size(profile: Profile, size: int) -> dict[int, float]:
    """The least damage at `size` and at others around it, with no limit but the size."""
    menus, fixed = list(profile.options.values()), profile.layout.fixed_bytes
    prices = [[padded(option.bytes) for option in menu] for menu in menus]
    damages = [[option.damage for option in menu] for menu in menus]
    smallest = fixed + sum(map(min, prices))
    largest = fixed + sum(piece.weights for piece in profile.layout.pieces) * 17 // 16  # past Q8_0 come only floats
    spread = np.linspace(max(smallest, size // 2), max(size, min(largest, size * 3 // 2)), SIZES)
    sizes = sorted({size, *map(int, spread)})
    return {each: total(damages, least_damage(prices, damages, each - fixed, STEPS)) for each in sizes}


def _recipes(layout: Layout, damages: Mapping[str, Mapping[str, float]], like: str | None) -> list[File]:
    """Each different file that llama.cpp can make of types on our menu, and the plan's own in any case."""
    shapes = {tensor.name: tensor.shape for tensor in layout.stock.tensors}
    same_pieces = not layout.native and all(shapes.get(piece.name) == piece.shape for piece in layout.pieces)
    files: list[File] = []
    for name in [like, *RECIPES] if like else RECIPES:
        with suppress(InputError):  # llama.cpp cannot make it for these widths
            types = stock_types(layout.stock, name)
            usable = name == like or all(types[piece.name] in GGUF_MENU for piece in layout.stock.pieces)
            if usable and all(file.types != types for file in files):
                damage = _damage(damages, types) if same_pieces else math.nan
                files.append(File(name, types, stock_bytes(layout.stock, name, types), damage))
    return files


def _damage(damages: Mapping[str, Mapping[str, float]], types: Mapping[str, str]) -> float:
    return math.fsum(menu.get(types[name], math.nan) for name, menu in damages.items())
