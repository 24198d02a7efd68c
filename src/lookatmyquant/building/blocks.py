"""Encoding a piece a block of rows at a time, so that memory is bounded and blocks can go to different workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..effort import Settings
from ..formats.containers import Waves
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
    centred: bool = False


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

        if curvature is None or block.rows is None:
            wave(torch.arange(len(dense)), block.weights, block.cross)
        else:
            refit = 0 if block.cross is None else curvature.solve(block.cross).cpu()
            block.rows.settle(block.weights.float() + refit, wave)
        return Encoded(self.pack(waves, block.program), dense)

    def expert(self, prior: Tensor, damping: float, item: tuple[Tensor, Sequence[Block]]) -> list[Encoded]:
        """`item` is an expert's inputs, and its rows of each piece."""
        curvature = Curvature(expert_h(item[0], prior), damping)
        return [self.block(curvature, block) for block in item[1]]
