"""Pieces by kind and layer, and what each kind weighs and suffers."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from ..errors import InputError
from ..planning import Layout, Profile, Tensor
from ..planning.layout import padded
from .comparison import Comparison, File, bits

MAX_KINDS = 64
MAX_LAYERS = 1024

# By kind, then by layer (None outside the layers): a tensor, or its buckets or groups of experts.
Kinds = dict[str, dict[int | None, list[Tensor]]]

_NAME = re.compile(r"(?:.*?\.([0-9]{1,9})\.|model\.)?(.*?)(?:\.weight)?(?:#[0-9]+)?", re.DOTALL)


def place(name: str) -> tuple[str, int | None]:
    """The kind and layer in a GGUF or transformers name."""
    match = _NAME.fullmatch(name)
    assert match
    return match[2], int(match[1]) if match[1] else None


def by_kind(layout: Layout) -> Kinds:
    """The layers' matrices, then the tables and the head."""
    kinds: Kinds = {}
    for piece in sorted(layout.pieces, key=lambda piece: place(piece.name)[1] is None):
        kind, layer = place(piece.name)
        kinds.setdefault(kind, {}).setdefault(layer, []).append(piece)
    if not 0 < len(kinds) <= MAX_KINDS or len(layers_of(kinds)) > MAX_LAYERS:
        raise InputError(
            f"A report draws 1 to {MAX_KINDS} kinds of tensor in up to {MAX_LAYERS} layers, and this plan has "
            f"{len(kinds)} in {len(layers_of(kinds))}. Read its types in the plan itself."
        )
    return kinds


def layers_of(kinds: Kinds) -> list[int]:
    return sorted({layer for cells in kinds.values() for layer in cells if layer is not None})


class Sensitivity(NamedTuple):
    """The damage for each weight with every piece in one type, as a multiple of the whole model's."""

    type: str
    cells: dict[tuple[str, int | None], float]  # by kind and layer, leaving out those that cannot take the type
    kinds: dict[str, float]


def sensitivity(profile: Profile, kinds: Kinds) -> Sensitivity:
    damages, common = profile.damages, "LM4" if profile.layout.native else "Q4_0"  # these suit the most shapes

    def mean(pieces: Iterable[Tensor]) -> float | None:
        some = [piece for piece in pieces if common in damages[piece.name]]
        return sum(damages[p.name][common] for p in some) / sum(p.weights for p in some) if some else None

    whole = mean(profile.layout.pieces)
    cells = {(kind, layer): mean(pieces) for kind, row in kinds.items() for layer, pieces in row.items()}
    rows = {kind: mean(chain(*row.values())) for kind, row in kinds.items()}
    return Sensitivity(
        common,
        {key: value / whole for key, value in cells.items() if whole and value is not None},
        {key: value / whole for key, value in rows.items() if whole and value is not None},
    )


class Spending(NamedTuple):
    kind: str
    weights: int  # of the original model
    theirs: int  # bytes
    ours: int

    @property
    def change(self) -> int:
        return self.ours - self.theirs


def spending(comparison: Comparison, kinds: Kinds) -> list[Spending]:
    """By kind, against the stock recipe or, if none is known, the uniform plan."""
    layout, other = comparison.profile.layout, comparison.stock or comparison.start
    theirs = layout.stock.tensors if comparison.stock else layout.pieces

    def shared_name(tensor: Tensor) -> str:  # a native file and GGUF cut a parameter up differently
        return tensor.sources[0] if layout.native and tensor.sources else tensor.name

    def size(tensors: Iterable[Tensor], file: File) -> int:
        return sum(padded(tensor.bytes_as(file.types[tensor.name])) for tensor in tensors)

    rows = []
    for kind, row in kinds.items():
        names = set(map(shared_name, pieces := list(chain(*row.values()))))
        others = [tensor for tensor in theirs if shared_name(tensor) in names]
        weights = sum(tensor.weights for tensor in others or pieces)
        rows.append(Spending(kind, weights, size(others, other), size(pieces, comparison.ours)))
    return rows


class Part(NamedTuple):
    """A bucket of a table, or the groups of experts that have one rank."""

    label: str
    bits: float
    type: str  # empty if its pieces differ


def parts(comparison: Comparison, kinds: Kinds) -> dict[str, list[Part]]:
    """By table, and for all experts together; the most used first. Only a native plan has any."""
    ranks: dict[str, dict[int, list[Tensor]]] = {}
    for kind, row in kinds.items():
        for piece, rank in ((piece, rank) for pieces in row.values() for rank, piece in enumerate(pieces)):
            if piece.native and "#" in piece.name:
                ranks.setdefault(kind if piece.native.table else "experts", {}).setdefault(rank, []).append(piece)

    def described(groups: Iterable[list[Tensor]]) -> Iterable[Part]:
        end, types = 0, comparison.ours.types
        for pieces in groups:
            start, end = end + 1, end + pieces[0].shape[0]
            mean = sum(bits(p, types[p.name]) * p.weights for p in pieces) / sum(p.weights for p in pieces)
            first, *others = {types[piece.name] for piece in pieces}
            yield Part(f"{start:,}–{end:,}" if end > start else f"{end:,}", mean, "" if others else first)

    return {name: list(described(groups.values())) for name, groups in ranks.items()}
