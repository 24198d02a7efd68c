"""Gemma 3."""

from typing import Any

from gguf import MODEL_ARCH, Keys

from ..slot import Change
from .common import FULL, GELU, decoder, period, require, rotation
from .family import Family

NORMS = ("attn_norm", "attn_k_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "output_norm")


def gemma3(config: Any) -> Family:
    require(config, hidden_activation=GELU, attention_bias=(False,), attn_logit_softcapping=(None,))
    require(config, use_bidirectional_attention=(False, None))
    metadata = decoder(config) | rotation(config.rope_parameters[FULL], ("linear",))
    if (every := period(config)) > 1:
        metadata |= {
            Keys.Attention.SLIDING_WINDOW: config.sliding_window,
            Keys.Attention.SLIDING_WINDOW_PATTERN: every,
            Keys.Rope.FREQ_BASE_SWA: rotation(config.rope_parameters["sliding_attention"], ())[Keys.Rope.FREQ_BASE],
        }
    if config.final_logit_softcapping:
        metadata[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = float(config.final_logit_softcapping)
    # llama.cpp has the published models' attention scales built in, and knows 27B by its layers.
    built_in = config.hidden_size // config.num_attention_heads if config.num_hidden_layers == 62 else config.head_dim
    queries = Change(shift=1, scale=(built_in / config.query_pre_attn_scalar) ** 0.5)
    return Family(
        MODEL_ARCH.GEMMA3, metadata, changes={"attn_q_norm": queries, **dict.fromkeys(NORMS, Change(shift=1))}
    )
