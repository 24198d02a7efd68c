"""Causal attention as plain matrix products. On a CPU that is two to four times as fast as torch's fused kernel."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..codes.cache import rounded
from ..planning.caches import Side, cache_name
from ..planning.menus import EXACT_CACHE
from .loading import quiet

NAME = "lookatmyquant"
# Any other option, such as soft-capping or sinks, is left to the family's own code.
PLAIN = {"scaling", "dropout", "sliding_window", "position_ids", "use_cache", "logits_to_keep", "output_router_logits"}
CHUNK = 128  # queries at a time: their scores stay in cache, and keys after the last of them are skipped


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
) -> tuple[Tensor, None]:
    """`attention_mask` is None for plain causal attention, or else true where a query may see a key."""
    if kept := vars(module).get("kept"):
        key, value = (site(x, window=options.get("sliding_window")) for site, x in zip(kept, (key, value), strict=True))
    batch, heads, length, width = query.shape
    past = key.shape[2] - length
    if any(value is not None and name not in PLAIN for name, value in options.items()):
        causal = query.new_ones(1, 1, length, key.shape[2], dtype=torch.bool).tril(past)
        visible = causal if attention_mask is None else causal & attention_mask
        mask = torch.where(visible, 0, torch.finfo(query.dtype).min)
        family = sys.modules[type(module).__module__]
        return family.eager_attention_forward(module, query, key, value, mask.to(query.dtype), **options)
    # Heads that share a key head become rows of one product: [batch, key heads, length, heads in a group, width].
    query = (query * (options.get("scaling") or width**-0.5)).unflatten(1, (key.shape[1], -1)).transpose(2, 3)
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    outputs = []
    for start in range(0, length, CHUNK):
        rows = query[:, :, start : start + CHUNK]
        seen = past + start + rows.shape[2]
        mask = value.new_full((rows.shape[2], seen), -torch.inf).triu(past + start + 1)
        mask = mask.repeat_interleave(rows.shape[3], 0)
        scores = torch.baddbmm(mask, rows.reshape(len(key), -1, width), key[:, :seen].mT)
        if attention_mask is not None:
            hidden = ~attention_mask[:, :, start : start + CHUNK, None, :seen]
            scores.view(*rows.shape[:-1], seen).masked_fill_(hidden, -torch.inf)
        outputs.append((scores.softmax(-1) @ value[:, :seen]).view(*rows.shape[:-1], -1).transpose(1, 2))
    return torch.cat(outputs, 1).view(batch, length, heads, -1), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])  # no mask where it would be plain causal
