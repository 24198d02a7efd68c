"""One tensor of a GGUF file, and how it is taken from one of the model's parameters."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Slot:
    name: str  # in GGUF
    sources: tuple[str, ...]  # in transformers: two for a tied table, none for a constant
    shape: tuple[int, ...]  # in the file, with the row last
    transposed: bool = False  # the parameter's last two axes are swapped first
    rows: np.ndarray | None = None  # file row i is row rows[i] of the matrix, or of each expert's
    columns: np.ndarray | None = None  # likewise
    fixed: str | None = None  # its ggml type, if no plan may choose one

    @property
    def parameter(self) -> str | None:
        return self.sources[0] if self.sources else None

    def take(self, parameter: Tensor) -> Tensor:
        """The file's values."""
        values = parameter.mT if self.transposed else parameter
        if self.rows is not None:
            values = values[..., self.rows, :] if values.ndim > 1 else values[self.rows]
        return (values if self.columns is None else values[..., self.columns]).reshape(self.shape)
