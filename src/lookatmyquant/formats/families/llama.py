"""Llama and Mistral."""

from typing import Any

import numpy as np
from gguf import MODEL_ARCH
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .common import SILU, decoder, require, rotation
from .family import Family


def llama(config: Any) -> Family:
    require(config, hidden_act=SILU)
    rope, window = config.rope_parameters, config.sliding_window if config.model_type == "mistral" else None
    return Family(
        MODEL_ARCH.LLAMA,
        decoder(config, window) | rotation(rope, ("linear", "llama3", "yarn")),
        rows={
            "attn_q": _paired(config.num_attention_heads, config.head_dim),
            "attn_k": _paired(config.num_key_value_heads, config.head_dim),
        },
        constants={"rope_freqs.weight": _slowdowns(config)} if rope["rope_type"] == "llama3" else {},
    )


def _paired(heads: int, width: int) -> np.ndarray:
    """transformers rotates a head's row i with row i + width/2; llama.cpp rotates neighbours."""
    return np.arange(heads * width).reshape(heads, 2, width // 2).swapaxes(1, 2).ravel()


def _slowdowns(config: Any) -> np.ndarray:
    """Llama 3's scaling, as the number that llama.cpp divides each rotation's frequency by."""
    plain = float(config.rope_parameters["rope_theta"]) ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    return (plain / scaled.numpy()).astype(np.float32)
