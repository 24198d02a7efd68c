"""A model's stages joined to the tensors of its GGUF file: what is measured and encoded, and in which step."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..grammar.rows import RUN
from ..model.source import HEAD, Source
from ..model.stack import ENTRY
from ..model.trace import Stage, Trace
from ..planning import Layout
from .contents import gguf_contents
from .slot import Slot
from .write import gguf_layout

BLOCK_WEIGHTS = 2**23


@dataclass(frozen=True, eq=False)
class Piece:
    """A tensor whose type a plan chooses: some rows of one weight, which is seen as [..., rows, columns]."""

    name: str  # in GGUF
    weight: str  # as the stack names it
    rows: Tensor  # in the file's order
    columns: Tensor | None
    width: int
    transposed: bool

    def blocks(self) -> tuple[Tensor, ...]:
        """Its rows, a bounded number at a time."""
        return self.rows.split(max(RUN, BLOCK_WEIGHTS // self.width // RUN * RUN))

    def matrix(self, weight: Tensor) -> Tensor:
        """A view of the weight."""
        return weight.mT if self.transposed else weight

    def ordered(self, x: Tensor) -> Tensor:
        """[..., columns], from the model's order to the file's."""
        return x if self.columns is None else x[..., self.columns]

    def unordered(self, x: Tensor) -> Tensor:
        return x if self.columns is None else x[..., self.columns.argsort()]


@dataclass(frozen=True, eq=False)
class Group:
    """The pieces of one stage."""

    stage: Stage
    pieces: list[Piece]

    @property
    def private(self) -> bool:
        """Whether each expert computes its own inputs."""
        return bool(self.stage.routed) and self.stage.name.endswith("down_proj")

    def ordered(self, x: Tensor) -> Tensor:
        return self.pieces[0].ordered(x)


@dataclass(frozen=True)
class Pieces:
    layout: Layout
    tables: list[Piece]  # those that are looked up; a tied one has the name of the head's piece
    groups: dict[int, list[Group]]  # by step, in order
    tied: str | None  # that name

    @property
    def all(self) -> list[Piece]:
        grouped = [piece for step in self.groups.values() for group in step for piece in group.pieces]
        return [table for table in self.tables if table.name != self.tied] + grouped


def gguf_pieces(source: Source, trace: Trace) -> Pieces:
    if any(slot.parameter == HEAD for slot in gguf_contents(source).slots):  # a base may store a tied table twice
        trace = replace(trace, head=replace(trace.head, name=HEAD))
    layout = gguf_layout(source, trace.pieces)
    chosen = {tensor.name for tensor in layout.pieces}
    slots: dict[str | None, list[Slot]] = {}
    for slot in gguf_contents(source).slots:
        if slot.name in chosen:
            slots.setdefault(slot.parameter, []).append(slot)

    def pieces(weight: str, parameter: str) -> list[Piece]:
        return [_piece(slot, weight, source.shape(parameter)) for slot in slots.get(parameter, [])]

    def groups(stages: list[Stage]) -> list[Group]:
        found = [[p for name in s.linears for p in pieces(name, s.name if s is trace.head else name)] for s in stages]
        return [_group(stage, some) for stage, some in zip(stages, found, strict=True) if some]

    steps = {step: groups(stages) for step, stages in enumerate([trace.entry, *trace.stages, [trace.head]], ENTRY)}
    tables = [piece for name in trace.tables for piece in pieces(name, name)]
    return Pieces(layout, tables, steps, slots[trace.table][0].name if trace.tied and trace.table in slots else None)


def _piece(slot: Slot, weight: str, shape: tuple[int, ...]) -> Piece:
    count = math.prod(slot.shape[:-1]) // math.prod(shape[:-2])  # a table may leave out its last rows
    rows = torch.arange(count) if slot.rows is None else torch.from_numpy(slot.rows)
    columns = None if slot.columns is None else torch.from_numpy(slot.columns)
    return Piece(slot.name, weight, rows, columns, slot.shape[-1], slot.transposed)


def _group(stage: Stage, pieces: list[Piece]) -> Group:
    if len({None if piece.columns is None else tuple(piece.columns.tolist()) for piece in pieces}) > 1:
        raise InputError(f"The matrices beside {stage.name} order their columns differently. Use another model.")
    return Group(replace(stage, linears=tuple(dict.fromkeys(piece.weight for piece in pieces))), pieces)
