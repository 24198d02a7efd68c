"""Codes for keys and values. Each head's vector is rotated, so that its entries are close to Gaussian, then rounded."""

from functools import cache

import gguf
import torch
from torch import Tensor

from ..planning.menus import EXACT_CACHE, NATIVE_CACHES
from .hadamard import Signs, mixed
from .levels import lloyd_max

LARGEST = torch.finfo(torch.float16).max


@cache
@torch.inference_mode(False)
def rotation(width: int, device: torch.device) -> Tensor:
    """Orthogonal, [width, width]."""
    return (Signs((-1.0, 1.0), 0).drawn(width, 0) * mixed(torch.eye(width))).to(device)


@cache
@torch.inference_mode(False)
def levels(bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """And the edges between them."""
    table = lloyd_max(bits).table.to(device)
    return table, (table[1:] + table[:-1]) / 2


def encoded(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For [..., width]: each entry's level, and each vector's float16 scale, [..., 1]."""
    turned, (table, edges) = x.float() @ rotation(x.shape[-1], x.device), levels(bits, x.device)
    energy = turned.square().mean(-1, keepdim=True)
    places = torch.bucketize((turned * energy.rsqrt()).nan_to_num(0), edges)
    # Rounding shrinks a vector a little. Attention sums over positions, where that would add up, so it is undone.
    scale = (energy / (turned * table[places]).mean(-1, keepdim=True)).nan_to_num(0)
    return places, scale.clamp(max=LARGEST).half()


def decoded(places: Tensor, scale: Tensor, bits: int) -> Tensor:
    return (levels(bits, places.device)[0][places] * scale) @ rotation(places.shape[-1], places.device).T


def rounded(x: Tensor, kind: str) -> Tensor:
    """Keys or values from the first position on, [..., positions, width], as a cache of this type gives them back."""
    if kind == EXACT_CACHE:
        return x
    if kind in NATIVE_CACHES:  # attention rests on the first position, so it is kept as it is
        later = decoded(*encoded(x[..., 1:, :], NATIVE_CACHES[kind]), NATIVE_CACHES[kind])
        return torch.cat([x[..., :1, :], later.to(x.dtype)], -2)
    turn, type = rotation(x.shape[-1], x.device), gguf.GGMLQuantizationType[kind]
    values = gguf.dequantize(gguf.quantize((x.float() @ turn).numpy(force=True), type), type)
    return (torch.from_numpy(values).to(turn) @ turn.T).to(x.dtype)
