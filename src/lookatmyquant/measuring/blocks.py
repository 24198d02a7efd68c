"""Encoding a piece a block of rows at a time, so that memory is bounded and blocks can go to different workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..effort import Settings
from ..formats.containers import Waves
from ..formats.pieces import Piece
from ..grammar.curvature import Curvature
from ..grammar.encode import encode
from ..grammar.rows import RowFeedback
from ..model.products import expert_h
from ..planning.menus import is_program


@dataclass(frozen=True)
class Block:
    """Columns are in the file's order."""

    program: str
    weights: Tensor  # [rows, columns]
    cross: Tensor | None = None
    rows: RowFeedback | None = None
    centred: bool = False

    def in_waves(self, curvature: Curvature | None, wave: Callable[..., Tensor]) -> None:
        """`wave` takes some row numbers, their targets and perhaps a cross term, and gives their new values."""
        if curvature is None or self.rows is None:
            wave(torch.arange(len(self.weights)), self.weights, self.cross)
        else:
            refit = 0 if self.cross is None else curvature.solve(self.cross).cpu()
            self.rows.settle(self.weights.float() + refit, wave)


def blocks_of(
    piece: Piece,
    program: str,
    read: Callable[[Tensor], Tensor],
    feedback: RowFeedback | None,
    cross: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> tuple[Sequence[Tensor], Iterator[Block]]:
    """The row numbers of each block, and the blocks, which are read as they are wanted."""
    parts = (piece.rows,) if (whole := is_program(program)) else piece.blocks()  # a user's may mix the rows

    def block(rows: Tensor, start: int) -> Block:
        weights = piece.ordered(read(rows))
        own = feedback[start : start + len(rows)] if feedback and not whole else None
        return Block(program, weights, cross(rows, weights) if cross else None, own, piece.bucket)

    return parts, map(block, parts, range(0, len(piece.rows), len(parts[0])))


@dataclass(frozen=True)
class Encoded:
    packed: Any  # as the file's container has it
    dense: Tensor


@dataclass(frozen=True)
class Encoder:
    settings: Settings
    dtype: torch.dtype  # of the dense result
    pack: Callable[[Waves, str], Any]

    def block(self, curvature: Curvature | None, block: Block) -> Encoded:
        settings, waves, dense = self.settings, [], torch.empty(block.weights.shape, dtype=self.dtype)

        def wave(rows: Tensor, targets: Tensor, cross: Tensor | None = None) -> Tensor:
            product = encode(block.program, targets, curvature, settings.tries, cross, settings.descents, block.centred)
            waves.append((rows, product))
            dense[rows] = (values := product.dense()).to(self.dtype)
            return values

        block.in_waves(curvature, wave)
        return Encoded(self.pack(waves, block.program), dense)

    def expert(self, prior: Tensor, damping: float, item: tuple[Tensor, Sequence[Block]]) -> list[Encoded]:
        """`item` is an expert's inputs, and its rows of each piece."""
        curvature = Curvature(expert_h(item[0], prior), damping)
        return [self.block(curvature, block) for block in item[1]]
