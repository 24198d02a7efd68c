"""llama.cpp computes from our file what transformers computes from the checkpoint."""

import pytest
import torch
from support import oracle
from support.tiny import TEXT, edit_json, save_model
from transformers import AutoModelForCausalLM

from lookatmyquant.errors import InputError
from lookatmyquant.formats.families import llama
from lookatmyquant.formats.header import read_header
from lookatmyquant.formats.write import convert, gguf_layout
from lookatmyquant.model.source import open_source

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "llama": {},
    "untied float16": {"tie_word_embeddings": False, "dtype": torch.float16, "num_key_value_heads": 4},
    "sharded float32": {"dtype": torch.float32, "shard_size": "1MB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim and padded vocabulary": {"head_dim": 32, "vocab_size": 544},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "yarn rope": {"rope_parameters": YARN},
    "mistral": {"kind": "mistral", "sliding_window": None, "head_dim": 96, "tie_word_embeddings": False},
}


def divergence(llama_cpp, folder, path) -> torch.Tensor:
    """KL from transformers to llama.cpp at each position."""
    convert(open_source(folder), path)
    tokens, logits = oracle.logits(llama_cpp, path, TEXT)
    assert len(tokens) > 512
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens[None]).logits[0]
    expected, found = expected.log_softmax(-1), logits.log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1)


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_at_every_position(name, llama_cpp, tmp_path):
    folder = save_model(tmp_path / "model", **MODELS[name])
    assert divergence(llama_cpp, folder, tmp_path / "model.gguf").max() < 1e-3


@pytest.mark.parametrize("step", ["_paired", "_slowdowns"])
def test_the_comparison_notices_a_wrong_row_order_or_rope(step, llama_cpp, tmp_path, monkeypatch):
    right = getattr(llama, step)
    spoil = {"_paired": lambda order: order[order], "_slowdowns": lambda factors: factors**0}[step]
    monkeypatch.setattr(llama, step, lambda *arguments: spoil(right(*arguments)))
    folder = save_model(tmp_path / "model", **MODELS["llama3 rope"])
    assert divergence(llama_cpp, folder, tmp_path / "model.gguf").mean() > 0.05


def test_the_context_ends_where_a_sliding_window_starts_to_matter(llama_cpp, tmp_path):
    folder = save_model(tmp_path / "model", kind="mistral", sliding_window=128)
    kl = divergence(llama_cpp, folder, tmp_path / "model.gguf")
    assert read_header(tmp_path / "model.gguf").metadata["llama.context_length"] == 128
    assert kl[:128].max() < 1e-3 < kl[128:].mean()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ({"rope_parameters": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ({"rope_parameters": YARN | {"factor": None}}, "factor"),
        ({"max_position_embeddings": 2**40}, "context_length"),
        ({"model_type": "gemma"}, "gemma"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(fields, cause, tmp_path):
    edit_json(save_model(tmp_path) / "config.json", **fields)
    with pytest.raises(InputError, match=cause):
        gguf_layout(open_source(tmp_path), [])
