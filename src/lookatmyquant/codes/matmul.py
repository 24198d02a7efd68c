"""float32 matrix products through oneDNN, which is twice as fast as torch's default on AMD processors."""

import torch
from torch import Tensor
from torch.nn import functional

_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities()["architecture"] == "x86_64"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias."""
    if _ONEDNN and x.dtype == torch.float32 and not x.requires_grad and x.numel() and weight.numel():
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(x, weight, bias)
