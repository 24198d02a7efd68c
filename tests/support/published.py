"""The text settings of published models, as changes to the tiny recipe of their family."""

from .families import FULL, QWEN35, SLIDING


def sizes(layers: int, width: int, hidden: int, heads: int, kv_heads: int, **more) -> dict:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(keys, (layers, width, hidden, heads, kv_heads), strict=True)) | more


GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "vocab_size": 262144}
PUBLISHED = {
    "Qwen2.5-72B": ("qwen2", sizes(80, 8192, 29568, 64, 8, vocab_size=152064, tie_word_embeddings=False)),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        sizes(48, 2048, 6144, 32, 4, head_dim=128, vocab_size=151936)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "Qwen3.5-35B-A3B": (
        "qwen3_5_moe",
        sizes(40, 2048, 512, 16, 2, head_dim=256, vocab_size=248320, shared_expert_intermediate_size=512)
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"rope_parameters": QWEN35["rope_parameters"] | {"mrope_section": [11, 11, 10]}},
    ),
    "gemma-3-27b": (
        "gemma3_multimodal",
        sizes(62, 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024, vocab_size=262208),
    ),
    "gemma-4-E2B": (
        "gemma4",
        sizes(35, 1536, 6144, 8, 1, **GEMMA4, sliding_window=512, num_kv_shared_layers=20)
        | {"layer_types": ([SLIDING] * 4 + [FULL]) * 7},
    ),
    "gemma-4-26B-A4B": (
        "gemma4_moe",
        sizes(30, 2816, 2112, 16, 8, **GEMMA4, sliding_window=1024, num_global_key_value_heads=2)
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"layer_types": ([SLIDING] * 5 + [FULL]) * 5},
    ),
}
