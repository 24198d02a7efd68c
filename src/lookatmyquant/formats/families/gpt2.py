"""GPT-2."""

from typing import Any

from gguf import MODEL_ARCH, Keys

from ..header import Metadata
from .common import GELU, require
from .family import Family


def gpt2(config: Any) -> Family:
    require(config, activation_function=GELU, add_cross_attention=(False,))
    require(config, scale_attn_weights=(True,), scale_attn_by_inverse_layer_idx=(False,))
    metadata: Metadata = {
        Keys.LLM.BLOCK_COUNT: config.n_layer,
        Keys.LLM.CONTEXT_LENGTH: config.n_positions,
        Keys.LLM.EMBEDDING_LENGTH: config.n_embd,
        Keys.LLM.FEED_FORWARD_LENGTH: config.n_inner or 4 * config.n_embd,
        Keys.Attention.HEAD_COUNT: config.n_head,
        Keys.Attention.LAYERNORM_EPS: float(config.layer_norm_epsilon),
    }
    return Family(MODEL_ARCH.GPT2, metadata, fixed={"position_embd": "F16"})
