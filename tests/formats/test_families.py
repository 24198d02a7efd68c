"""Each family's file, run by llama.cpp and read back."""

import re

import gguf
import numpy as np
import pytest
import torch
from support import oracle
from support.families import FULL, QWEN35, SLIDING, TOKENIZERS, WRITTEN, reference, save_config, save_family
from support.tiny import TEXT

from lookatmyquant.errors import InputError
from lookatmyquant.formats import families
from lookatmyquant.formats.contents import gguf_contents
from lookatmyquant.formats.header import read_header
from lookatmyquant.formats.read import read_weights
from lookatmyquant.formats.write import convert, gguf_layout, write_gguf
from lookatmyquant.model import stored
from lookatmyquant.model.checkpoint import HEAD
from lookatmyquant.model.source import open_source, without_weights
from lookatmyquant.progress import shown

PROMPT = TEXT[:300]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SLOWED = {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e2}
SHALLOW = {"num_hidden_layers": 2, "full_attention_interval": 2}
NARROW = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
VARIANTS = {
    "qwen2 yarn": {"rope_scaling": YARN, "tie_word_embeddings": False},
    "qwen3_moe yarn": {"rope_scaling": YARN},
    "qwen3_5 yarn": SHALLOW | {"rope_parameters": QWEN35["rope_parameters"] | YARN, "mtp_num_hidden_layers": 0},
    "qwen3_5 three value heads a key": SHALLOW | {"linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    "qwen3_5 default sections": SHALLOW | {"rope_parameters": PLAIN, "head_dim": 256, "mtp_num_hidden_layers": 2},
    "gemma3 capped": {"sliding_window_pattern": 2, "num_hidden_layers": 3, "final_logit_softcapping": 2.0},
    "gemma3 other scale": {"query_pre_attn_scalar": 256, "rope_local_base_freq": 1e2, "tie_word_embeddings": False},
    "gemma3 no window": {"sliding_window_pattern": 1, "num_hidden_layers": 2},
    "gemma3 as deep as 27B": NARROW | {"num_hidden_layers": 62, "query_pre_attn_scalar": 32},
    "gemma4 capped": {"final_logit_softcapping": 2.0, "rope_parameters": {FULL: SLOWED, SLIDING: PLAIN}},
    "gemma4_moe not capped": {"final_logit_softcapping": None, "rope_parameters": {FULL: PLAIN, SLIDING: PLAIN}},
    "gpt2 square": {"n_inner": 256, "tie_word_embeddings": False, "dtype": torch.float32},
}


@pytest.fixture(scope="module", params=WRITTEN)
def source(request, tmp_path_factory):
    return open_source(save_family(tmp_path_factory.mktemp("family") / request.param, request.param))


def divergence(llama_cpp, path, model) -> torch.Tensor:
    """KL from transformers to llama.cpp at each position."""
    tokens, logits = oracle.logits(llama_cpp, path, PROMPT)
    expected = model(tokens[None]).logits[0].log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1)


def matrices(source) -> list[str]:
    return [name for name, shape in source.shapes.items() if len(shape) > 1]


def test_logits_agree(source, llama_cpp, tmp_path):
    convert(source, tmp_path / "a.gguf")
    assert divergence(llama_cpp, tmp_path / "a.gguf", reference(source.folder, source.folder.name)).mean() < 1e-3
    expected = {name: source.tensor(name).float() for name in source.shapes}
    torch.testing.assert_close(oracle.decoded(tmp_path / "a.gguf", source), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_agree_at_every_position(variant, llama_cpp, tmp_path):
    name = variant.split()[0]
    folder = save_family(tmp_path / "model", name, **{"dtype": torch.float16} | VARIANTS[variant])
    convert(open_source(folder), tmp_path / "a.gguf")
    assert divergence(llama_cpp, tmp_path / "a.gguf", reference(folder, name)).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "part", "kind"),
    [
        *(("qwen3_5", "rows", kind) for kind in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")),
        ("qwen3_5", "columns", "ssm_out"),
        ("gemma3", "changes", "attn_k_norm"),
    ],
)
def test_the_comparison_notices_a_step_left_out(name, part, kind, llama_cpp, tmp_path, monkeypatch):
    source = open_source(save_family(tmp_path / "model", name, **SHALLOW if name == "qwen3_5" else {}))
    family = families.FAMILIES[source.config.model_type](source.config)
    del getattr(family, part)[kind]
    monkeypatch.setitem(families.FAMILIES, source.config.model_type, lambda config: family)
    convert(source, tmp_path / "a.gguf")
    assert divergence(llama_cpp, tmp_path / "a.gguf", reference(source.folder, name)).max() > 2e-3


def test_a_quantized_file_is_what_llama_cpp_runs(source, llama_cpp, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK", 50_000)
    layout, path = gguf_layout(source, matrices(source)), tmp_path / "a.gguf"
    types = {piece.name: ("Q4_0", "Q5_1", "Q8_0")[i % 3] for i, piece in enumerate(layout.pieces)}

    def encoded():
        for slot in (slot for slot in gguf_contents(source).slots if slot.name in types):
            matrix = source.tensor(slot.parameter).float().numpy()
            matrix = matrix.swapaxes(-1, -2) if slot.parameter in source.transposed else matrix
            for axis, order in ((-2, slot.rows), (-1, slot.columns)):
                matrix = matrix if order is None else matrix.take(order, axis)
            yield slot.name, gguf.quantize(matrix.copy(), gguf.GGMLQuantizationType[types[slot.name]])

    write_gguf(path, source, types, encoded())
    assert path.stat().st_size == layout.file_bytes(types)
    assert not any(re.search("ffn_gate_inp|conv1d|position_embd|nextn", name) for name in types)
    weights, file = oracle.decoded(path, source), read_weights(path, source)
    for name, weight in weights.items():
        assert (weight - source.tensor(name)).norm() <= 0.12 * weight.norm()
        rows = torch.tensor([0, len(weight) // 2, len(weight) - 1]).unique()
        assert torch.equal(file.tensor(name, rows), weight[rows])
    # llama.cpp also rounds activations to 8 bits, which now and then changes a router's choice.
    assert divergence(llama_cpp, path, source.load(torch.float32, weights)).median() < 1e-3


def test_llama_quantizes_files_are_read(source, llama_cpp, tmp_path):
    convert(source, tmp_path / "a.gguf")
    llama_cpp("llama-quantize", tmp_path / "a.gguf", tmp_path / "b.gguf", "Q3_K_S", 1)
    for name, weight in oracle.decoded(tmp_path / "b.gguf", source).items():
        assert (weight - source.tensor(name)).norm() <= 0.2 * weight.norm()


def test_the_layout_reads_no_weights(source, monkeypatch):
    monkeypatch.setattr(stored.Stored, "read", None)
    layout = gguf_layout(open_source(source.folder), matrices(source))
    assert sum(np.prod(tensor.shape) for tensor in layout.tensors if tensor.sources) == layout.parameters


def test_what_is_never_run_has_a_safe_type(llama_cpp, tmp_path, capsys):
    source = open_source(save_family(tmp_path, "qwen3_5_moe", **SHALLOW, shared_expert_intermediate_size=80))
    with shown():
        write_gguf(tmp_path / "a.gguf", source, {}, [])
    assert re.search(r"multi-token.*BF16 or Q8_0.\n.*token_embd\.weight \(Q8_0\)", capsys.readouterr().err)
    header, layout = read_header(tmp_path / "a.gguf"), gguf_layout(source, [])
    types = {name: entry.type.name for name, entry in header.entries.items()}
    assert types == {tensor.name: tensor.fixed for tensor in layout.tensors}
    kinds = ("nextn.eh_proj", "ffn_up_exps", "ffn_down_shexp", "ffn_gate_inp", "nextn.hnorm")
    assert [types[f"blk.2.{kind}.weight"] for kind in kinds] == ["Q8_0", "Q8_0", "BF16", "F32", "F32"]
    assert [header.metadata[f"qwen35moe.{key}"] for key in ("block_count", "nextn_predict_layers")] == [3, 1]
    assert divergence(llama_cpp, tmp_path / "a.gguf", reference(tmp_path, "qwen3_5_moe")).median() < 0.01


def test_multi_token_prediction_has_its_own_values(tmp_path):
    source = open_source(save_family(tmp_path, "qwen3_5", **SHALLOW, dtype=torch.float16))
    convert(source, tmp_path / "a.gguf")
    found = oracle.tensors(tmp_path / "a.gguf")
    for name, parameter, shift in [
        ("nextn.eh_proj", "fc", 0),
        ("nextn.enorm", "pre_fc_norm_embedding", 1),
        ("nextn.hnorm", "pre_fc_norm_hidden", 1),
        ("nextn.shared_head_norm", "norm", 1),
        ("attn_q_norm", "layers.0.self_attn.q_norm", 1),
        ("ffn_down", "layers.0.mlp.down_proj", 0),
    ]:
        assert np.array_equal(found[f"blk.2.{name}.weight"], source.tensor(f"mtp.{parameter}.weight").float() + shift)
    save_config(tmp_path, "qwen3_5", **SHALLOW, mtp_num_hidden_layers=2)
    with pytest.raises(InputError, match=r"mtp\.layers\.1"):
        gguf_layout(open_source(tmp_path), [])


def as_others_write(name: str, tensors: dict, metadata: dict) -> None:
    if name == "gemma3_multimodal":
        tokens = metadata["tokenizer.ggml.tokens"][:513]
        metadata["tokenizer.ggml.tokens"] = [token.replace("▁▁", "  ") if token == "▁▁" else token for token in tokens]
        tensors["token_embd.weight"] = tensors["token_embd.weight"][:513]
    if name == "gemma4":
        tensors |= {f"blk.3.attn_{part}.weight": tensors[f"blk.1.attn_{part}.weight"] for part in ("k", "v", "k_norm")}
    if name == "gemma4_moe":
        gate, up = np.split(tensors.pop("blk.0.ffn_gate_up_exps.weight"), 2, axis=1)
        tensors |= {"blk.0.ffn_gate_exps.weight": gate, "blk.0.ffn_up_exps.weight": up}
    if name == "qwen3_5_moe":
        both = [tensors.pop(f"blk.0.ffn_{half}_exps.weight") for half in ("gate", "up")]
        tensors |= {"blk.0.ffn_gate_up_exps.weight": np.concatenate(both, axis=1), "rope_freqs.weight": both[0][0, 0]}
        tensors["blk.0.ffn_gate_inp_shexp.weight"] = tensors["blk.0.ffn_gate_inp_shexp.weight"][None]
        for key in [key for key in tensors if key.startswith("blk.4.")]:
            del tensors[key]


@pytest.mark.parametrize("name", ["gemma3_multimodal", "gemma4", "gemma4_moe", "qwen3_5_moe"])
def test_files_laid_out_as_by_llama_cpps_converter_are_read(name, tmp_path):
    source, ours = open_source(save_family(tmp_path, name, dtype=torch.float16)), tmp_path / "a.gguf"
    convert(source, ours)
    tensors, metadata = oracle.tensors(ours), read_header(ours).metadata
    as_others_write(name, tensors, metadata)
    theirs = oracle.write_file(tmp_path / "b.gguf", metadata, tensors)
    torch.testing.assert_close(oracle.decoded(theirs, source), oracle.decoded(ours, source), rtol=0, atol=0)
    assert torch.equal(read_weights(theirs, source).tensor(HEAD, slice(-70, None)), source.tensor(HEAD)[-70:].float())


def test_tables_are_written_and_read_in_blocks(tmp_path, monkeypatch):
    source = open_source(save_family(tmp_path, "gemma4", vocab_size=4096, dtype=torch.float32))
    real, sizes = stored.Stored.read, []

    def read(self, rows=None):
        sizes.append((values := real(self, rows)).nbytes)
        return values

    monkeypatch.setattr(stored, "BLOCK", 2**16)
    monkeypatch.setattr(stored.Stored, "read", read)
    convert(source, tmp_path / "a.gguf")
    assert source.fingerprint and max(sizes) <= 4 * 2**16
    sizes.clear()
    read_weights(tmp_path / "a.gguf", source).tensor("model.embed_tokens_per_layer.weight", torch.tensor([5, 4000]))
    assert sizes == [2 * 1024 * 2]


def test_a_position_table_too_large_for_f16_is_refused(tmp_path, monkeypatch):
    source = open_source(save_family(tmp_path, "gpt2"))
    monkeypatch.setattr(source, "tensor", lambda name, rows, real=source.tensor: real(name, rows) * 1e6)
    with pytest.raises(InputError, match="wpe"):
        write_gguf(tmp_path / "a.gguf", source, {}, [])


def described(folder, name, **settings):
    TOKENIZERS["gpt2"](folder)
    save_config(folder, name, **settings)
    return without_weights(folder, name)


def test_a_window_that_llama_cpp_ignores_ends_the_context(tmp_path):
    source = described(tmp_path, "qwen2", use_sliding_window=True, sliding_window=128, max_window_layers=1)
    assert gguf_contents(source).metadata["qwen2.context_length"] == 128


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "5 of 4"),
        ("qwen3_5", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen3_5", {"layer_types": [FULL, *["linear_attention"] * 3]}, "layer_types"),
        ("qwen3_5", {"rope_parameters": PLAIN | {"mrope_section": [4, 2, 2]}}, "mrope_section"),
        ("gemma3", {"num_hidden_layers": 5}, "layer_types"),
        ("gemma4_moe", {"top_k_experts": None}, "experts"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma4", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}, "own keys"),
        ("gemma4", {"vocab_size_per_layer_input": 256}, "vocab_size_per_layer_input"),
        ("gemma4", {"rope_parameters": {FULL: SLOWED, SLIDING: SLOWED}}, "rope"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse"),
        ("gpt2", {"activation_function": "relu"}, "relu"),
        ("granite", {}, "granite.*--base"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(name, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        gguf_layout(described(tmp_path, name, **settings), [])
