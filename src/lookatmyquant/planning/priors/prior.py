"""Damages guessed from shapes alone: a piece's sensitivity, by its class and depth, times a type's error."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ..layout import Layout
from ..menus import NATIVE_CACHES, NATIVE_CODES, TRELLISES, bits_of
from ..profile import Profile
from ..stored import Stored, load
from ..values import Value
from .places import HEAD, KNOTS, LOOKUP, TIED, Part, Place, Reader, places

SHIPPED = Path(__file__).with_name("prior.json")
MAX_FILE_BYTES = 2**20
COMMON_ROWS = 128  # a table's most used rows matter about equally
EVENLY = 0.1  # the share of a table's damage that falls on all rows alike, since no text foresees every use

# A class that a prior never saw is the sum of those that do the same work. Its size makes no difference: the same
# relative error in a larger matrix changes the layer's output no more.
STAND_INS: dict[str, dict[str, float]] = {
    "attn_qkv": {"attn_q": 1, "attn_k": 1, "attn_v": 1},
    "attn_q": {"attn_qkv": 0.2},
    "attn_k": {"attn_qkv": 0.2},
    "attn_v": {"attn_qkv": 0.6},
    "ffn_gate_up": {"ffn_gate": 1, "ffn_up": 1},
    "ffn_gate": {"ffn_gate_up": 0.4},
    "ffn_up": {"ffn_gate_up": 0.6},
    **{name: {"attn_q": 1} for name in ("attn_q_a", "attn_q_b")},
    **{name: {"attn_k": 1, "attn_v": 1} for name in ("attn_kv_a_mqa", "attn_kv_b")},
    "ssm_in": {"attn_qkv": 1},
    "ssm_out": {"attn_output": 1},
    "keys": {"attn_k": 30},
    "values": {"attn_v": 1.5},
    TIED: {HEAD: 1, LOOKUP: 1},
    HEAD: {TIED: 5 / 6},
    LOOKUP: {TIED: 1 / 6},
    f"per_layer_{LOOKUP}": {LOOKUP: 1},
}

Factor = Annotated[float, Field(ge=0, le=1e9)]
Power = Annotated[float, Field(ge=0, le=4)]


class Weighing(Value):
    """What measuring usually finds at one sort of stage."""

    damping: Annotated[float, Field(gt=0, le=1e9)]  # with one token for each column
    emphasis: Annotated[tuple[Annotated[float, Field(ge=-20, le=20)], ...], Field(min_length=2)]  # see `stretched`


class Prior(Stored):
    kind: Literal["prior"] = "prior"
    models: tuple[str, ...]  # that it was fitted to
    level: Factor  # the sensitivities of all the layers' pieces together
    # Shares of that: by depth, for a layer that stands for all; or for a table as large as the layers.
    classes: dict[str, Annotated[tuple[Factor, ...], Field(min_length=KNOTS, max_length=KNOTS)]]
    tables: dict[str, Factor]
    size_power: Power  # a table's sensitivity grows with its size, to this power
    rank_power: Power  # and a row's falls with its rank, to this one
    errors: dict[Part, dict[str, Factor]]  # by type, in place of `usual_error`
    weighings: dict[Reader, Weighing]
    lookup: Factor  # see `Calibration`

    def damages(self, layout: Layout, menus: Mapping[str, Iterable[str]], ranked: bool) -> dict[str, dict[str, float]]:
        """Of each piece in `menus`, and of every cache. Buckets are `ranked` if they hold rows by their use."""
        found = places(layout)
        menus = {**menus, **{cache.name: cache.types(layout.native) for cache in layout.caches}}
        shares = part_shares(found, self.rank_power * ranked)
        sensitivities = {name: shares[name] * self._sensitivity(found[name]) for name in menus}
        return {n: {kind: sensitivities[n] * self._error(found[n].part, kind) for kind in menus[n]} for n in menus}

    def applied(self, profile: Profile, name: str) -> Profile:
        """With this prior's damages in place of its own."""
        damages = self.damages(profile.layout, profile.damages, ranked=profile.calibration is not None)
        options = {
            piece: tuple(option.model_copy(update={"damage": damages[piece][option.program]}) for option in menu)
            for piece, menu in profile.options.items()
        }
        caches = {cache.name: damages[cache.name] for cache in profile.layout.caches}
        return profile.model_copy(update={"options": options, "caches": caches, "guessed": name})

    def unseen(self, layout: Layout) -> list[str]:
        """The layout's classes of piece that it was not fitted to."""
        kinds = {place.kind for place in places(layout).values() if place.part != "caches"}
        return sorted(kinds - self.classes.keys() - self.tables.keys())

    def _sensitivity(self, place: Place) -> float:
        if place.part == "tables":
            known = _standing_in(place.kind, self.tables)
            return self.level * (1 if known is None else known) * place.size**self.size_power
        by_class = {kind: float(place.depth @ curve) for kind, curve in self.classes.items()}
        known = by_class.get(place.kind) or _standing_in(re.sub("_exps$|_shexp$", "", place.kind), by_class)
        return self.level * (median(by_class.values() or [1]) if known is None else known)

    def _error(self, part: Part, kind: str) -> float:
        parts: list[Part] = [part, "layers"] if part == "tables" else [part]  # a profile has too few tables to go by
        return fmean([self.errors[p][kind] for p in parts if kind in self.errors.get(p, {})] or [usual_error(kind)])


def _standing_in(kind: str, known: Mapping[str, float], tried: frozenset[str] = frozenset()) -> float | None:
    if kind in known or kind in tried or kind not in STAND_INS:
        return known.get(kind)
    parts = [(share, _standing_in(other, known, tried | {kind})) for other, share in STAND_INS[kind].items()]
    return None if any(x is None for _, x in parts) else sum(share * (x or 0) for share, x in parts)


def usual_error(kind: str) -> float:
    """Squared, on Gaussian weights. F16 counts as exact, so that no plan spends twice its bytes for nothing."""
    if kind in ("F16", "F32"):
        return 0
    if bits := NATIVE_CODES.get(kind) or NATIVE_CACHES.get(kind):
        return (1.15 if kind in TRELLISES else 2.4) * 4.0**-bits
    return 3e-6 if kind == "BF16" else 3.8 * 4 ** -bits_of(kind)


def part_shares(found: Mapping[str, Place], rank_power: float) -> dict[str, float]:
    """How a table's damage falls among its buckets, and a stack's among its groups, whose use only measuring finds."""
    masses, totals = {}, defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for name, place in found.items():
        ranks = place.start + np.arange(place.rows)
        masses[name] = np.array([by_rank(ranks, rank_power * (place.part == "tables")).sum(), place.rows])
        totals[place.whole] += masses[name]
    return {name: float(mass / totals[found[name].whole] @ (1 - EVENLY, EVENLY)) for name, mass in masses.items()}


def by_rank(ranks: np.ndarray, power: float = 1) -> np.ndarray:
    """Zipf's law."""
    return (ranks + float(COMMON_ROWS)) ** -power


def by_position(emphasis: np.ndarray) -> np.ndarray:
    """The mean over the windows, of shares that are given as logarithms."""
    return np.log(np.exp(emphasis.astype(float)).mean(0))


def stretched(curve: Iterable[float], length: int) -> np.ndarray:
    """A figure for the first position and some for evenly spaced later ones, as one for each of `length`."""
    first, *later = curve
    return np.array([first, *np.interp(np.linspace(0, 1, length - 1), np.linspace(0, 1, len(later)), later)])


def load_prior(path: Path) -> Prior:
    return load(Prior, path, MAX_FILE_BYTES)
