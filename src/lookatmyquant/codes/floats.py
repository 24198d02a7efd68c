"""The plain floating-point types."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import Fields, Metric


@dataclass(frozen=True)
class FloatCode:
    name: str
    dtype: torch.dtype
    block: int = 1

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        largest = torch.finfo(self.dtype).max
        return {"values": weights.clamp(-largest, largest).to(self.dtype)}

    def decode(self, fields: Fields) -> Tensor:
        return fields["values"].float()

    def pack(self, fields: Fields) -> np.ndarray:
        """The bytes of a GGUF tensor, [rows, bytes a row]."""
        return fields["values"].T.contiguous().view(torch.uint8).numpy()
