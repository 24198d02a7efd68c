"""Checks on a tensor's range, in one pass and with no copy."""

import torch
from torch import Tensor

FLOAT16 = torch.finfo(torch.float16)


def is_finite(values: Tensor) -> bool:
    return all(bound.isfinite() for bound in values.aminmax())  # a NaN spreads to both bounds


def largest(values: Tensor) -> float:
    """The largest magnitude."""
    return torch.stack(values.aminmax()).abs().max().item()


def fits_float16(values: Tensor) -> bool:
    return largest(values) <= FLOAT16.max
