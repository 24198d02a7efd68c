import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from huggingface_hub.utils import _http, httpx
from safetensors.torch import load, save_file
from support.tiny import TEXT, edit_json, save_model
from transformers import AutoModelForCausalLM

from lookatmyquant.errors import InputError
from lookatmyquant.model.source import open_source
from lookatmyquant.progress import shown

EMBEDDING, QUERY = "model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight"
COMMIT = "0123456789" * 4


@pytest.fixture
def folder(tiny_model, tmp_path) -> Path:
    return shutil.copytree(tiny_model, tmp_path / "copy")


@pytest.fixture
def weights(folder) -> dict[str, torch.Tensor]:
    return load((folder / "model.safetensors").read_bytes())


@pytest.fixture
def snapshot(tiny_model, tmp_path, monkeypatch) -> Path:
    """The tiny model as "owner/tiny" in a hub cache of its own, with the network off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT, encoding="utf-8")
    return shutil.copytree(tiny_model, repository / "snapshots" / COMMIT)


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "shard_size": "500KB"}, {"kind": "mistral"}])
def test_load_equals_transformers_own_and_is_silent(settings, tmp_path, capfd):
    expected = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, **settings), dtype=torch.float32)
    capfd.readouterr()
    source = open_source(tmp_path)
    model, tokens = source.load(torch.float32), torch.tensor([source.tokenizer.encode(TEXT[:100])])
    assert capfd.readouterr() == ("", "")
    assert torch.equal(model(tokens).logits, expected(tokens).logits)
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    assert source.shapes == {name: parameter.shape for name, parameter in model.named_parameters()}
    assert source.parameters == expected.num_parameters()
    assert (source.name, source.revision) == (str(tmp_path.resolve()), None)


def test_changing_a_loaded_model_leaves_the_source_alone(folder, weights):
    source = open_source(folder)
    source.load(torch.bfloat16).get_parameter(QUERY).zero_()
    torch.testing.assert_close(source.tensor(QUERY), weights[QUERY], rtol=0, atol=0)


def test_the_fingerprint_follows_content_only(tiny_model, folder, weights, tmp_path):
    original = open_source(tiny_model).fingerprint
    (folder / "README.md").write_text("A card.", encoding="utf-8")
    assert open_source(folder).fingerprint == original
    assert open_source(save_model(tmp_path / "sharded", shard_size="500KB")).fingerprint == original

    seen = {original}
    edit_json(folder / "config.json", rms_norm_eps=1e-3)
    seen.add(open_source(folder).fingerprint)
    edit_json(folder / "tokenizer_config.json", chat_template="other")
    seen.add(open_source(folder).fingerprint)
    weights[QUERY][100, 100] += 1
    save_file(weights, folder / "model.safetensors")
    seen.add(open_source(folder).fingerprint)
    assert len(seen) == 4


def test_files_saved_on_windows_give_the_same_model(tiny_model, folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    clean, saved = open_source(tiny_model), open_source(folder)
    assert saved.fingerprint == clean.fingerprint
    assert saved.tokenizer.encode(TEXT) == clean.tokenizer.encode(TEXT)


@pytest.mark.parametrize("style", ["both names", "head only", "no prefix", "old buffers"])
def test_other_ways_of_saving_the_same_weights(style, tiny_model, folder, weights):
    saved = {
        "both names": weights | {"lm_head.weight": weights[EMBEDDING].clone()},
        "head only": {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in weights.items()},
        "no prefix": {name.removeprefix("model."): tensor for name, tensor in weights.items()},
        "old buffers": weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)},
    }
    save_file(saved[style], folder / "model.safetensors")
    assert open_source(folder).fingerprint == open_source(tiny_model).fingerprint


def test_stop_tokens_come_from_every_file(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[0, 2, 9999])
    edit_json(folder / "config.json", eos_token_id=7)
    assert open_source(folder).stop_tokens == (2, 0, 7)


def test_without_a_tokenizer_only_the_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    source = open_source(folder)
    assert source.fingerprint and source.load(torch.float32).num_parameters() == source.parameters
    with pytest.raises(InputError, match="no tokenizer"):
        _ = source.tokenizer


def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path):
    with pytest.raises(InputError, match="512 tokens"):
        _ = open_source(save_model(tmp_path, vocab_size=300)).tokenizer


def test_a_config_cannot_choose_the_attention_kernel(folder):
    edit_json(folder / "config.json", attn_implementation="other", _attn_implementation_internal="other")
    assert open_source(folder).load(torch.float32).config._attn_implementation == "sdpa"


def test_a_models_own_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')", encoding="utf-8")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Own", "AutoModelForCausalLM": "custom.Own"})
    assert type(open_source(folder).load(torch.float32)).__name__ == "LlamaForCausalLM"
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("has_json", [True, False])
def test_a_tokenizers_own_code_is_never_run(has_json, folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')", encoding="utf-8")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["custom.Own", None]})
    if has_json:
        assert open_source(folder).tokenizer.encode("a")
    else:
        (folder / "tokenizer.json").rename(folder / "tokenizer.model")
        with pytest.raises(InputError, match="tokenizer"):
            _ = open_source(folder).tokenizer
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}, "model_type": "custom"}, "own code"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "vit"}, "causal"),
        ({"intermediate_size": 384}, r"gate_proj\.weight .* has shape"),
        ({"num_hidden_layers": 3}, r"layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"tie_word_embeddings": False}, r"lm_head\.weight is missing"),
        ({"hidden_size": "wide"}, "not valid"),
        ({"num_attention_heads": 0}, "not valid"),
    ],
)
def test_a_bad_config_is_refused(fields, cause, folder):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(InputError, match=cause):
        open_source(folder)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"[" * 100_000, b"\xff\xfe"], ids=len)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_damaged_text_file_is_refused(name, content, folder):
    (folder / name).write_bytes(content)
    with pytest.raises(InputError):
        _ = open_source(folder).stop_tokens


@pytest.mark.parametrize("size", [0, 100, -1])
def test_truncated_weights_are_refused(size, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match="cut short"):
        open_source(folder)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        open_source(folder)


def test_a_missing_shard_or_one_outside_the_folder_is_refused(tmp_path):
    shard = min(save_model(tmp_path, shard_size="1MB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        open_source(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={QUERY: "../model.safetensors"})
    with pytest.raises(InputError, match="its own folder"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (QUERY, torch.zeros(256, 256, dtype=torch.int8), "stored as I8"),
        ("lm_head.weight", torch.zeros(512, 256, dtype=torch.bfloat16), "tie_word_embeddings"),
    ],
)
def test_a_tensor_that_does_not_belong_is_refused(name, tensor, cause, folder, weights):
    save_file(weights | {name: tensor}, folder / "model.safetensors")
    with pytest.raises(InputError, match=cause):
        open_source(folder).tensor(EMBEDDING)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_a_weight_that_is_not_finite_is_refused_by_name(value, folder, weights):
    weights[QUERY][77, 5] = value
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=QUERY):
        open_source(folder).load(torch.float32)


def test_a_path_that_is_not_a_models_folder_is_refused(folder, tmp_path):
    causes = {tmp_path: "no config.json", folder / "config.json": "is a file", tmp_path / "absent": "no folder"}
    for path, cause in (causes | {"": "no folder", "./absent": "no folder", "a/b/c": "no folder"}).items():
        with pytest.raises(InputError, match=cause):
            open_source(path)


def test_a_cached_hub_model_works_offline(snapshot, tiny_model):
    source = open_source("owner/tiny")
    assert (source.name, source.revision) == ("owner/tiny", COMMIT)
    assert source.fingerprint == open_source(tiny_model).fingerprint
    with pytest.raises(InputError, match="not cached"):
        open_source("owner/absent")


def test_offline_the_card_may_be_missing_from_the_cache_but_not_the_chat_template(snapshot, capsys):
    def list_on_the_hub(*names: str) -> None:
        files = dict.fromkeys(["config.json", *names], TreeCacheEntry(size=1, blob_id=COMMIT))
        write_tree_cache(str(snapshot.parents[1]), COMMIT, files)

    list_on_the_hub("README.md", "merges.txt")
    with shown():
        assert open_source("owner/tiny").tokenizer.encode("a")
    assert "licence is left out" in capsys.readouterr().err
    list_on_the_hub("chat_template.jinja")
    with pytest.raises(InputError, match="not cached in full"):
        open_source("owner/tiny")


def test_a_hub_models_weights_are_fetched_only_when_needed(snapshot):
    (snapshot / "model.safetensors").unlink()
    source = open_source("owner/tiny")
    assert source.shapes[QUERY] == (256, 256) and source.tokenizer.encode("a")
    with pytest.raises(InputError, match="cannot be downloaded"):
        source.tensor(QUERY)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "is gated. Accept its terms"),
        (403, "GatedRepo", "is gated. Accept its terms"),
        (403, "", "refuses access"),
        (401, "RepoNotFound", "Check the name"),
        (404, "RevisionNotFound", "revision"),
        (None, "", "Check the name, the connection"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(status, code, cause, snapshot, monkeypatch):
    def answer(request):
        if status is None:
            raise httpx.ConnectError("no route")
        return httpx.Response(status, headers={"X-Error-Code": code})

    (snapshot / "model.safetensors").unlink()
    cached = open_source("owner/tiny")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", None)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    with pytest.raises(InputError, match=cause):
        open_source("owner/absent")
    with pytest.raises(InputError, match=cause):
        cached.tensor(QUERY)


def test_a_loaded_model_asks_the_hub_for_no_kernels(tiny_model):
    assert not open_source(tiny_model).load(torch.float32).use_kernels
