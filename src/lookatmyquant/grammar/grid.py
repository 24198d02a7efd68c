"""Scales and zero points: what fits a type's values to each group of weights."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any, Literal

import torch
from torch import Tensor

from ..codes.base import Fields, Metric
from ..codes.float_formats import FLOATS
from ..codes.levels import Levels
from ..codes.scalar import settle_columns
from .nodes import Link, Node, node_of
from .sweep import Targets
from .types import floats
from .word import Word

By = Literal["range", "span", "largest", "exponent", "rms"]
Stored = Literal["f32", "bf16", "f16", "e5m2", "e4m3", "e8m0"]

LEAST_SPAN = 1e-5
NARROW = ("e5m2", "e4m3")  # too short a range to stand alone, so they are multiples of one float32 for the matrix


@dataclass(frozen=True)
class Rule:
    by: By
    whole: bool  # one scale for the matrix
    stored: Stored
    late: bool  # fitted as a sweep reaches each group


def by_group(values: Tensor, group: int, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """[groups, rows] from [columns, rows]. The last group may be short."""
    even, rest = values.tensor_split([len(values) // group * group])
    parts = [even.unflatten(0, (-1, group))] * bool(len(even)) + [rest[None]] * bool(len(rest))
    return torch.cat([reduce(part, 1) for part in parts])


@dataclass(frozen=True)
class Scaled:
    """The code whose values are scale·(another's − zero), for equal groups of columns."""

    code: Any
    scale: Tensor  # [groups, rows or 1]
    zero: Tensor

    @property
    def block(self) -> int:
        return self.code.block

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        if isinstance(self.code, Levels):
            return {"levels": settle_columns(weights, metric, self.code.table, self.scale, self.zero)}
        # Dividing a row by one number leaves its metric as it was. `Grid.span` sees to it that there is only one.
        groups = weights.unflatten(0, (len(self.scale), -1)) / self.scale.where(self.scale != 0, torch.inf)[:, None]
        return self.code.settle((groups + self.zero[:, None]).flatten(0, 1), metric)

    def decode(self, fields: Fields) -> Tensor:
        groups = self.code.decode(fields).unflatten(0, (len(self.scale), -1))
        return (groups - self.zero[:, None]).mul_(self.scale[:, None]).flatten(0, 1)


class Grid:
    """The scale and zero point of every group of one matrix."""

    def __init__(self, rule: Rule, type: Word, weights: Tensor, group: int | None) -> None:
        self._rule, self._type, self._columns = rule, type, len(weights)
        self.group = len(weights) if rule.whole or group is None else min(group, len(weights))
        self._unit = torch.ones(1, 1)
        if rule.stored in NARROW:
            largest = self._measure(weights)[0].max() / FLOATS[rule.stored].extent[1]
            self._unit *= largest.clamp(min=FLOATS["f32"].least_normal ** 0.5)
        self._scale, self._zero = self._fit(weights)

    def span(self, span: int) -> int:
        """How many columns a sweep may settle at once."""
        return span if isinstance(self._type.value, Levels) or self.group == self._columns else gcd(span, self.group)

    def code(self, columns: slice) -> Scaled:
        step = gcd(self.group, columns.start, columns.stop)
        groups = torch.arange(columns.start, columns.stop, step) // self.group
        groups = groups[:1] if groups[0] == groups[-1] else groups
        return Scaled(self._type.value, self._scale[groups] * self._unit, self._zero[groups])

    def reached(self, columns: slice, targets: Targets) -> Scaled:
        """The code for a sweep's next span, once any late rule is fitted to the groups that begin there."""
        first, last = -(-columns.start // self.group), -(-columns.stop // self.group)
        if self._rule.late and 0 < first < last:
            weights = targets(slice(first * self.group, min(last * self.group, self._columns)))
            self._scale[first:last], self._zero[first:last] = self._fit(weights)
        return self.code(columns)

    def nodes(self) -> list[Node]:
        nodes = [node_of(self._scale, floats(self._rule.stored), Link("scale", group=self.group))]
        if self._rule.by in ("range", "span"):
            type = self._type if isinstance(self._type.value, Levels) else floats("f32")
            nodes.insert(0, node_of(self._zero, type, Link("zero", group=self.group)))
        if self._rule.stored in NARROW:
            nodes.append(node_of(self._unit, floats("f32"), Link("scale", group=self._columns)))
        return nodes

    def _fit(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        ideal, least = self._measure(weights)
        stored, code = FLOATS[self._rule.stored], self._type.value
        wanted, floor = ideal / self._unit, torch.tensor(stored.least_normal)
        if self._rule.stored == "f16":  # whose least normal number is the size of real weights
            # Smaller scales round up, so that none clips, unless the weights themselves are too small for a float16.
            visible = wanted * max(map(abs, code.extent)) > 2**-25
            floor = (wanted * 2**24).ceil().clamp(max=2**10) / 2**24 * visible
        scale = stored.decode(stored.settle(wanted.clamp(min=floor), None))
        if least is None:
            return scale, torch.zeros_like(scale)
        low = torch.full((1, 1), float(code.extent[0]))
        if not isinstance(code, Levels):
            return scale, low - (least / (scale * self._unit)).nan_to_num(0, 0, 0)
        # The zero point is itself a level, so that zero is stored exactly.
        return scale, code.decode({"levels": settle_columns(-least, None, code.table, scale * self._unit, low)})

    def _measure(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """The ideal scales, and where there is a zero point, the weights that the lowest value stands for."""

        def each(values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
            found = by_group(values, self.group, reduce)
            return reduce(found, 1)[None] if self._rule.whole else found

        by, code = self._rule.by, self._type.value
        width = code.extent[1] - code.extent[0]
        if by == "rms":
            return each(weights.square(), torch.mean).sqrt() / code.spread, None
        least, most = each(weights, torch.amin), each(weights, torch.amax)
        if by == "range":
            return (most.clamp(min=0) - least.clamp(max=0)) / width, least.clamp(max=0)
        if by == "span":
            return (most - least).clamp(min=LEAST_SPAN) / width, least
        largest = torch.maximum(most, -least)
        if by == "largest":
            return largest / (width / 2), None
        return 2.0 ** (largest.frexp().exponent - torch.tensor(width / 2).frexp().exponent), None
