"""The report: one page that needs no other file and no network."""

import math
from pathlib import PureWindowsPath
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..planning.menus import EXACT_CACHE
from . import charts, wording
from .comparison import UNIFORM, Comparison, best_by_size, bits, uniform
from .kinds import by_kind, layers_of, parts, sensitivity, spending
from .trades import totals, trades
from .wording import NOTHING

NEIGHBOURS = 7  # stock layouts in the table beside the curve

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"size": wording.in_bytes, "rounded": wording.rounded, "against": wording.against}


def render(seen: Comparison) -> str:
    profile, layout, ours = seen.profile, seen.profile.layout, seen.ours
    kinds, best, ordered = by_kind(layout), best_by_size(profile, ours.bytes), trades(seen)
    states, name = totals(seen, ordered), PureWindowsPath(seen.plan.model.name)  # which reads both systems' paths
    near = sorted(seen.stocks, key=lambda file: (file is not seen.stock, abs(file.bytes - ours.bytes)))[:NEIGHBOURS]
    types = _types(seen)
    return _TEMPLATES.get_template("page.html").render(
        seen=seen,
        model=name.name if name.anchor else seen.plan.model.name,
        charts=charts,
        kinds=kinds,
        layers=layers_of(kinds),
        sensitivity=sensitivity(profile, kinds),
        spending=spending(seen, kinds),
        best=best,
        above=ours.damage > 1.05 * best[ours.bytes] + NOTHING,
        even=uniform(profile, list(best)) if seen.start.name == UNIFORM else [],
        near=sorted([ours, *(near if seen.start in near else [seen.start, *near])], key=lambda file: file.bytes),
        trades=ordered,
        damages=[damage for _, damage in states],
        replay={
            "states": [(wording.in_bytes(size), wording.rounded(damage)) for size, damage in states],
            "trades": [(trade.name, trade.before, trade.after) for trade in ordered],
            "colours": (colours := dict(zip(types, charts.shades(len(types)), strict=True))),
        },
        types=types,
        colours=colours,
        parts=parts(seen, kinds),
        caches=_caches(seen),
    )


def _types(seen: Comparison) -> dict[str, float]:
    """The bits per weight of each type in the replay, in rising order. Large pieces set them, having least overhead."""
    pieces = sorted(seen.profile.layout.pieces, key=lambda piece: piece.weights)
    found = {file.types[p.name]: bits(p, file.types[p.name]) for p in pieces for file in (seen.start, seen.ours)}
    return dict(sorted(found.items(), key=lambda item: item[::-1]))


class CacheRow(NamedTuple):
    name: str
    bytes: int  # for one sequence: of the plan's context, or else of one token
    damage: float | None
    ours: bool


def _caches(seen: Comparison) -> list[CacheRow]:
    """Each type that the whole cache could take, and the plan's own choice, by size."""
    layout, measured = seen.profile.layout, seen.profile.caches
    menus, tokens = [cache.types(layout.native) for cache in layout.caches], seen.plan.context or 1
    common = [kind for first in menus[:1] for kind in first if all(kind in menu for menu in menus)]
    choices = {kind: dict.fromkeys(seen.cache, kind) for kind in common}
    if choices and seen.cache not in choices.values():
        choices["Mixed"] = seen.cache
    rows = []
    for name, types in choices.items():
        size = sum(cache.bytes_as(types[cache.name], tokens) for cache in layout.caches)
        damage = math.fsum(measured[cache][kind] for cache, kind in types.items()) if measured else None
        rows.append(CacheRow(name, size, 0 if name == EXACT_CACHE else damage, types == seen.cache))
    return sorted(rows, key=lambda row: row.bytes)
