"""A model's stages joined to the tensors of its file: what is measured and encoded, and in which step."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..grammar.rows import RUN
from ..model.checkpoint import HEAD
from ..model.source import Source
from ..model.stack import ENTRY
from ..model.trace import Stage, Trace
from ..planning import Layout
from ..planning.menus import BAND
from .contents import gguf_contents
from .slot import Slot
from .write import gguf_layout

BLOCK_WEIGHTS = 2**23


@dataclass(frozen=True, eq=False)
class Piece:
    """A tensor whose type a plan chooses: some rows of one weight, which is seen as [..., rows, columns]."""

    name: str  # in the layout
    parameter: str  # as the source names it
    weight: str  # as the stack names it
    rows: Tensor  # in the file's order
    columns: Tensor | None
    width: int
    transposed: bool
    bucket: bool = False  # whether it is only some of a table's rows
    experts: Tensor | None = None  # if it is only some of a stack

    @property
    def stacked_rows(self) -> Tensor:
        """Its rows, counted through all experts."""
        return self.rows if self.experts is None else (self.experts[:, None] * len(self.rows) + self.rows).flatten()

    def ranked(self, order: Tensor | None) -> "Piece":
        """A bucket or a group is made with ranks. This has the rows or experts that they stand for in `order`."""
        if order is not None and self.experts is not None:
            return replace(self, experts=order[self.experts].sort().values)
        return replace(self, rows=order[self.rows].sort().values) if order is not None and self.bucket else self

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

    def holding(self, expert: int | None) -> list[Piece]:
        return [piece for piece in self.pieces if expert is None or piece.experts is None or expert in piece.experts]


@dataclass(frozen=True)
class Pieces:
    layout: Layout
    tables: list[Piece]  # those that are looked up; a tied one has the name of the head's piece
    groups: dict[int, list[Group]]  # by step, in order
    trace: Trace

    def is_tied(self, table: Piece) -> bool:
        return self.trace.tied and table.parameter == self.trace.table

    @property
    def all(self) -> list[Piece]:
        grouped = [piece for step in self.groups.values() for group in step for piece in group.pieces]
        return [table for table in self.tables if not self.is_tied(table)] + grouped


def offsetting(groups: Sequence[Group], trace: Trace, step: int) -> tuple[list[Piece], str]:
    """The pieces whose rows may make up for each other, and the matrix that ends their part of the layer."""
    if not groups or not ENTRY < step < len(trace.stages):
        return [], ""
    prefix = "".join(re.split(rf"(?<=\.{step}\.)([^.]+\.)", groups[0].stage.name, maxsplit=1)[:2])
    *inner, last = [group for group in groups if group.stage.name.startswith(prefix)]
    # Where the MLP runs beside the attention, its first matrix is in the same stage.
    pieces = [p for group in inner if not group.stage.routed for p in group.pieces if p.weight.startswith(prefix)]
    return [piece for piece in pieces if len(piece.rows) % BAND == 0], last.stage.linears[0]


def described(pieces: Pieces, source: Source) -> Pieces:
    """With a layout that says what a token reads of each piece, and what it leaves in the cache."""
    idle = {table.name: 1.0 for table in pieces.tables}
    for group in (group for step in pieces.groups.values() for group in step):
        used = group.stage.routed / source.shapes[group.stage.name][0] if group.stage.routed else 1
        idle |= {piece.name: 1 - used for piece in group.pieces}

    def marked(layout: Layout) -> Layout:
        tensors = tuple(
            tensor.model_copy(update={"idle": idle.get(tensor.name, tensor.idle)}) for tensor in layout.tensors
        )
        return layout.model_copy(update={"tensors": tensors})

    layout, trace = marked(pieces.layout), pieces.trace
    more = {
        "caches": trace.caches,
        "state_bytes": trace.state_bytes,
        "original": layout.original and marked(layout.original),
    }
    return replace(pieces, layout=layout.model_copy(update=more))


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
        return [_piece(slot, parameter, weight, source.shape(parameter)) for slot in slots.get(parameter, [])]

    def groups(stages: list[Stage]) -> list[Group]:
        found = [[p for name in s.linears for p in pieces(name, s.name if s is trace.head else name)] for s in stages]
        return [_group(stage, some) for stage, some in zip(stages, found, strict=True) if some]

    steps = {step: groups(stages) for step, stages in enumerate([trace.entry, *trace.stages, [trace.head]], ENTRY)}
    tables = [piece for name in trace.tables for piece in pieces(name, name)]
    return described(Pieces(layout, tables, steps, trace), source)


def _piece(slot: Slot, parameter: str, weight: str, shape: tuple[int, ...]) -> Piece:
    count = math.prod(slot.shape[:-1]) // math.prod(shape[:-2])  # a table may leave out its last rows
    rows = torch.arange(count) if slot.rows is None else torch.from_numpy(slot.rows)
    columns = None if slot.columns is None else torch.from_numpy(slot.columns)
    return Piece(slot.name, parameter, weight, rows, columns, slot.shape[-1], slot.transposed)


def _group(stage: Stage, pieces: list[Piece]) -> Group:
    if len({None if piece.columns is None else tuple(piece.columns.tolist()) for piece in pieces}) > 1:
        raise InputError(f"The matrices beside {stage.name} order their columns differently. Use another model.")
    return Group(replace(stage, linears=tuple(dict.fromkeys(piece.weight for piece in pieces))), pieces)
