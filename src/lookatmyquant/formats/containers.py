"""The two kinds of file that a plan can be built into, behind the same few operations."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import InputError
from ..grammar.nodes import Product
from ..machine.journal import scratch
from ..model.rewritten import Rewritten
from ..model.source import Source
from ..model.stack import Weights
from ..planning import Plan
from ..planning.caches import by_reader
from ..planning.menus import is_program
from .native.read import contents
from .native.write import NativeFile, kept_format, part_of
from .pieces import Piece, Pieces
from .read import read_weights
from .scales import GgufScales, NativeScales, Scales
from .write import write_gguf

Waves = Sequence[tuple[Tensor, Product]]  # each has some of a block's rows, which are counted from its first


class Container(Protocol):
    @staticmethod
    def packed(waves: Waves, kind: str) -> Any:
        """One block of a piece, in a form that a journal can keep."""

    def write(self, path: Path, plan: Plan, blocks: Iterable[tuple[str, Tensor, Any]]) -> None:
        """Straight to `path`. A block comes with its piece's name and its rows, counted through all experts."""

    def read(self, path: Path) -> Weights: ...

    def scales(self, path: Path, pieces: Mapping[Piece, str]) -> Scales:
        """For tuning these pieces, which have these types."""


@dataclass(frozen=True)
class GgufFiles:
    source: Source
    pieces: Pieces

    @staticmethod
    def packed(waves: Waves, kind: str) -> Tensor:
        """uint8 [rows, bytes a row]."""
        packed = [torch.from_numpy(product.packed()) for _, product in waves]
        return torch.cat(packed)[torch.cat([rows for rows, _ in waves]).argsort()] if waves[1:] else packed[0]

    def write(self, path: Path, plan: Plan, blocks: Iterable[tuple[str, Tensor, Any]]) -> None:
        encoded = ((name, packed.numpy()) for name, _, packed in blocks)
        write_gguf(path, self.source, plan.types_for(self.pieces.layout), encoded, plan.like)

    def read(self, path: Path) -> Weights:
        return read_weights(path, self.source)

    def scales(self, path: Path, pieces: Mapping[Piece, str]) -> Scales:
        return GgufScales(path, self.source, pieces)


@dataclass(frozen=True)
class NativeFiles:
    source: Source
    pieces: Pieces

    @staticmethod
    def packed(waves: Waves, kind: str) -> list[Any]:
        return [part_of(product, rows, not is_program(kind)) for rows, product in waves]

    def write(self, path: Path, plan: Plan, blocks: Iterable[tuple[str, Tensor, Any]]) -> None:
        source, layout, pieces = self.source, self.pieces.layout, {piece.name: piece for piece in self.pieces.all}
        with scratch() as journal:
            formats = {name: kept_format(source, name) for name in source.shapes}
            file = NativeFile(Rewritten(source, source.shapes, journal), plan.budget[:200], journal, formats)
            for name, rows, parts in blocks:
                piece = pieces[name]
                for part in parts:  # each expert starts a part, so that it can be run alone
                    starts = piece.experts is not None and int(rows[0]) % len(piece.rows) == 0
                    file.add_part(piece.parameter, part | {"rows": rows[part["rows"]]}, starts)
            file.write(path, by_reader(layout.caches, plan.cache_for(layout)))
        if plan.max_bytes and (size := path.stat().st_size) > plan.max_bytes:
            raise InputError(
                f"The file takes {size:,} bytes, over the plan's ceiling of {plan.max_bytes:,}, because a program's "
                "size depends on the weights. Use a program of fixed size."
            )

    def read(self, path: Path) -> Weights:
        with contents(path) as weights:
            return weights

    def scales(self, path: Path, pieces: Mapping[Piece, str]) -> Scales:
        return NativeScales(path, self.source, pieces)
