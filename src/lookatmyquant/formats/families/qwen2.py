"""Qwen2 and Qwen2.5."""

from typing import Any

from gguf import MODEL_ARCH

from .common import SILU, decoder, differs, head_width, require, rotation
from .family import Family


def qwen2(config: Any) -> Family:
    require(config, hidden_act=SILU)
    if head_width(config) * config.num_attention_heads != config.hidden_size:
        raise differs("its head_dim times its heads is not its hidden_size")
    return Family(MODEL_ARCH.QWEN2, decoder(config, config.sliding_window) | rotation(config.rope_parameters))
