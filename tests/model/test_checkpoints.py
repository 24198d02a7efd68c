"""Every family's checkpoint is read as transformers reads it."""

import hashlib
import json
import pickle
import re

import pytest
import torch
from safetensors.torch import load, save_file
from support.families import FAMILIES, reference, save_family
from support.tiny import TEXT, edit_json, save_weights

from lookatmyquant.errors import InputError
from lookatmyquant.model import stored
from lookatmyquant.model.config import skeleton
from lookatmyquant.model.source import open_source, without_weights
from lookatmyquant.progress import shown


def tensors_in(folder) -> dict[str, torch.Tensor]:
    return load((folder / "model.safetensors").read_bytes())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_text_model_is_transformers_own(name, tmp_path):
    source = open_source(save_family(tmp_path / "model", name, shard_size="2MB"))
    tokens = torch.tensor([source.tokenizer.encode(TEXT[:100])])
    model = source.load(torch.float32)
    torch.testing.assert_close(model(tokens).logits, reference(source.folder, name)(tokens).logits)

    state = skeleton(source.config).state_dict()
    assert source.shapes == {key: state[key].shape for key in state if key in source.shapes or key != "lm_head.weight"}
    assert model.get_parameter(next(iter(source.shapes))) is model.get_input_embeddings().weight
    assert bool(source.mtp) == name.startswith("qwen3_5")
    assert all(".c_" in key or ".experts." in key for key in source.transposed)
    assert len(source.transposed) == {"gpt2": 8, "gpt_oss": 4}.get(name, 0)

    generator, copy = torch.Generator().manual_seed(0), pickle.loads(pickle.dumps(source))
    for key, shape in (source.shapes | source.mtp).items():
        whole = source.tensor(key)
        assert (whole.shape, whole.dtype) == (shape, source.dtype(key))
        for rows in (slice(1, 3), torch.randint(shape[0], (5,), generator=generator), slice(0, 0)):
            assert torch.equal(copy.tensor(key, rows), whole[rows])

    for file, content in source.files().items():
        (tmp_path / file).write_bytes(content)
    assert without_weights(tmp_path, "bare").shapes == source.shapes


@pytest.mark.parametrize(
    ("name", "said"),
    [("gemma4", "vision and audio weights|never reads"), ("qwen3_5", "vision weights"), ("deepseek_v3", "not run")],
)
def test_what_is_left_out_is_said_once(name, said, tmp_path, capsys):
    save_family(tmp_path, name)
    with shown():
        assert open_source(tmp_path).fingerprint
    assert re.findall(said, capsys.readouterr().err) == said.split("|")


def test_the_fingerprint_hashes_each_tensors_bytes(tiny_model, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK", 1000)
    source = open_source(tiny_model)
    contents = source.files() | {key: value.view(torch.uint8).numpy() for key, value in tensors_in(tiny_model).items()}
    hashes = {key: hashlib.sha256(content).hexdigest() for key, content in contents.items()}
    assert source.fingerprint == hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def test_fused_experts_are_the_same_model(tmp_path):
    source = open_source(save_family(tmp_path, "qwen3_moe", num_experts=12))  # so that 10 must sort after 2
    expected, fingerprint = reference(tmp_path, "qwen3_moe").state_dict(), source.fingerprint
    fused = {key: source.tensor(key) for key in source.shapes}
    torch.testing.assert_close({key: value.float() for key, value in fused.items()}, expected, rtol=0, atol=0)
    save_file(fused, tmp_path / "model.safetensors")
    assert open_source(tmp_path).fingerprint == fingerprint


def test_experts_under_other_names(tmp_path):
    source = open_source(save_weights(tmp_path, "mixtral", num_local_experts=3, intermediate_size=32))
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in tensors_in(tmp_path)
    for key, value in reference(tmp_path, "llama").named_parameters():
        assert torch.equal(source.tensor(key).float(), value)


@pytest.mark.parametrize(("gone", "cause"), [("1.up_proj", "part of an expert"), ("experts.3.", "has shape")])
def test_a_missing_expert_is_refused(gone, cause, tmp_path):
    tensors = tensors_in(save_family(tmp_path, "qwen3_moe"))
    save_file({key: value for key, value in tensors.items() if gone not in key}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=cause):
        open_source(tmp_path)


def test_a_multimodal_checkpoint_with_more_layers_than_its_config_is_refused(tmp_path):
    config = json.loads((save_family(tmp_path, "gemma3_multimodal") / "config.json").read_text(encoding="utf-8"))
    edit_json(tmp_path / "config.json", text_config=config["text_config"] | {"num_hidden_layers": 5})
    with pytest.raises(InputError, match="no place for"):
        open_source(tmp_path)


def test_multi_token_prediction_is_counted_only_if_its_tensors_are_there(tmp_path):
    tensors = tensors_in(save_family(tmp_path, "qwen3_5"))
    text = {key: value for key, value in tensors.items() if "visual" not in key}
    assert open_source(tmp_path).parameters == sum(value.numel() for value in text.values())
    save_file({key: value for key, value in tensors.items() if "mtp" not in key}, tmp_path / "model.safetensors")
    assert open_source(tmp_path).parameters == sum(value.numel() for key, value in text.items() if "mtp" not in key)


def test_deepseeks_layer_for_multi_token_prediction_is_left_out(tmp_path):
    save_family(tmp_path, "deepseek_v3", num_hidden_layers=3)
    edit_json(tmp_path / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    assert not any("layers.2" in key for key in open_source(tmp_path).shapes)


def test_a_special_token_with_no_row_is_read_as_text(tmp_path):
    source = open_source(save_family(tmp_path, "gemma3"))
    tokens = source.tokenizer.encode("a<image_soft_token><end_of_turn>")
    assert max(tokens) < source.config.vocab_size and (tokens[0], tokens[-1]) == (2, 6)
    assert source.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).startswith("<bos>")


def test_opening_reads_only_a_sample_of_a_table_stored_twice_and_a_lookup_only_its_rows(tmp_path, monkeypatch):
    tensors = tensors_in(save_family(tmp_path, "qwen3"))
    table = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": table.clone()}, tmp_path / "model.safetensors")
    real, sizes = stored.Stored.read, []

    def read(self, rows=None):
        sizes.append((values := real(self, rows)).numel())
        return values

    monkeypatch.setattr(stored.Stored, "read", read)
    source, rows = open_source(tmp_path), torch.tensor([3, 4, 400])
    assert sizes == [16 * 256] * 2
    sizes.clear()
    assert torch.equal(source.tensor("lm_head.weight", rows), table[rows]) and sizes == [3 * 256] * 2
