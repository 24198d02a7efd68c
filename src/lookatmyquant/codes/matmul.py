"""float32 matrix products through oneDNN, which is twice as fast as torch's default on AMD processors."""

import torch
from torch import Tensor
from torch.nn import functional

_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities()["architecture"] == "x86_64"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias."""
    differentiated = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if not (_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() and weight.numel()) or differentiated:
        return functional.linear(x, weight, bias)
    # This operator reads a weight or its transpose in place, but is a thousand times slower on one with gaps.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """left·right."""
    return linear(left, right.T)
