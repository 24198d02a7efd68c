"""A model's stages as the pieces of a native file. Tables are cut into buckets of rows, and experts into groups."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from ...errors import InputError
from ...grammar.encode import program_bytes
from ...grammar.rows import WAVES
from ...model.source import Source
from ...model.stack import ENTRY
from ...model.trace import Stage, Trace
from ...planning import Layout, Tensor
from ...planning.layout import Coding
from ...planning.menus import BAND
from ...progress import warn
from ..pieces import Group, Piece, Pieces, described, gguf_pieces, offsetting
from ..slot import LARGE, listed
from .read import stored_shape
from .write import check_storable, header_bound, kept_format, program_header

FIRST_BUCKET = 256
EXPERT_GROUPS = 4


def bucket_sizes(rows: int) -> list[int]:
    """256, 256, 512 and so on. The first also takes the rows that a trellis would leave over."""
    ends = [FIRST_BUCKET << power for power in range(32) if (FIRST_BUCKET << power) + rows % BAND < rows]
    return [end - start for start, end in pairwise([0, *(end + rows % BAND for end in ends), rows])]


def native_pieces(source: Source, trace: Trace, programs: Sequence[str]) -> Pieces:
    """`programs` are users' own, which join the menu of each layer's matrices."""

    def groups(stages: list[Stage]) -> list[Group]:
        return [Group(stage, [piece for name in stage.linears for piece in _matrix(source, name)]) for stage in stages]

    steps = dict(enumerate(map(groups, [trace.entry, *trace.stages]), ENTRY))
    head = _table(source, trace.head.name, trace.head.linears[0])
    tables = [piece for name in trace.tables for piece in _table(source, name, name)]
    tensors = [_tensor(piece, (), head[0].weight) for piece in head]
    tensors += [_tensor(piece, ()) for piece in tables if piece.parameter != trace.head.name]
    tensors += [_tensor(piece, programs) for step in steps.values() for group in step for piece in group.pieces]
    if unused := [text for text in programs if not any(t.native and text in t.native.programs for t in tensors)]:
        program_bytes(unused[0], *tensors[-1].shape[-2:])  # raises its reason
    check_storable(source)
    coded = {tensor.sources[0] for tensor in tensors}
    if left := [
        n for n, shape in source.shapes.items() if n not in coded and shape[1:] and math.prod(shape) >= 16 * LARGE
    ]:
        warn(f"These are not run as plain matrices, so they are not quantized: {listed(left)}.")
    tensors += [
        Tensor(name=name, sources=(name,), shape=(math.prod(shape),), fixed=kept_format(source, name).upper())
        for name, shape in source.shapes.items()
        if name not in coded
    ]
    tensors += [_labels(name, source.shapes[name][0], 1) for name in dict.fromkeys([*trace.tables, trace.head.name])]
    waved = [piece for step, some in steps.items() for piece in offsetting(some, trace, step)[0]]
    tensors += [_labels(piece.name, len(piece.rows), WAVES * len(piece.blocks())) for piece in waved]
    layout = Layout(
        header_bytes=header_bound(source, tensors),
        parameters=source.run_parameters,
        architecture=source.config.model_type,
        layers=len(trace.stages),
        query_groups=1,
        tensors=tuple(tensors),
        native=True,
        original=_stock_layout(source, trace),
    )
    steps[len(trace.stages)] = [Group(trace.head, head)]
    return described(Pieces(layout, tables, steps, trace), source)


def ranked(pieces: Pieces, ranks: Mapping[str, torch.Tensor]) -> Pieces:
    """With each bucket and group holding the rows or experts of its rank."""

    def each(some: list[Piece]) -> list[Piece]:
        return [piece.ranked(ranks.get(piece.parameter)) for piece in some]

    groups = {step: [replace(g, pieces=each(g.pieces)) for g in some] for step, some in pieces.groups.items()}
    return replace(pieces, tables=each(pieces.tables), groups=groups)


def _table(source: Source, name: str, weight: str) -> list[Piece]:
    rows, width = source.shapes[name]
    ends = pairwise(accumulate(bucket_sizes(rows), initial=0))
    return [
        Piece(f"{name}#{i}", name, weight, torch.arange(*span), None, width, False, bucket=True)
        for i, span in enumerate(ends)
    ]


def _matrix(source: Source, name: str) -> list[Piece]:
    *stack, rows, width = stored_shape(source, name, source.shapes[name])
    whole = Piece(name, name, name, torch.arange(rows), None, width, name in source.transposed)
    groups = torch.arange(stack[0]).tensor_split(min(stack[0], EXPERT_GROUPS)) if stack else ()
    return [replace(whole, name=f"{name}#{i}", experts=experts) for i, experts in enumerate(groups)] or [whole]


def _tensor(piece: Piece, programs: Sequence[str], *also: str) -> Tensor:
    stack, sizes = () if piece.experts is None else (len(piece.experts),), {}
    for text in programs:
        with suppress(InputError):  # it may suit other shapes
            sizes[text] = math.prod(stack) * (
                program_bytes(text, len(piece.rows), piece.width) + program_header(text, piece.name)
            )
    parts = len(piece.blocks()) if piece.bucket else math.prod(stack)
    return Tensor(
        name=piece.name,
        sources=tuple(dict.fromkeys([piece.parameter, *also])),
        shape=(*stack, len(piece.rows), piece.width),
        native=Coding(parts=parts, table=piece.bucket, programs=sizes),
    )


def _labels(name: str, rows: int, most: int) -> Tensor:
    """Room to say in which bucket or wave each row is stored."""
    return Tensor(name=f"{name}#rows", sources=(), shape=(rows,), fixed="I8" if most <= 256 else "I16")


def _stock_layout(source: Source, trace: Trace) -> Layout | None:
    """A native file can hold a model that we cannot write as GGUF. Only `--like` and GGUF's names then fail."""
    with suppress(InputError):
        return gguf_pieces(source, trace).layout
    return None
