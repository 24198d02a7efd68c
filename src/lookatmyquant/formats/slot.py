"""One tensor of a GGUF file, and how it is taken from one of the model's parameters."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

LARGE = 2**14  # weights; a smaller matrix that is not a piece stays in F32
SHOWN = 8  # names in a message
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
FUSED, HALVES = "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")


@dataclass(frozen=True)
class Change:
    """llama.cpp holds scale·(x + shift), or scale·exp(x + shift), where transformers holds x."""

    shift: float = 0
    scale: float = 1
    exponential: bool = False

    def apply(self, values: Tensor) -> Tensor:
        values = values.float() + self.shift
        return self.scale * (values.exp() if self.exponential else values)

    def undo(self, values: Tensor) -> Tensor:
        values = values / self.scale
        return (values.clamp(min=torch.finfo().tiny).log() if self.exponential else values) - self.shift


@dataclass(frozen=True, eq=False)
class Slot:
    name: str  # in GGUF
    sources: tuple[str, ...]  # in transformers: two for a tied table, none for a constant
    shape: tuple[int, ...]  # in the file, with the row last
    transposed: bool = False  # the parameter's last two axes are swapped first
    rows: np.ndarray | None = None  # file row i is row rows[i] of the matrix, or of each expert's
    columns: np.ndarray | None = None  # likewise
    fixed: str | None = None  # its ggml type, if no plan may choose one
    change: Change | None = None  # only of a fixed slot
    seen_as: tuple[int, int] | None = None  # before all else, the whole parameter is viewed as this matrix
    turned: bool = False  # the rows are cut into matrices, one for each head, and each is transposed; only if fixed
    padding: int = 0  # rows of zeros that the file adds to a table, beyond `shape`

    @property
    def parameter(self) -> str | None:
        return self.sources[0] if self.sources else None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[0] + self.padding, *self.shape[1:]

    @property
    def kept_type(self) -> str:
        """Its type when it is not a piece. llama.cpp needs norms and biases in F32."""
        return self.fixed or (
            safe_type(self.shape) if len(self.shape) > 1 and math.prod(self.shape) >= LARGE else "F32"
        )

    @property
    def keeps_first_axis(self) -> bool:
        """Whether a run of the parameter's first axis gives that run of the file's: tables, heads and experts."""
        plain = len(self.shape) == 2 and not self.transposed and self.rows is None
        return self.seen_as is None and (plain or len(self.shape) == 3)

    def take(self, parameter: Tensor) -> Tensor:
        """The file's values. If the slot keeps the first axis, any part of the parameter along it will do."""
        values = self.matrix(parameter)
        if self.rows is not None:
            values = values[..., self.rows, :] if values.ndim > 1 else values[self.rows]
        values = values if self.columns is None else values[..., self.columns]
        if self.turned:
            values = values.reshape(-1, self.shape[-1], self.shape[-2]).mT
        values = values.reshape(-1, *self.shape[1:])
        return self.change.apply(values) if self.change else values

    def put(self, values: Tensor, parameter: Tensor) -> None:
        """The reverse of `take`, into `parameter`."""
        matrix = self.matrix(parameter)
        values = self.change.undo(values) if self.change else values
        if self.seen_as:
            values = (values.mT if self.turned else values).reshape(-1, matrix.shape[1])
        values = values if self.columns is None else values[..., np.argsort(self.columns)]
        if self.rows is None:
            matrix.copy_(values.reshape(matrix.shape))
        else:
            matrix.index_copy_(max(matrix.ndim - 2, 0), torch.from_numpy(self.rows), values)

    def matrix(self, parameter: Tensor) -> Tensor:
        """The view whose rows and columns are picked."""
        if self.seen_as:
            parameter = parameter.view(self.seen_as)
        elif parameter.ndim == 3 and len(self.shape) == 2:  # a convolution's kernels, [channels, 1, taps]
            return parameter.squeeze(1)
        return parameter.mT if self.transposed else parameter


def safe_type(shape: tuple[int, ...]) -> str:
    """For a matrix whose damage is not measured."""
    return "BF16" if shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0][0] else "Q8_0"


def listed(names: Sequence[str]) -> str:
    """For a message. If there are many, those that differ only in their layer go as one."""
    kinds = names if len(names) <= SHOWN else [*dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)]
    more = f" and {len(kinds) - SHOWN} more" if len(kinds) > SHOWN else ""
    return ", ".join(kind if kind.isprintable() else repr(kind) for kind in kinds[:SHOWN]) + more


def halves(fused: Slot) -> list[Slot]:
    """Experts' gate and up as two tensors."""
    count, rows, width = fused.shape
    return [
        replace(fused, name=fused.name.replace(FUSED, half), shape=(count, rows // 2, width), rows=part)
        for half, part in zip(HALVES, np.split(np.arange(rows), 2), strict=True)
    ]
