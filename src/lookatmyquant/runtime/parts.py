"""A parameter whose rows are stored in parts: a table's buckets, or a stack's experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from ..codes.matmul import linear
from .matrix import Matrix
from .sides import Side, through

FEW_PARTS = 160  # a per-layer table has more, and reading a row of each would cost more than a wait


@dataclass(frozen=True)
class Plain:
    """Some rows in float32, which can stand where a `Matrix` does."""

    held: Tensor
    inputs: tuple[Side, ...] = ()
    mixes_rows = False

    def __len__(self) -> int:
        return len(self.held)

    def to(self, device: torch.device) -> "Plain":
        return Plain(self.held.to(device))

    def times(self, x: Tensor, inner: Tensor) -> Tensor:
        return linear(x, self.held)

    def rows(self, chosen: Tensor) -> Tensor:
        return self.held.index_select(0, chosen)

    def dense(self) -> Tensor:
        return self.held


@dataclass(frozen=True)
class Parts:
    parts: tuple[Matrix | Plain, ...]
    places: Tensor | None  # of each row among the parts' rows. None for one part in its own order.
    alike: tuple[int, ...]  # for each part, the first that transforms its inputs in the same way

    @property
    def held(self) -> Tensor:
        return self.parts[0].held

    @property
    def mixes_rows(self) -> bool:
        return any(part.mixes_rows for part in self.parts)

    def to(self, device: torch.device) -> "Parts":
        places = None if self.places is None else self.places.to(device)
        return replace(self, parts=tuple(part.to(device) for part in self.parts), places=places)

    def times(self, x: Tensor) -> Tensor:
        """x·Wᵀ, for float32 [tokens, columns]."""
        inner = {i: through(self.parts[i].inputs, x, inward=True) for i in set(self.alike)}
        products = (part.times(x, inner[i]) for part, i in zip(self.parts, self.alike, strict=True))
        return next(products) if self.places is None else torch.cat([*products], 1).index_select(1, self.places)

    def rows(self, chosen: Tensor) -> Tensor:
        """W[chosen], if no part mixes its rows."""
        if self.places is None:
            return self.parts[0].rows(chosen)
        places = self.places.index_select(0, chosen)
        if not len(chosen) or (len(chosen) == 1 and not chosen.is_cpu and len(self.parts) <= FEW_PARTS):
            return self._from_every_part(places)
        found, order = [], places.argsort()
        for part, own in self._counted(places[order]):
            if len(inside := own[(own >= 0) & (own < len(part))]):
                found.append(part.rows(inside))
        return torch.cat(found)[order.argsort()]

    def dense(self) -> Tensor:
        whole = torch.cat([part.dense() for part in self.parts])
        return whole if self.places is None else whole[self.places]

    def split(self, count: int) -> "Stacked | None":
        """Into matrices of equal height. None if a part lies in more than one."""
        if self.places is None:
            return None
        ends, matrices = torch.tensor([*accumulate(map(len, self.parts))]), []
        for places in self.places.view(count, -1):
            own = [self.parts[i] for i in torch.bucketize(places, ends, right=True).unique().tolist()]
            if sum(map(len, own)) != len(places):
                return None
            matrices.append(joined(own, places.argsort().argsort()))
        return Stacked(tuple(matrices))

    def _from_every_part(self, places: Tensor) -> Tensor:
        """To ask which part has a row would make a GPU wait, and a step that waits cannot be recorded."""
        found = None
        for part, own in self._counted(places):
            rows = part.rows(own.clamp(0, len(part) - 1))
            found = rows if found is None else rows.where(own[:, None] >= 0, found)
        assert found is not None
        return found

    def _counted(self, places: Tensor) -> Iterator[tuple[Matrix | Plain, Tensor]]:
        """Each part, and the places as counted from its first row."""
        starts = accumulate(map(len, self.parts), initial=0)
        return ((part, places - start) for part, start in zip(self.parts, starts, strict=False))


@dataclass(frozen=True)
class Stacked:
    """A matrix for each expert."""

    matrices: tuple[Parts, ...]

    @property
    def held(self) -> Tensor:
        return self.matrices[0].held

    def to(self, device: torch.device) -> "Stacked":
        return Stacked(tuple(matrix.to(device) for matrix in self.matrices))

    def dense(self) -> Tensor:
        return torch.stack([matrix.dense() for matrix in self.matrices])


def joined(parts: Sequence[Matrix | Plain], places: Tensor) -> Parts:
    def inputs(part: Matrix | Plain) -> tuple[object, ...]:
        return tuple((role, values.shape, values.numpy().tobytes()) for role, values in part.inputs)

    first: dict[tuple[object, ...], int] = {}
    alike = tuple(first.setdefault(inputs(part), i) for i, part in enumerate(parts))
    return Parts(tuple(parts), None if len(parts) == 1 and (places.diff() == 1).all() else places, alike)
