"""A seeded tiny checkpoint of each family, with its config, tensors and tokenizer laid out as published ones are."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import torch
from huggingface_hub import save_torch_state_dict
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_WORDS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_WORDS
from transformers.pytorch_utils import Conv1D

from .tiny import TEXT, VOCABULARY, byte_level_tokenizer, save_tokenizer

SLIDING, FULL = "sliding_attention", "full_attention"
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = COMMON | {"rope_theta": 1e6, "rope_scaling": None, "use_sliding_window": False, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "tie_word_embeddings": False}
QWEN35 = COMMON | {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
GEMMA = COMMON | {"head_dim": 64, "sliding_window": 32, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 64}
GEMMA4 = GEMMA | {"global_head_dim": 128, "final_logit_softcapping": 30.0, "tie_word_embeddings": True}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN35_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}


@dataclass(frozen=True)
class Recipe:
    kind: str  # model_type
    text: dict
    tokenizer: str = "gpt2"
    outer: dict = field(default_factory=dict)  # the rest of a multimodal model's config
    one_by_one: str | None = None  # matches the stacks whose experts are stored as separate tensors


FAMILIES = {
    "llama": Recipe("llama", COMMON | {"tie_word_embeddings": True}),
    "mistral": Recipe("mistral", COMMON | {"sliding_window": None}),
    "qwen2": Recipe("qwen2", QWEN, "qwen2"),
    "qwen3": Recipe("qwen3", QWEN | {"head_dim": 128}, "qwen2"),
    "qwen3_moe": Recipe("qwen3_moe", QWEN | EXPERTS | {"head_dim": 64, "norm_topk_prob": True}, "qwen2", {}, ""),
    "qwen3_5": Recipe("qwen3_5", QWEN35, "qwen35", {"vision_config": QWEN35_TOWER | {"out_hidden_size": 256}}),
    "qwen3_5_moe": Recipe(
        "qwen3_5_moe",
        QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 256},
        "qwen35",
        {"vision_config": QWEN35_TOWER | {"out_hidden_size": 256}},
        "mtp",
    ),
    "gemma3": Recipe("gemma3_text", GEMMA3 | {"sliding_window_pattern": 6, "rope_local_base_freq": 1e4}, "gemma3"),
    "gemma3_multimodal": Recipe(
        "gemma3",
        GEMMA3 | {"vocab_size": VOCABULARY + 64, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "gemma3",
        {
            "vision_config": TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": VOCABULARY,
            "eos_token_id": [1, 6],
        },
    ),
    "gemma4": Recipe(
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_key_value_heads": 1}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 256},
        "gemma4",
        {"vision_config": GEMMA4_TOWER, "audio_config": TOWER | {"subsampling_conv_channels": [8, 4]}},
    ),
    "gemma4_moe": Recipe(
        "gemma4",
        GEMMA4
        | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        "gemma4",
        {"vision_config": GEMMA4_TOWER, "audio_config": None},
    ),
    "gpt2": Recipe(
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 2048}
        | {"bos_token_id": 0, "eos_token_id": 0},
    ),
    "deepseek_v3": Recipe(
        "deepseek_v3",
        COMMON
        | {"num_key_value_heads": 4, "q_lora_rank": 256, "kv_lora_rank": 256}
        | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_group": 1, "topk_group": 1}
        | {"num_nextn_predict_layers": 0, "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.Model"}},
        one_by_one="",
    ),
    "gpt_oss": Recipe(
        "gpt_oss",
        COMMON
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "sliding_window": 32, "rms_norm_eps": 1e-6}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    ),
    "granite": Recipe(
        "granite",
        COMMON
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 2.0}
        | {"tie_word_embeddings": True},
    ),
}
WRITTEN = [name for name in FAMILIES if name not in ("deepseek_v3", "gpt_oss", "granite")]  # with no base file
# Settings that leave one layer of each kind, for the families whose published pattern takes more.
SHALLOW = {
    "qwen3_5": {"num_hidden_layers": 2, "full_attention_interval": 2},
    "qwen3_5_moe": {"num_hidden_layers": 2, "full_attention_interval": 2},
    "gemma3": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "gemma3_multimodal": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
}


def save_family(folder: Path, name: str, dtype=torch.bfloat16, seed=0, shard_size="1GB", **settings) -> Path:
    """`settings` replace fields of the text model's config."""
    recipe = FAMILIES[name]
    TOKENIZERS[recipe.tokenizer](folder)
    save_config(folder, name, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = _maker(recipe).from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        tensors = {key: _random(model, key, tensor) for key, tensor in model.state_dict().items()}
        tensors = _as_published(tensors, model.config.get_text_config(), recipe)
    tensors = {key: tensor.to(dtype).clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_torch_state_dict(tensors, folder, max_shard_size=shard_size)
    return folder


def save_config(folder: Path, name: str, **settings) -> None:
    recipe = FAMILIES[name]
    fields = recipe.text | settings
    if recipe.kind == "gemma4":
        fields = {"vocab_size_per_layer_input": fields["vocab_size"]} | fields
    if recipe.outer:
        tied = {key: fields[key] for key in fields.keys() & {"tie_word_embeddings"}}
        fields = recipe.outer | tied | {"text_config": fields | {"model_type": f"{recipe.kind}_text"}}
    (folder / "config.json").write_text(json.dumps(fields | {"model_type": recipe.kind}, indent=1), encoding="utf-8")


def reference(folder: Path, name: str) -> torch.nn.Module:
    """The whole checkpoint as transformers itself loads it, in float32."""
    model, report = _maker(FAMILIES[name]).from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.requires_grad_(False)


def _maker(recipe: Recipe):
    return AutoModelForImageTextToText if recipe.outer else AutoModelForCausalLM


def _random(model, key: str, start: torch.Tensor) -> torch.Tensor:
    """Large enough that attention is sharp, so a wrong row order or rotation shows in the logits."""
    noise, kind = torch.randn(start.shape), model.config.model_type
    if key.endswith("A_log"):
        return noise - 2  # a slow decay, so that the recurrent state matters
    if kind == "gemma4" and key.endswith("k_norm.weight"):
        return (1 + 0.2 * noise) * 2 * len(start) ** -0.5  # nothing else scales its attention
    if start.ndim < 2:
        return start + 0.2 * noise  # a norm starts at 0 or 1, as its family has it
    inputs = start.shape[0 if isinstance(model.get_submodule(key.rpartition(".")[0]), Conv1D) else -1]
    return noise * (1 if kind.startswith("gemma") and "embed_tokens" in key else 1.5) * inputs**-0.5


def _as_published(tensors: dict, config, recipe: Recipe) -> dict:
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if getattr(config, "mtp_num_hidden_layers", 0):
        tensors |= _mtp(tensors, config)
    if recipe.kind == "gemma4":  # layers that share keys and values still have tensors for their own
        for layer in range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers):
            like = config.layer_types.index(config.layer_types[layer])
            tensors |= _copies(tensors, rf"(?<=language_model\.layers\.){like}(?=\.self_attn\.[kv]_)", str(layer))
    if recipe.kind == "gpt_oss":  # its experts hold only values that MXFP4 has
        for key in [key for key in tensors if ".experts." in key and key.endswith("_proj")]:
            packed = gguf.quantize(tensors[key].mT.contiguous().numpy(), kind := gguf.GGMLQuantizationType.MXFP4)
            tensors[key] = torch.from_numpy(gguf.dequantize(packed, kind)).mT
    if recipe.kind == "gpt2":
        masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(config.n_layer)}
        tensors = {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()} | masks
    if recipe.kind == "gemma3":
        moves = {r"^model\.": "", r"^language_model\.": "language_model.model.", "^lm_head": "language_model.lm_head"}
        for old, new in (moves | {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."}).items():
            tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    if recipe.one_by_one is not None:
        for key in [key for key in tensors if key.startswith(recipe.one_by_one) and ".experts." in key]:
            stem, parts = key.rpartition(".")[0], key.rpartition(".")[2].split("_")[:-1]
            for expert, fused in enumerate(tensors.pop(key)):
                for part, matrix in zip(parts, fused.chunk(len(parts)), strict=True):
                    tensors[f"{stem}.{expert}.{part}_proj.weight"] = matrix
    return tensors


def _mtp(tensors: dict, config) -> dict:
    width, like = config.hidden_size, config.layer_types.index(FULL)
    norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    added = {f"mtp.{norm}.weight": 0.2 * torch.randn(width) for norm in norms}
    for layer in range(config.mtp_num_hidden_layers):
        added |= _copies(tensors, rf"^model\.language_model\.layers\.{like}\.", f"mtp.layers.{layer}.")
    return added | {"mtp.fc.weight": torch.randn(width, 2 * width) / (2 * width) ** 0.5}


def _copies(tensors: dict, pattern: str, new: str) -> dict:
    return {re.sub(pattern, new, key): tensor.flip(-1) for key, tensor in tensors.items() if re.search(pattern, key)}


def _save_qwen_tokenizer(folder: Path, words: str) -> None:
    tokenizer = byte_level_tokenizer(VOCABULARY - 8)  # there are more rows than tokens
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(words), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.add_special_tokens(["<|vision_start|>", "<|vision_end|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    save_tokenizer(folder, tokenizer, bos_token=None, pad_token="<|endoftext|>")


def save_gemma_tokenizer(folder: Path, version: int, size: int = VOCABULARY, text: str = TEXT[:420]) -> None:
    """SentencePiece's BPE as tokenizer.json. Gemma 3 adds its runs of white space as tokens, and one beyond `size`."""
    opening, closing = ("<start_of_turn>", "<end_of_turn>") if version == 3 else ("<|turn>", "<turn|>")
    images = ["<start_of_image>", "<end_of_image>"] if version == 3 else ["<|image>", "<image|>"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", opening, closing, *images]
    special += ["<|channel>", "<channel|>"] if version == 4 else []
    runs = [(blank * left, blank) for blank in "\n▁" for left in (1, 2)]
    fixed = [*special, "<table>", "\n", *map("".join, runs), *(f"<0x{byte:02X}>" for byte in range(256))]

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    learner.train_from_iterator([text], trainers.BpeTrainer(vocab_size=size - len(fixed), show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = [*fixed, *sorted(learnt["vocab"], key=learnt["vocab"].get)]
    tokens += [f"<unused{i}>" for i in range(size - len(tokens))]
    merges = [*runs, *map(tuple, learnt["merges"])]
    vocabulary = {token: row for row, token in enumerate(tokens)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(special)
    settings = {"tokenizer_class": "GemmaTokenizer", **{f"{role}_token": f"<{role}>" for role in ROLES}}
    if version == 3:
        tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ["<table>", "\n", *map("".join, runs)]])
        tokenizer.add_special_tokens(["<image_soft_token>"])
        settings["extra_special_tokens"] = {"boi_token": images[0], "image_token": "<image_soft_token>"}
    template = (
        "{{ bos_token }}{% for message in messages %}OPEN{{ message['role'] }}\n{{ message['content'] }}CLOSE\n"
        "{% endfor %}{% if add_generation_prompt %}OPENmodel\n{% endif %}"
    )
    template = template.replace("OPEN", opening).replace("CLOSE", closing)
    save_tokenizer(folder, tokenizer, chat_template=template, **settings)


ROLES = ("pad", "eos", "bos", "unk")
TOKENIZERS = {
    "gpt2": lambda folder: save_tokenizer(folder, byte_level_tokenizer()),
    "qwen2": lambda folder: _save_qwen_tokenizer(folder, QWEN2_WORDS),
    "qwen35": lambda folder: _save_qwen_tokenizer(folder, QWEN35_WORDS),
    "gemma3": lambda folder: save_gemma_tokenizer(folder, 3),
    "gemma4": lambda folder: save_gemma_tokenizer(folder, 4),
}
