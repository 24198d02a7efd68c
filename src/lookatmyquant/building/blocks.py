"""Encoding a piece a block of rows at a time, so that memory is bounded and blocks can go to different workers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..grammar.curvature import Curvature
from ..grammar.encode import encode
from ..model.products import expert_h


@dataclass(frozen=True)
class Block:
    """Columns are in the file's order."""

    program: str
    weights: Tensor  # [rows, columns]
    cross: Tensor | None = None


@dataclass(frozen=True)
class Encoded:
    packed: Tensor  # uint8 [rows, bytes a row]
    dense: Tensor


@dataclass(frozen=True)
class Encoder:
    tries: int
    dtype: torch.dtype  # of the dense result
    device: torch.device

    def block(self, curvature: Curvature | None, block: Block) -> Encoded:
        weights = block.weights.to(self.device) if curvature else block.weights
        product = encode(block.program, weights, curvature, self.tries, block.cross)
        return Encoded(torch.from_numpy(product.packed()), product.dense().to(self.dtype))

    def expert(self, prior: Tensor, damping: float, item: tuple[Tensor, Sequence[Block]]) -> list[Encoded]:
        """`item` is an expert's inputs, and its rows of each piece."""
        curvature = Curvature(expert_h(item[0], prior), damping)
        return [self.block(curvature, block) for block in item[1]]
