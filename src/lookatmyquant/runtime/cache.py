"""Keys and values that stay packed, in the layers of transformers' own DynamicCache.

They are packed in attention, which is where they are rounded for scoring. Queries are rotated to meet them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicLayer, PreTrainedModel
from transformers.cache_utils import BaseQuantizedLayer

from ..codes.cache import packed, rotation, unpacked
from ..errors import InputError
from ..model.attention import attend, short_mask
from ..model.loading import quiet
from ..model.stack import layers_of
from ..planning.caches import Side, cache_name
from ..planning.menus import EXACT_CACHE, NATIVE_CACHES
from . import cpu

NAME = "lookatmyquant_packed"

Bits = tuple[int | None, ...]  # of a layer's keys and of its values. None is exact.


@dataclass(frozen=True)
class Packed:
    """Rotated keys or values. Only what is sliced out is decoded."""

    data: Tensor  # uint8 [batch, heads, positions, bytes]
    bits: int
    first: Tensor  # [batch, heads, 1, width]: each sequence's first, exactly
    starts: list[int]  # where those belong, which may be outside a sliding window

    @property
    def shape(self) -> torch.Size:
        return self.data.shape[:3] + self.first.shape[3:]

    def __getitem__(self, index: tuple[slice, slice, slice], /) -> Tensor:
        found = (cpu.unpacked if self.data.is_cpu else unpacked)(self.data[index], self.shape[3], self.bits)
        for row, start in enumerate(self.starts):
            if index[2].start <= start < index[2].stop:
                found[row, :, start - index[2].start] = self.first[row, index[1], 0]
        return found.to(self.first.dtype)


class PackedLayer(DynamicLayer):
    """Its `keys` and `values` are rows of bytes, which any kind of dynamic layer can join, crop and reorder."""

    firsts: tuple[Tensor, ...] = ()
    starts: Tensor  # [batch]: the padding before each sequence
    coming = 0  # positions that `update` was given, and that `extended` has not yet taken

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.coming:
            raise InputError("The last pass did not finish filling this cache. Start again with an empty one.")
        self.coming = key_states.shape[-2]
        return key_states, value_states

    def extended(self, pair: tuple[Tensor, Tensor], bits: Bits, mask: Tensor | None) -> list[Tensor | Packed]:
        """All the keys and values that these new positions may see."""
        seen, (batch, _, count, _) = self.get_seq_length(), pair[0].shape
        if self.coming not in (0, count):
            raise InputError("This model attends to more keys than it caches. Make its file with an exact cache.")
        self.coming = 0
        if not seen:
            self.starts = torch.zeros(batch, dtype=torch.long, device=pair[0].device)
        if (unstarted := self.starts >= seen).any():
            padding = torch.zeros_like(self.starts)
            if mask is not None and mask.dtype == torch.bool:  # padding does not see itself
                padding += (mask[:, 0, :, -count:].diagonal(0, 1, 2).cumsum(1) == 0).sum(1)
            new = [_turned(x.take_along_dim(padding.clamp(max=count - 1).view(-1, 1, 1, 1), 2)) for x in pair]
            pairs = zip(new, self.firsts if seen else new, strict=True)
            self.firsts = tuple(x.where(unstarted.view(-1, 1, 1, 1), old) for x, old in pairs)
            self.starts = (seen + padding).where(unstarted, self.starts)
        kept = super().update(*(packed(x, n) if n else x for x, n in zip(pair, bits, strict=True)))
        starts = (self.starts - (seen + count - kept[0].shape[2])).tolist()
        return [Packed(x, n, first, starts) if n else x for x, n, first in zip(kept, bits, self.firsts, strict=True)]

    def reset(self) -> None:
        super().reset()
        self.coming = 0

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._rearrange(lambda x: x[beam_idx.to(x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._rearrange(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._rearrange(lambda x: x[indices])

    def _rearrange(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.get_seq_length():
            self.firsts, self.starts = tuple(map(change, self.firsts)), change(self.starts)


def with_cache(model: PreTrainedModel, types: Mapping[str, str]) -> PreTrainedModel:
    """The model, made to hold its keys and values in these types."""
    if not types:
        return model
    with quiet():
        model.set_attn_implementation(NAME)
    model.generation_config.cache_implementation = None
    for i, layer in enumerate(layers_of(model)[1]):
        bits = tuple(NATIVE_CACHES.get(types.get(cache_name(i, side), EXACT_CACHE)) for side in get_args(Side))
        if any(bits):
            layer.register_forward_pre_hook(partial(_before_layer, model.config, i), with_kwargs=True)
            for module in layer.modules():
                vars(module)["cache_bits"] = bits
    return model


def packs_cache(config: Any) -> bool:
    return config._attn_implementation == NAME


def _before_layer(config: Any, i: int, _: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Whoever made the cache, its layer becomes a packed one, and is passed on to attention."""
    if not packs_cache(config):
        raise InputError("This file's cache is quantized, which needs the attention that it was loaded with.")
    found = next((x for x in (*arguments, *options.values()) if isinstance(x, Cache)), None)
    if found is None:
        return arguments, options
    while found.layer_class_to_replicate and len(found.layers) <= i:
        found.layers.append(found.layer_class_to_replicate())
    if not found.is_dummy[i] and not isinstance(layer := found.layers[i], PackedLayer):
        if not isinstance(layer, DynamicLayer) or isinstance(layer, BaseQuantizedLayer) or layer.get_seq_length():
            raise InputError(
                "This file's cache is quantized. Leave out cache_implementation, and give no cache, an empty "
                "DynamicCache, or one that this model has filled."
            )
        layer.__class__ = _packed_kind(type(layer))
    return arguments, options | {"cache_layer": found.layers[i]}


@cache
def _packed_kind(kind: type) -> type:
    if kind is DynamicLayer:
        return PackedLayer
    return type(f"Packed{kind.__name__}", (PackedLayer, kind), {"_layer_type": None})


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    layer, bits = options.pop("cache_layer", None), vars(module).get("cache_bits")
    if not bits:
        return attend(module, query, key, value, attention_mask, **options)
    if "seen" not in vars(key):  # a later layer that shares these is given the very same tensor
        layer = layer if isinstance(layer, PackedLayer) else PackedLayer()
        vars(key)["seen"] = layer.extended((key, value), bits, attention_mask)
    query, (keys, values) = _turned(query) if bits[0] else query, vars(key)["seen"]
    output, weights = attend(module, query, keys, values, attention_mask, **options)
    return _turned(output, back=True) if bits[1] else output, weights


def _turned(x: Tensor, back: bool = False) -> Tensor:
    turn = rotation(x.shape[-1], x.device)
    return (x.float() @ (turn.T if back else turn)).to(x.dtype)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, short_mask)
