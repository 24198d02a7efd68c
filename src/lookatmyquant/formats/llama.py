"""Llama and Mistral."""

from typing import Any

import numpy as np
from gguf import MODEL_ARCH, Keys
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import InputError
from .family import Family
from .header import Metadata

# llama.cpp's llama architecture has these YaRN settings built in.
YARN_FIXED = {"attention_factor": None, "mscale_all_dim": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def llama(config: Any) -> Family:
    if config.hidden_act not in ("silu", "swish"):
        raise InputError(f"llama.cpp runs Llama models with SiLU, not {config.hidden_act!r}. Use another model.")
    rope, heads, kv_heads = config.rope_parameters, config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads or config.head_dim % 2:
        raise InputError("config.json needs an even head_dim, and key-value heads that divide the heads. Correct it.")
    # llama.cpp attends to every position, which matches a sliding window only while the context fits inside it.
    window = config.sliding_window if config.model_type == "mistral" else None
    metadata: Metadata = {
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.LLM.CONTEXT_LENGTH: min(config.max_position_embeddings, window or config.max_position_embeddings),
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        Keys.LLM.VOCAB_SIZE: config.vocab_size,
        Keys.Attention.HEAD_COUNT: heads,
        Keys.Attention.HEAD_COUNT_KV: kv_heads,
        Keys.Attention.KEY_LENGTH: config.head_dim,
        Keys.Attention.VALUE_LENGTH: config.head_dim,
        Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
        Keys.Rope.DIMENSION_COUNT: config.head_dim,
        Keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
        **_rope_scaling(rope),
    }
    row_orders = {"attn_q": _paired(heads, config.head_dim), "attn_k": _paired(kv_heads, config.head_dim)}
    constants = {"rope_freqs.weight": _slowdowns(config)} if rope["rope_type"] == "llama3" else {}
    return Family(MODEL_ARCH.LLAMA, metadata, row_orders, constants)


def _paired(heads: int, width: int) -> np.ndarray:
    """transformers rotates a head's row i with row i + width/2; llama.cpp rotates neighbours."""
    return np.arange(heads * width).reshape(heads, 2, width // 2).swapaxes(1, 2).ravel()


def _rope_scaling(rope: dict[str, Any]) -> Metadata:
    kind = rope["rope_type"]
    if kind not in ("default", "llama3", "linear", "yarn") or rope.get("partial_rotary_factor", 1) != 1:
        raise InputError(
            f"The rope scaling {rope} cannot be written to GGUF. Use a model with none, linear, llama3 or yarn."
        )
    if kind in ("default", "llama3"):
        return {}
    if not isinstance(rope["factor"], int | float) or rope["factor"] < 1:
        raise InputError(f"The rope scaling {rope} needs a factor of at least 1. Set it in config.json.")
    scaling: Metadata = {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
    if kind == "yarn":
        if changed := [key for key, value in YARN_FIXED.items() if rope.get(key) not in (None, value)]:
            raise InputError(f"llama.cpp ignores YaRN's {changed[0]}. Use a model that leaves it at its default.")
        scaling[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
    return scaling


def _slowdowns(config: Any) -> np.ndarray:
    """Llama 3's scaling, as the number that llama.cpp divides each rotation's frequency by."""
    plain = float(config.rope_parameters["rope_theta"]) ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    return (plain / scaled.numpy()).astype(np.float32)
