"""Codes for keys and values. Each head's vector is rotated, so that its entries are close to Gaussian, then rounded."""

from collections.abc import Callable
from functools import cache, partial

import gguf
import numpy as np
import torch
from torch import Tensor

from ..planning.menus import EXACT_CACHE, NATIVE_CACHES
from .hadamard import Signs, mixed
from .levels import lloyd_max
from .packing import packed_size

LARGEST = torch.finfo(torch.float16).max
PIECE = 2**20  # entries rounded at a time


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


def packed(x: Tensor, bits: int) -> Tensor:
    """uint8 [..., positions, bytes]: each vector's levels, lowest bit first, and then its scale."""
    byte, shift = _places(x.shape[-1], bits, x.device)

    def pack(x: Tensor) -> Tensor:
        places, scale = encoded(x, bits)
        fields, where = places.int() << shift, byte.expand_as(places)
        data = fields.new_zeros(*x.shape[:-1], packed_size(x.shape[-1], bits) + 1)
        data.scatter_add_(-1, where, fields & 255)[..., 1:].scatter_add_(-1, where, fields >> 8)
        return torch.cat([data[..., :-1].byte(), scale.view(torch.uint8)], -1)

    return _in_pieces(pack, x.detach())


def unpacked(data: Tensor, width: int, bits: int) -> Tensor:
    """[..., width], still rotated."""
    byte, shift = _places(width, bits, data.device)
    places = (data[..., byte].int() | data[..., byte + 1].int() << 8) >> shift & 2**bits - 1
    return levels(bits, data.device)[0][places] * scales(data)


def scales(data: Tensor) -> Tensor:
    """[..., 1]."""
    return data[..., -2:].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def rounded(x: Tensor, kind: str) -> Tensor:
    """Keys or values from the first position on, [..., positions, width], as a cache of this type gives them back."""
    if kind == EXACT_CACHE:
        return x
    if kind not in NATIVE_CACHES:
        return _in_pieces(partial(_as_ggml, gguf.GGMLQuantizationType[kind]), x)
    found = _in_pieces(lambda some: decoded(*encoded(some, NATIVE_CACHES[kind]), NATIVE_CACHES[kind]).to(x.dtype), x)
    found[..., 0, :] = x[..., 0, :]  # attention rests on the first position, so it is kept as it is
    return found


def _as_ggml(type: gguf.GGMLQuantizationType, x: Tensor) -> Tensor:
    turn = rotation(x.shape[-1], x.device)
    with np.errstate(invalid="ignore", over="ignore"):  # a model that overflows is refused where its loss is found
        values = gguf.dequantize(gguf.quantize((x.detach().float() @ turn).cpu().numpy(), type), type)
    return (torch.from_numpy(values).to(turn) @ turn.T).to(x.dtype)


def _in_pieces(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(some) for some in x.split(max(1, PIECE * x.shape[-2] // x.numel()), -2)], -2)


@cache
@torch.inference_mode(False)
def _places(width: int, bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The byte in which each entry starts, and the bit."""
    starts = torch.arange(width, device=device) * bits
    return starts // 8, (starts % 8).int()
