"""Qwen3 and Qwen3 MoE."""

from typing import Any

from gguf import MODEL_ARCH

from .common import SILU, decoder, experts, require, rotation
from .family import Family


def qwen3(config: Any) -> Family:
    require(config, hidden_act=SILU, attention_bias=(False,))
    return Family(MODEL_ARCH.QWEN3, decoder(config, config.sliding_window) | rotation(config.rope_parameters))


def qwen3_moe(config: Any) -> Family:
    require(config, norm_topk_prob=(True,), decoder_sparse_step=(1,), mlp_only_layers=([],))
    metadata = qwen3(config).metadata | experts(config, config.num_experts_per_tok)
    return Family(MODEL_ARCH.QWEN3MOE, metadata, names={"mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight"})
