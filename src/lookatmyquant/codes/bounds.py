"""Checks on a tensor's range, in one pass and with no copy."""

import torch
from torch import Tensor


def is_finite(values: Tensor) -> bool:
    return all(bound.isfinite() for bound in values.aminmax())  # a NaN spreads to both bounds


def fits_float16(values: Tensor) -> bool:
    return all(bound.abs() <= torch.finfo(torch.float16).max for bound in values.aminmax())
