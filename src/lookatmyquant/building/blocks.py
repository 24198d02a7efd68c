"""Encoding a piece a block of rows at a time, so that memory is bounded and blocks can go to different workers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..effort import Settings
from ..grammar.curvature import Curvature
from ..grammar.encode import encode
from ..grammar.rows import RowFeedback
from ..model.products import expert_h


@dataclass(frozen=True)
class Block:
    """Columns are in the file's order."""

    program: str
    weights: Tensor  # [rows, columns]
    cross: Tensor | None = None
    rows: RowFeedback | None = None


@dataclass(frozen=True)
class Encoded:
    packed: Tensor  # uint8 [rows, bytes a row]
    dense: Tensor


@dataclass(frozen=True)
class Encoder:
    settings: Settings
    dtype: torch.dtype  # of the dense result

    def block(self, curvature: Curvature | None, block: Block) -> Encoded:
        def encoded(weights: Tensor, cross: Tensor | None = None) -> tuple[Tensor, Tensor]:
            product = encode(block.program, weights, curvature, self.settings.tries, cross, self.settings.descents)
            return torch.from_numpy(product.packed()), product.dense()

        def wave(rows: Tensor, targets: Tensor) -> Tensor:
            waves.append((rows, *encoded(targets)))
            return waves[-1][2]

        if curvature is None or block.cross is None or block.rows is None:
            packed, dense = encoded(block.weights, block.cross)
        else:
            waves: list[tuple[Tensor, ...]] = []
            block.rows.settle(block.weights + curvature.solve(block.cross).cpu(), wave)
            rows, *parts = map(torch.cat, zip(*waves, strict=True))
            packed, dense = (part[rows.argsort()] for part in parts)
        return Encoded(packed, dense.to(self.dtype))

    def expert(self, prior: Tensor, damping: float, item: tuple[Tensor, Sequence[Block]]) -> list[Encoded]:
        """`item` is an expert's inputs, and its rows of each piece."""
        curvature = Curvature(expert_h(item[0], prior), damping)
        return [self.block(curvature, block) for block in item[1]]
