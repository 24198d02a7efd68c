"""Fitting a prior. Every figure is a mean within each profile, then over the profiles, so each counts the same."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from ...errors import InputError
from ..menus import FLOATS, is_program
from ..profile import Profile
from ..stored import first_fault
from .places import Place, places
from .prior import Prior, by_position, part_shares, usual_error

REFERENCES = ("Q4_0", "LM4", "KV4")  # a piece's sensitivity is its damage as one of these, over that type's error
SPANS = 8  # of a window, that emphasis is averaged over
SIZE_POWER, RANK_POWER = 0.5, 1.5  # until profiles show otherwise

Key = TypeVar("Key", bound=Hashable)
Figure = tuple[Key, Any, Any]  # with a value and its weight, which may be arrays


class Seen:
    """One profile, in a prior's terms."""

    def __init__(self, profile: Profile) -> None:
        assert profile.calibration
        self.profile, self.calibration, self.places = profile, profile.calibration, places(profile.layout)
        self.damages = profile.damages | profile.caches
        self.sensitivities = {
            name: menu[kind] / usual_error(kind)
            for name, menu in self.damages.items()
            for kind in REFERENCES
            if menu.get(kind)
        }
        self.level = sum(value for name, value in self.sensitivities.items() if self.places[name].part == "layers")
        if not self.level:
            raise InputError(
                f"The profile of {profile.model.name} has no layer matrix that a type of four bits fits. Leave it out."
            )

    def wholes(self, *parts: str) -> list[tuple[Place, float]]:
        """Each parameter or cache of these parts, with its sensitivity as a share of the layers'."""
        shares: dict[str, float] = defaultdict(float)
        for name, value in self.sensitivities.items():
            shares[self.places[name].whole] += value / self.level
        wholes = {place.whole: place for place in self.places.values() if place.part in parts}
        return [(place, shares[whole]) for whole, place in wholes.items() if whole in shares]

    def errors(self) -> Iterable[Figure[tuple[str, str]]]:
        for name, value in self.sensitivities.items():
            for kind, damage in self.damages[name].items():
                if kind not in FLOATS and not is_program(kind):  # a float's error depends on the checkpoint's type
                    yield (self.places[name].part, kind), damage / value, value

    def stages(self) -> Iterable[tuple[str, float, np.ndarray]]:
        """The sort of each, its damping with one token for each column, and its emphasis by position."""
        calibration = self.calibration
        for piece in self.profile.layout.pieces:
            stage = next(iter(piece.sources), "")
            emphasis = next((x for kind, x in calibration.emphasis.items() if fnmatchcase(stage, kind)), None)
            if stage in calibration.damping and emphasis is not None and emphasis.shape[1] > SPANS:
                first, *later = by_position(emphasis)
                curve = np.array([first, *(span.mean() for span in np.array_split(later, SPANS))])
                damping = calibration.damping[stage] * (calibration.fit.size / piece.shape[-1]) ** 0.5
                yield self.places[piece.name].reader, damping, curve

    def rank_power(self) -> float | None:
        """That whose shares are nearest to those of the buckets, if there are any."""
        buckets = {name: place for name, place in self.places.items() if place.part == "tables" and "#" in name}
        if len({place.start for place in buckets.values()}) < 2:
            return None
        seen = np.array([self.sensitivities.get(name, 0) for name in buckets])
        powers = np.linspace(0, 2, 41).tolist()
        return max(powers, key=lambda power: seen @ np.log([*part_shares(buckets, power).values()]))


def fit_prior(profiles: Sequence[Profile]) -> Prior:
    seen = list(map(Seen, profiles))
    tables = [each.wholes("tables") for each in seen]
    size_power = _size_power([table for some in tables for table in some])
    stages = [list(each.stages()) for each in seen]
    dampings = _means([(reader, damping, 1) for reader, damping, _ in some] for some in stages)
    emphases = _means([(reader, curve, 1) for reader, _, curve in some] for some in stages)
    errors: dict[Any, dict[str, float]] = defaultdict(dict)
    for (part, kind), error in _means(each.errors() for each in seen).items():
        errors[part][kind] = error
    # Where a class is at no layer near a point, the point gets the class's mean.
    curves = ([(p.kind, x / p.depth.sum(), p.depth + 1e-9) for p, x in s.wholes("layers", "caches")] for s in seen)
    fields = {
        "level": np.exp(np.log([each.level for each in seen]).mean()),
        "classes": _means(curves),
        "tables": _means([(place.kind, x / place.size**size_power, 1) for place, x in some] for some in tables),
        "size_power": size_power,
        "rank_power": np.mean([power for each in seen if (power := each.rank_power()) is not None] or RANK_POWER),
        "errors": errors,
        "weighings": {reader: {"damping": dampings[reader], "emphasis": emphases[reader]} for reader in dampings},
        "lookup": np.mean([s.calibration.lookup for s in seen if s.calibration.lookup] or 0),
    }
    names = (model.name if model.revision else Path(model.name).name for model in (each.model for each in profiles))
    try:
        return Prior(models=tuple(dict.fromkeys(names)), **_rounded(fields))
    except ValidationError as error:
        raise InputError(f"These profiles give no usable prior: {first_fault(error)}. Measure them again.") from error


def _means(by_profile: Iterable[Iterable[Figure[Key]]]) -> dict[Key, Any]:
    """Arithmetic ones, since a plan adds damages up."""
    means = defaultdict(list)
    for figures in by_profile:
        sums: dict[Key, Any] = defaultdict(lambda: (0, 0))
        for key, value, weight in figures:
            sums[key] = sums[key][0] + value * weight, sums[key][1] + weight
        for key, (total, weight) in sums.items():
            means[key].append(total / weight)
    return {key: np.mean(values, 0) for key, values in means.items()}


def _size_power(tables: Sequence[tuple[Place, float]]) -> float:
    """The slope within each class, in logarithms. The usual one counts as a pair of tables of fourfold size."""
    spread, together = 1.0, SIZE_POWER
    for kind in {place.kind for place, _ in tables}:
        sizes, shares = np.log([(place.size, share) for place, share in tables if place.kind == kind]).T
        spread += ((sizes - sizes.mean()) ** 2).sum()
        together += (sizes - sizes.mean()) @ shares
    return float(np.clip(together / spread, 0, 1))


def _rounded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _rounded(each) for key, each in value.items()}
    return tuple(map(_rounded, value)) if np.ndim(value) else float(f"{value:.3g}")
