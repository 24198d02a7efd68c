"""Running a GGUF option on one matrix."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..codes.base import Fields
from ..codes.blocks import BlockCode
from ..codes.ggml import GGML, GgmlCode
from .curvature import Curvature
from .sweep import sweep, unsorted


@dataclass(frozen=True)
class Encoded:
    code: GgmlCode
    fields: Fields

    def dense(self) -> Tensor:
        """float32 [rows, columns]."""
        return self.code.decode(self.fields).T

    def packed(self) -> np.ndarray:
        """uint8 [rows, bytes a row]."""
        return self.code.pack(self.fields)


def encode(
    program: str, weight: Tensor, curvature: Curvature | None, tries: int, cross: Tensor | None = None
) -> Encoded:
    """`cross` is Σ (wanted output − weight·x)·xᵀ, [rows, columns], over the inputs x that H was summed on."""
    code, weight = GGML[program], weight.float()
    if not isinstance(code, BlockCode):
        return Encoded(code, code.settle(weight.T, None))
    code = replace(code, tries=tries)
    if curvature is None:
        return Encoded(code, code.settle(weight.T, None))
    if cross is not None:
        weight = weight + curvature.solve(cross)
    order, metric = curvature.sorted_metric()
    return Encoded(code, unsorted(sweep(weight.T[order], metric, code), order))
