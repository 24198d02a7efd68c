"""The settings that most families share."""

from typing import Any

from gguf import Keys

from ...errors import InputError
from ..header import Metadata

SILU = ("silu", "swish")
GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")  # all are the tanh approximation
FULL = "full_attention"

# llama.cpp has these YaRN settings built in.
YARN_FIXED = {"attention_factor": None, "mscale_all_dim": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def differs(reason: str) -> InputError:
    return InputError(f"llama.cpp would not run this model as transformers does: {reason}. Use another model.")


def require(config: Any, **allowed: tuple[Any, ...]) -> None:
    """Refuse a config with a setting that llama.cpp has built in otherwise."""
    for setting, values in allowed.items():
        if (value := getattr(config, setting)) not in values:
            raise differs(f"its {setting} is {value!r}, not {values[0]!r}")


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def decoder(config: Any, window: int | None = None) -> Metadata:
    """A stack of rotary attention and RMS norms. Give a sliding `window` that llama.cpp will not apply."""
    heads, kv_heads, width = config.num_attention_heads, config.num_key_value_heads, head_width(config)
    if heads % kv_heads or width % 2:
        raise InputError("config.json needs an even head_dim, and key-value heads that divide the heads. Correct it.")
    return {
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        # Attending to every position matches a sliding window only while the context fits inside it.
        Keys.LLM.CONTEXT_LENGTH: min(config.max_position_embeddings, window or config.max_position_embeddings),
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.FEED_FORWARD_LENGTH: getattr(config, "intermediate_size", 0),
        Keys.LLM.VOCAB_SIZE: config.vocab_size,
        Keys.Attention.HEAD_COUNT: heads,
        Keys.Attention.HEAD_COUNT_KV: kv_heads,
        Keys.Attention.KEY_LENGTH: width,
        Keys.Attention.VALUE_LENGTH: width,
        Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
        Keys.Rope.DIMENSION_COUNT: width,
    }


def experts(config: Any, used: int | None) -> Metadata:
    if used is None or not 0 < used <= config.num_experts:
        raise InputError(f"config.json picks {used} of {config.num_experts} experts for each token. Correct it.")
    return {
        Keys.LLM.EXPERT_COUNT: config.num_experts,
        Keys.LLM.EXPERT_USED_COUNT: used,
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size,
    }


def rotation(rope: dict[str, Any], kinds: tuple[str, ...] = ("linear", "yarn"), partial: bool = False) -> Metadata:
    """`kinds` are the scalings that the family has in llama.cpp. It writes any but linear and YaRN as a tensor."""
    kind = rope["rope_type"]
    if kind not in ("default", *kinds) or not (partial or rope.get("partial_rotary_factor", 1) == 1):
        raise InputError(
            f"The rope scaling {rope} cannot be written to GGUF. Use a model with {' or '.join(['none', *kinds])}."
        )
    metadata: Metadata = {Keys.Rope.FREQ_BASE: float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        if not isinstance(rope["factor"], int | float) or rope["factor"] < 1:
            raise InputError(f"The rope scaling {rope} needs a factor of at least 1. Set it in config.json.")
        metadata |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
    if kind == "yarn":
        if changed := [key for key, value in YARN_FIXED.items() if rope.get(key) not in (None, value)]:
            raise InputError(f"llama.cpp ignores YaRN's {changed[0]}. Use a model that leaves it at its default.")
        metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = int(rope["original_max_position_embeddings"])
    return metadata


def period(config: Any) -> int:
    """n, where every nth layer has full attention and no other does."""
    full = [layer for layer, kind in enumerate(config.layer_types) if kind == FULL]
    if not full or full != list(range(full[0], config.num_hidden_layers, full[0] + 1)):
        raise differs("its layer_types do not give full attention to every nth layer")
    return full[0] + 1
