"""The triangular factor of H⁻¹, by halves, so that nearly all the work is large matrix products."""

import torch
from torch import Tensor

from ..codes.base import Metric
from ..codes.matmul import linear, product

SMALL = 192  # columns left to LAPACK


def factor(h: Tensor) -> Metric:
    """The metric of a positive definite H."""
    root = torch.zeros(h.shape, dtype=h.dtype)
    _invert(h, root)
    pivots = root.diagonal().clone()
    return Metric(root.div_(pivots[:, None]), pivots**-2)


def _invert(h: Tensor, root: Tensor) -> None:
    """Fill in the upper triangular `root` such that H⁻¹ = rootᵀ·root."""
    if len(h) <= SMALL:
        upper = torch.linalg.cholesky(h.flip(0, 1)).flip(0, 1)  # H = upper·upperᵀ
        root.copy_(torch.linalg.solve_triangular(upper, torch.eye(len(h), dtype=h.dtype), upper=True))
        return
    top, bottom = slice(len(h) // 2), slice(len(h) // 2, None)
    _invert(h[bottom, bottom], root[bottom, bottom])
    last = root[bottom, bottom].contiguous()
    corner = linear(h[top, bottom], last)  # of `upper`
    _invert(linear(corner, corner).neg_().add_(h[top, top]), root[top, top])
    torch.neg(product(root[top, top], product(corner, last)), out=root[top, bottom])
