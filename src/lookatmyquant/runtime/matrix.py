"""A matrix that stays packed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..codes.matmul import linear
from ..grammar.nodes import IN, OUT, Link, by_column
from .devices import kernels_for
from .layout import Codes
from .sides import WIDEST_FACTOR, Side, factor_sizes, through


@dataclass(frozen=True)
class Matrix:
    codes: Codes
    inputs: tuple[Side, ...]  # from the inside out
    outputs: tuple[Side, ...]
    zero: Tensor | None = None  # [columns], taken from every row last of all

    def __len__(self) -> int:
        bases = [len(side.values) for side in self.outputs if side.role == "basis"]
        return bases[-1] if bases else self.codes.shape.rows

    @property
    def held(self) -> Tensor:
        return self.codes.words

    @property
    def device(self) -> torch.device:
        return self.codes.words.device

    @property
    def mixes_rows(self) -> bool:
        return any(side.role != "scale" for side in self.outputs)

    def to(self, device: torch.device) -> "Matrix":
        kernels_for(device)
        moved = (
            tuple(Side(role, values.to(device)) for role, values in sides) for sides in (self.inputs, self.outputs)
        )
        return Matrix(
            self.codes.to(device), next(moved), next(moved), None if self.zero is None else self.zero.to(device)
        )

    def times(self, x: Tensor, inner: Tensor | None = None) -> Tensor:
        """x·Wᵀ, for float32 [tokens, columns]. `inner` is x once it has been through the inputs."""
        y = through(self.outputs, self._inner_times(through(self.inputs, x, inward=True) if inner is None else inner))
        return y if self.zero is None else y.sub_((x @ self.zero)[:, None])

    def rows(self, chosen: Tensor) -> Tensor:
        """W[chosen], if it does not mix its rows."""
        # Selecting from a stand-in checks the range as a real table would, and never makes a GPU wait.
        every = chosen.new_zeros(()).expand(self.codes.shape.rows)
        found = self._inner_rows(chosen + every.index_select(0, chosen))
        for side in self.outputs:
            found = found * side.values.expand(len(every))[chosen, None]
        return found if self.zero is None else found - self.zero

    def dense(self) -> Tensor:
        found = through(self.outputs, self._inner_rows(torch.arange(self.codes.shape.rows, device=self.device)).T).T
        return found if self.zero is None else found - self.zero

    def _inner_times(self, x: Tensor) -> Tensor:
        kernels, shape = kernels_for(self.device), self.codes.shape
        if 0 < len(x) <= kernels.FEW:
            return kernels.product(self.codes, x)
        y, step = x.new_empty(len(x), shape.rows), max(1, kernels.BLOCK // shape.columns)
        for first in range(0, shape.rows, step):
            chosen = torch.arange(first, min(first + step, shape.rows), device=self.device)
            y[:, first : first + step] = linear(x, kernels.rows(self.codes, chosen))
        return y

    def _inner_rows(self, chosen: Tensor) -> Tensor:
        return through(self.inputs, kernels_for(self.device).rows(self.codes, chosen))


def matrix_of(codes: Codes, nodes: Sequence[tuple[Link, Tensor]]) -> Matrix | None:
    """Codes and the nodes around them, from the inside out. None if no kernel can run them so."""
    if nodes and nodes[-1][0] == Link("zero") and nodes[-1][1].shape[OUT] == 1 < len(nodes[-1][1]):
        inner = matrix_of(codes, nodes[:-1])
        return replace(inner, zero=nodes[-1][1][:, 0]) if inner is not None and inner.zero is None else None
    roles, sides = [link.role for link, _ in nodes], (list[Side](), list[Side]())
    lengths, factor = [codes.shape.columns, codes.shape.rows], torch.ones(1)
    if roles[:2] == ["zero", "scale"] or (roles[:1] == ["scale"] and min(nodes[0][1].shape) > 1):
        grid, nodes = nodes[: roles.index("scale") + 1], nodes[roles.index("scale") + 1 :]
        groups = {link.group for link, values in grid if len(values) > 1} or {codes.shape.columns}
        zeros = grid[0][1] if len(grid) > 1 else None
        if len(groups) > 1 or not (gridded := codes.on_grid(groups.pop(), grid[-1][1], zeros)):
            return None
        codes = gridded
    for link, values in nodes:
        if link.role == "zero" or (link.role == "scale" and min(values.shape) > 1):
            return None
        if link.role == "hadamard" and factor_sizes(len(values))[0] > WIDEST_FACTOR:
            return None
        if link.role == "basis":
            sides[link.axis].append(Side("basis", values))
            lengths[link.axis] = len(values)
        elif link.role == "order":
            sides[IN].append(Side("order", values[:, 0].argsort(stable=True).argsort()))
        elif link.role == "hadamard":
            sides[link.axis].append(Side("hadamard", values[:, 0] * factor))
            factor = torch.ones(1)  # the signs carry it, which saves a step
        elif len(values) > 1:
            sides[IN].append(Side("scale", by_column(values, link.group, lengths[IN])[:, 0]))
        elif values.numel() > 1:
            sides[OUT].append(Side("scale", values[0]))
        else:
            factor = factor * values[0]
    return Matrix(codes, tuple(sides[IN]), (*sides[OUT], *([Side("scale", factor)] if factor != 1 else [])))
