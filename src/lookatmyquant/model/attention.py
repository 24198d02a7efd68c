"""Causal attention as plain matrix products. On a CPU that is two to four times as fast as torch's fused kernel."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, get_args

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from ..codes.cache import rounded
from ..planning.caches import Side, cache_name
from ..planning.menus import EXACT_CACHE
from .loading import quiet

NAME = "lookatmyquant"
# Any other option, such as soft-capping or sinks, is left to the family's own code.
PLAIN = {"scaling", "dropout", "sliding_window", "position_ids", "use_cache", "logits_to_keep"}
PLAIN |= {"output_router_logits", "output_hidden_states"}
CHUNK = 128  # queries at a time: their scores stay in cache, and keys after the last of them are skipped
SCORES = 2**22  # at a time, by taking fewer heads, and then fewer queries
DECODED = 4  # an entry of a packed key counts as this many scores, so that those decoded stay in cache


class Vectors(Protocol):
    """Keys or values, [batch, heads, positions, width]: a tensor, or something whose slices are."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, index: tuple[slice, slice, slice], /) -> Tensor: ...


class Kept(nn.Module):
    """A layer's keys or values pass through this on their way to attention, as if through a cache of some type."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, x: Tensor, window: int | None) -> Tensor:
        """[windows, heads, length, width]."""
        return rounded(x, self.kind)


def install_caches(layers: Iterable[nn.Module], types: Mapping[str, str]) -> dict[str, Kept]:
    """By name. A layer that has no attention never calls its own."""
    caches: dict[str, Kept] = {}
    for i, layer in enumerate(layers):
        pair = {name: Kept(types.get(name, EXACT_CACHE)) for name in (cache_name(i, side) for side in get_args(Side))}
        for module in layer.modules():
            vars(module)["kept"] = tuple(pair.values())
        caches |= pair
    return caches


def use_fast_attention(model: PreTrainedModel) -> None:
    """A family that does not use transformers' attention interface keeps its own code."""
    with quiet():
        model.set_attn_implementation(NAME)


def uses_fast_attention(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == NAME


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if kept := vars(module).get("kept"):
        key, value = (site(x, window=options.get("sliding_window")) for site, x in zip(kept, (key, value), strict=True))
    return attend(module, query, key, value, attention_mask, **options)


def attend(
    module: nn.Module, query: Tensor, key: Vectors, value: Vectors, mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The queries are those of the last keys. `mask` is from `short_mask`."""
    if any(value is not None and name not in PLAIN for name, value in options.items()):
        return _as_its_family(module, query, key, value, mask, options)
    (batch, heads, length, width), key_heads = query.shape, key.shape[1]
    # Heads that share a key head become rows of one product: [batch, key heads, length, heads in a group, width].
    query = (query * (options.get("scaling") or width**-0.5)).unflatten(1, (key_heads, -1)).transpose(2, 3)
    key, value = (x.contiguous() if isinstance(x, Tensor) else x for x in (key, value))
    step, outputs = max(1, min(CHUNK, SCORES // (batch * query.shape[3] * key.shape[2]))), []
    for some, span, hidden, padding in _chunks(mask, query, length, key.shape[2], step):
        bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat_interleave(query.shape[3], 0)
        held = max(bias.numel(), 0 if isinstance(key, Tensor) else DECODED * width * bias.shape[1])
        together, parts = max(1, SCORES // (batch * held)), []
        for part in (slice(first, first + together) for first in range(0, key_heads, together)):
            rows = query[:, part, some]
            scores = torch.baddbmm(bias, rows.reshape(-1, len(bias), width), key[:, part, span].flatten(0, 1).mT)
            if padding is not None:  # not infinite, since a query that is padding sees nothing
                scores.view(*rows.shape[:-1], -1).masked_fill_(padding[:, :, :, None], torch.finfo(scores.dtype).min)
            mixed = scores.softmax(-1) @ value[:, part, span].flatten(0, 1)
            parts.append(mixed.view(*rows.shape[:-1], -1).transpose(1, 2))
        outputs.append(torch.cat(parts, 2) if parts[1:] else parts[0])
    return torch.cat(outputs, 1).view(batch, length, heads, -1), None


def _as_its_family(
    module: nn.Module, query: Tensor, key: Vectors, value: Vectors, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    (batch, heads, length, _), family, outputs = query.shape, sys.modules[type(module).__module__], []
    step = length if options.get("output_attentions") else max(1, 4 * SCORES // (batch * heads * key.shape[2]))
    for some, span, hidden, padding in _chunks(mask, query, length, key.shape[2], step):
        hidden = hidden[None, None] if padding is None else hidden | padding
        bias = torch.where(hidden, torch.finfo(query.dtype).min, 0).to(query.dtype)
        arguments = query[:, :, some], key[:, :, span], value[:, :, span], bias
        output, weights = family.eager_attention_forward(module, *arguments, **options)
        outputs.append(output)
    return torch.cat(outputs, 1), weights if step >= length else None


def _chunks(
    mask: Tensor | None, like: Tensor, queries: int, keys: int, step: int
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
    """Some queries, the keys that any of them may see, and which of those are hidden by position and by padding."""
    places, past = torch.arange(keys, device=like.device), keys - queries
    firsts = None if mask is None or mask.dtype != torch.long else mask[0, 0]
    for start in range(0, queries, step):
        some = slice(start, min(start + step, queries))
        span = slice(0 if firsts is None else int(firsts[start]), past + some.stop)
        hidden = places[span] > places[past + start : span.stop, None]
        if firsts is not None:
            hidden |= places[span] < firsts[some]
        yield some, span, hidden, None if mask is None or firsts is not None else ~mask[:, :, some, span]


def short_mask(**given: Any) -> Tensor | None:
    """None for plain causal attention. For a window, the first key that each query sees, as [1, 1, queries, 1].

    Only with padding, or an odd pattern, is it true wherever a query may see a key.
    """
    queries, keys, padding = given["q_length"], given["kv_length"], given.get("attention_mask")
    start, offset, window = given.get("q_offset", 0), given.get("kv_offset", 0), given.get("local_size")
    causal = given.get("allow_is_causal_skip", True) and start + queries == offset + keys
    if not causal or (padding is not None and not padding.all()):
        given["allow_is_causal_skip"] = False
        return sdpa_mask(**given)
    if not window or offset + keys <= window:
        return None
    places = firsts = torch.arange(start, start + queries, device=given["device"]).view(1, 1, -1, 1)
    zero = places.new_zeros(1, 1, 1, 1)
    for power in reversed(range(window.bit_length())):  # a binary search back from each query
        earlier = (firsts - 2**power).clamp(min=offset)
        firsts = earlier.where(given["mask_function"](zero, zero, places, earlier), firsts)
    return firsts - offset


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, short_mask)
