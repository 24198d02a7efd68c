"""Qwen3.5, dense and MoE. Most of its layers are recurrent: gated delta networks."""

from dataclasses import replace
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, Keys

from ..slot import Change
from .common import SILU, decoder, differs, experts, period, require, rotation
from .family import Family

NORMS = ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm")  # ssm_norm adds no 1
MTP_NORMS = ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")


def qwen3_5(config: Any) -> Family:
    width, groups, heads = config.linear_key_head_dim, config.linear_num_key_heads, config.linear_num_value_heads
    require(config, hidden_act=SILU, attention_bias=(False,), linear_value_head_dim=(width,))
    if groups < 1 or heads % groups:
        raise differs("its linear_num_key_heads do not divide its linear_num_value_heads")
    rope = config.rope_parameters
    rotated = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    metadata = decoder(config) | rotation(rope, ("yarn",), partial=True)
    metadata |= {
        Keys.Rope.DIMENSION_COUNT: rotated,
        Keys.Rope.DIMENSION_SECTIONS: _sections(rope.get("mrope_section", [11, 11, 10]), rotated // 2),
        Keys.LLM.FULL_ATTENTION_INTERVAL: period(config),
        Keys.SSM.CONV_KERNEL: config.linear_conv_kernel_dim,
        Keys.SSM.STATE_SIZE: width,
        Keys.SSM.GROUP_COUNT: groups,
        Keys.SSM.TIME_STEP_RANK: heads,
        Keys.SSM.INNER_SIZE: heads * width,
    }
    # transformers keeps the value heads of one key head together; llama.cpp deals them out in turn.
    values = np.arange(heads * width).reshape(groups, -1, width).swapaxes(0, 1).ravel()
    mixed = np.concatenate([np.arange(2 * groups * width), 2 * groups * width + values])  # queries, keys, values
    by_head = dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"], values[::width] // width)
    return Family(
        MODEL_ARCH.QWEN35,
        metadata,
        rows={"attn_qkv": mixed, "ssm_conv1d": mixed, "attn_gate": values, **by_head},
        columns={"ssm_out": values},
        changes={"ssm_a": Change(scale=-1, exponential=True), **dict.fromkeys(NORMS + MTP_NORMS, Change(shift=1))},
        names={"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"},
    )


def qwen3_5_moe(config: Any) -> Family:
    dense = qwen3_5(config)
    metadata = dense.metadata | experts(config, config.num_experts_per_tok)
    metadata[Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH] = config.shared_expert_intermediate_size
    return replace(dense, architecture=MODEL_ARCH.QWEN35MOE, metadata=metadata)


def _sections(sections: list[int], pairs: int) -> np.ndarray:
    """How many rotations follow time, height and width, which take turns. llama.cpp does not turn any left over."""
    if len(sections) != 3 or not all(isinstance(count, int) and 0 < count < 2**16 for count in sections):
        raise differs(f"its mrope_section is {sections}, not three counts")
    if any(turn // 3 >= sections[turn % 3] for turn in range(min(pairs, sum(sections)))):
        raise differs(f"its mrope_section {sections} does not take turns evenly")
    return np.array([*sections, 0], np.int32)
