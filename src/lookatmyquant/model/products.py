"""Sums of products over many tokens."""

import torch
from torch import Tensor

from ..codes.matmul import linear


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += leftᵀ·right, for [tokens, width] factors. The product is in their type; the sum stays in float32."""
    total.add_(linear(left.T, right.T))


def weighted(x: Tensor, weights: Tensor) -> Tensor:
    """Each token's row times the root of its weight, so that a product of two such carries the weight once."""
    return x * weights.sqrt().to(x.dtype)[:, None]


def squared_norms(x: Tensor, dim: int) -> Tensor:
    return torch.linalg.vector_norm(x, dim=dim, dtype=torch.float32).square()
