"""Nouns as they are stored: nodes, and the product of nodes that stands for one matrix."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from ..codes.base import Fields, Storable
from ..codes.hadamard import mixed
from ..codes.matmul import product
from .word import Word

Role = Literal["codes", "zero", "scale", "order", "hadamard", "basis", "rows"]
IN, OUT = 0, 1  # the axes of [columns, rows]


@dataclass(frozen=True)
class Link:
    """How a node joins those inside it.

    zero, scale: subtracted or multiplied, entry by entry. An axis of length 1 is shared, as are `group` columns.
    order: [columns, 1], sorting which puts the columns back.   hadamard: [length of `axis`, 1] signs.
    basis: [outer length, inner length], multiplied along `axis`.
    rows: only in a file, where it puts the rows of several parts in order.
    """

    role: Role
    axis: int = IN
    group: int = 1

    def join(self, values: Tensor, inner: Tensor) -> Tensor:
        if self.role in ("zero", "scale"):
            if len(values) > 1 and len(inner) % self.group:  # the last group is short
                values = by_column(values, self.group, len(inner))
            groups, values = inner.unflatten(0, (len(values), -1)), values[:, None]
            return (groups - values if self.role == "zero" else groups * values).flatten(0, 1)
        if self.role == "order":
            return inner.index_select(0, values[:, 0].argsort(stable=True))
        along = inner.transpose(0, self.axis)
        return (mixed(along) * values if self.role == "hadamard" else product(values, along)).transpose(0, self.axis)


@dataclass(frozen=True, eq=False)
class Node:
    link: Link
    type: Word
    shape: tuple[int, int]
    fields: Fields

    @property
    def code(self) -> Storable:
        return self.type.value

    @property
    def bytes(self) -> int:
        return self.code.stored_bytes(self.fields)

    def values(self) -> Tensor:
        return self.code.decode(self.fields)

    def packed(self) -> np.ndarray:
        return self.code.pack(self.fields)


def node_of(values: Tensor, type: Word, link: Link) -> Node:
    """The node of this type that is nearest to `values`."""
    return Node(link, type, (values.shape[0], values.shape[1]), type.value.settle(values, None))


def by_column(values: Tensor, group: int, columns: int) -> Tensor:
    """[columns, rows] from [groups, rows]. The last group may be short."""
    return values.repeat_interleave(min(group, columns), 0)[:columns]


def contract(inner: Tensor, outer: Iterable[tuple[Link, Tensor]]) -> Tensor:
    """[columns, rows]: `inner` joined to each node around it in turn."""
    for link, values in outer:
        inner = link.join(values, inner)
    return inner


@dataclass(frozen=True)
class Product:
    """A finished matrix: its codes, then the nodes around them from the inside out."""

    nodes: tuple[Node, ...]

    @property
    def bytes(self) -> int:
        return sum(node.bytes for node in self.nodes)

    def dense(self) -> Tensor:
        """float32 [rows, columns]."""
        codes, *outer = self.nodes
        return contract(codes.values(), ((node.link, node.values()) for node in outer)).T

    def packed(self) -> np.ndarray:
        """uint8 [rows, bytes a row], for a matrix in one of ggml's types."""
        [codes] = self.nodes
        return codes.packed().reshape(codes.shape[OUT], -1)
