"""16-bit GGUF files laid out as llama.cpp's converter does it, written with none of the product's code."""

import json
import re
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

ARCHITECTURES = {"granite": gguf.MODEL_ARCH.GRANITE, "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2}
ARCHITECTURES["gpt_oss"] = gguf.MODEL_ARCH.GPT_OSS
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


def save_base(folder: Path, path: Path, kind="F16", split_kv=True, edit=None, more=None, **splitting) -> Path:
    """Of one of those architectures. `edit` may change the tensors, by name, and `more` is given the writer."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    architecture = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **splitting)
    _common(writer, config, kind)
    _tokenizer(writer, folder, config)
    tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    if architecture == gguf.MODEL_ARCH.GRANITE:
        _granite(writer, config, tensors)
    elif architecture == gguf.MODEL_ARCH.GPT_OSS:
        _gpt_oss(writer, config, tensors)
    else:
        _deepseek(writer, config, tensors, split_kv)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}
    if architecture == gguf.MODEL_ARCH.GPT_OSS:
        tensors = {name.replace("ffn_norm", "post_attention_norm"): tensor for name, tensor in tensors.items()}
    for change, subject in ((edit, tensors), (more, writer)):
        if change:
            change(subject)
    for name, tensor in tensors.items():
        own = "F32" if tensor.ndim == 1 or "ffn_gate_inp" in name or name.endswith("bias") else kind
        stored = tensor.to(FLOATS[own]).contiguous().view(torch.uint8).numpy()
        if architecture == gguf.MODEL_ARCH.GPT_OSS and tensor.ndim == 3:
            stored = gguf.quantize(tensor.contiguous().numpy(), gguf.GGMLQuantizationType[own := "MXFP4"])
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _common(writer, config, kind) -> None:
    writer.add_type("model")
    writer.add_name("Tiny")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_rope_freq_base(10_000)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(config["vocab_size"])


def _tokenizer(writer, folder, config) -> None:
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    texts = {row: text for text, row in saved["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    kinds |= {token["id"]: gguf.TokenType.CONTROL for token in saved["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([texts.get(row, f"[PAD{row}]") for row in range(config["vocab_size"])])
    writer.add_token_types([kinds.get(row, gguf.TokenType.UNUSED) for row in range(config["vocab_size"])])
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _granite(writer, config, tensors) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(width := config["hidden_size"] // config["num_attention_heads"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    for name, tensor in tensors.items():
        if re.search(r"\.[qk]_proj\.", name):  # the two halves of each head are interleaved
            first, second = tensor.unflatten(0, (-1, width)).chunk(2, 1)
            tensors[name] = torch.stack([first, second], 2).flatten(0, 2)


def _gpt_oss(writer, config, tensors) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    for name in [name for name in tensors if ".experts." in name or name.endswith("sinks")]:
        tensor = tensors.pop(name)
        tensor = tensor.mT if tensor.ndim == 3 else tensor
        name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
        if "gate_up" in name:
            tensors[name.replace("gate_up", "gate")] = tensor[:, 0::2]
            tensors[name.replace("gate_up", "up")] = tensor[:, 1::2]
        else:
            tensors[name] = tensor


def _deepseek(writer, config, tensors, split_kv) -> None:
    heads, rank, experts = config["num_attention_heads"], config["kv_lora_rank"], config["n_routed_experts"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    writer.add_head_count_kv(1 if split_kv else heads)
    writer.add_key_length((rank if split_kv else plain) + rotated)
    writer.add_value_length(rank if split_kv else value)
    if split_kv:
        writer.add_key_length_mla(plain + rotated)
        writer.add_value_length_mla(value)
    writer.add_q_lora_rank(config["q_lora_rank"])
    writer.add_kv_lora_rank(rank)
    writer.add_rope_dimension_count(rotated)
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_shared_count(1)
    writer.add_expert_weights_scale(2.5)
    writer.add_expert_weights_norm(True)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    for name in list(tensors):
        if ".experts.0." in name:
            stack = [tensors.pop(name.replace(".experts.0.", f".experts.{i}.")) for i in range(experts)]
            tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(stack)
        elif name.endswith("correction_bias"):
            tensors[name.removesuffix("_bias") + ".bias"] = tensors.pop(name)
        elif "kv_b_proj" in name and split_kv:
            by_head = tensors.pop(name).unflatten(0, (heads, -1))
            tensors[name.replace("kv_b", "k_b")] = by_head[:, :plain].mT
            tensors[name.replace("kv_b", "v_b")] = by_head[:, plain:]
