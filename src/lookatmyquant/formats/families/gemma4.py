"""Gemma 4: dense, with a per-layer table and shared keys and values, or with experts."""

from typing import Any

import numpy as np
from gguf import MODEL_ARCH, Keys

from .common import FULL, GELU, decoder, differs, experts, require, rotation
from .family import Family

SLIDING = "sliding_attention"
STILL = 1e30  # divides the frequency of a pair that does not rotate


def gemma4(config: Any) -> Family:
    require(config, hidden_activation=GELU, attention_bias=(False,), use_bidirectional_attention=(None, "vision"))
    if config.hidden_size_per_layer_input:
        require(config, vocab_size_per_layer_input=(config.vocab_size,))
    kinds, rope, count = config.layer_types, config.rope_parameters, config.num_hidden_layers
    layers, own = [config.per_layer_config[layer] for layer in range(count)], count - config.num_kv_shared_layers
    if own < count and kinds[:own][-2:] != [SLIDING, FULL]:
        raise differs("the last two layers with their own keys and values are not a sliding one and a full one")
    widths = {kind: layer.head_dim for kind, layer in zip(kinds, layers, strict=True)}
    if any(layer.head_dim != widths[kind] for kind, layer in zip(kinds, layers, strict=True)):
        raise differs("layers of one type differ in head_dim")
    if SLIDING not in widths:
        raise differs("its layer_types have no sliding layer")
    doubled = [config.use_double_wide_mlp and layer >= own for layer in range(count)]
    proportional = rope[FULL]["rope_type"] == "proportional"
    metadata = decoder(layers[-1]) | rotation(rope[FULL], ("proportional",), partial=proportional)
    metadata |= {
        Keys.LLM.FEED_FORWARD_LENGTH: np.array([config.intermediate_size * (1 + d) for d in doubled], np.int32),
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: config.hidden_size_per_layer_input or 0,
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: float(config.final_logit_softcapping or 0),
        Keys.Attention.HEAD_COUNT_KV: np.array([layer.num_key_value_heads for layer in layers], np.int32),
        Keys.Attention.SHARED_KV_LAYERS: config.num_kv_shared_layers,
        Keys.Attention.SLIDING_WINDOW: config.sliding_window,
        Keys.Attention.SLIDING_WINDOW_PATTERN: np.array([kind == SLIDING for kind in kinds]),
        Keys.Attention.KEY_LENGTH_SWA: widths[SLIDING],
        Keys.Attention.VALUE_LENGTH_SWA: widths[SLIDING],
        Keys.Rope.DIMENSION_COUNT_SWA: widths[SLIDING],
        Keys.Rope.FREQ_BASE_SWA: rotation(rope[SLIDING], ())[Keys.Rope.FREQ_BASE],
        **(experts(config, config.top_k_experts) if config.enable_moe_block else {}),
    }
    return Family(
        MODEL_ARCH.GEMMA4,
        metadata,
        names={"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"},
        constants={"rope_freqs.weight": _slowdowns(rope[FULL] if proportional else {}, widths[FULL])},
        unread=frozenset(f"blk.{i}.attn_{part}.weight" for i in range(own, count) for part in ("k", "v", "k_norm")),
        fused_experts=True,
    )


def _slowdowns(rope: dict[str, Any], width: int) -> np.ndarray:
    """Full attention rotates only the first part of a head's pairs."""
    rotated = np.arange(width // 2) < rope.get("partial_rotary_factor", 1) * width // 2
    return np.where(rotated, rope.get("factor", 1), STILL).astype(np.float32)
