import gc
import json
import math
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.families import SHALLOW, save_family
from support.tiny import TEXT, edit_json, save_model
from transformers import AutoConfig

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.formats.write import write_gguf
from lookatmyquant.model.source import Source, open_source
from lookatmyquant.model.stack import Stack
from lookatmyquant.runtime.weight import PackedWeight

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def scaled(model, factors):
    """Multiply the tensors that each pattern finds."""
    weights = {name: weight.clone() for name, weight in load_file(model / "model.safetensors").items()}
    for pattern, factor in factors.items():
        assert [weight.mul_(factor) for name, weight in weights.items() if re.search(pattern, name)]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.mark.parametrize(
    ("names", "factor"),
    [("", 0), ("0.mlp.down", 0), ("proj", 1e-12), ("0.mlp.down", 1e7), ("0.post_attention_layernorm", 1e4)],
)
@pytest.mark.usefixtures("few_tokens")
def test_extreme_weights_give_a_close_file(tmp_path, text, names, factor):
    model = scaled(save_model(tmp_path / "model", intermediate_size=256), {names: factor})
    built = lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=8, calibration=text)
    assert built.measured_kl < 0.02


def test_vanishingly_small_weights_stay_so_in_a_native_file(tmp_path):
    model = scaled(save_model(tmp_path / "model", **SMALL), {"mlp": 1e-25})
    coarse = "scale('span') >> restrict(integers(3))"  # whose least step is 1e20 times these weights
    path = lookatmyquant.compile(model, tmp_path / "a.lamq", bpw=5, calibration="none", program=coarse).path
    assert lookatmyquant.load(path, dense=True).model.layers[0].mlp.up_proj.weight.abs().max() < 1e-24


@pytest.mark.parametrize(("size", "kinds"), [(5e4, ["F16", "Q4_1", "Q5_1"]), (1e7, ["F16", "Q4_0", "Q8_0"])])
@pytest.mark.usefixtures("few_tokens")
def test_huge_activations_get_no_type_that_overflows_in_llama_cpp(size, kinds, llama_cpp, tmp_path, text, said):
    model = scaled(save_model(tmp_path / "model", **SMALL), {"(gate|up)_proj": size**0.5, "down_proj": 1e-3})
    profile, down = lookatmyquant.measure(model, calibration=text, effort="fast"), "blk.0.ffn_down.weight"
    assert f"The inputs of {down} reach" in said() and not profile.damages[down].keys() & kinds
    for options in {"calibration": "none"}, {"calibration": text, "prior": True}:
        assert not lookatmyquant.measure(model, effort="fast", **options).damages[down].keys() & kinds
    plan = lookatmyquant.plan(profile, bpw=8)
    lookatmyquant.build(plan, path := tmp_path / "a.gguf")
    assert oracle.logits(llama_cpp, path, TEXT[:25])[1].isfinite().all()  # a longer text would go to BLAS, unrounded

    edited = plan.model_copy(update={"pieces": plan.pieces | {down: kinds[-1]}, "max_bytes": None})
    with pytest.raises(InputError, match=f"{down} rule out '{kinds[-1]}'"):
        lookatmyquant.build(edited, path)
    lookatmyquant.build(edited.model_copy(update={"measured": None}), path)
    assert not oracle.logits(llama_cpp, path, TEXT[:25])[1].isfinite().all()


@pytest.mark.parametrize("name", ["mtp.fc.weight", "layers.1.mlp.down_proj", "embed_tokens"])
def test_nan_is_refused_by_name_before_the_model_runs(name, tmp_path, text, monkeypatch):
    model = save_family(tmp_path / "model", "qwen3_5", **SHALLOW["qwen3_5"] | {"intermediate_size": 32})
    scaled(model, {name: math.nan})
    monkeypatch.setattr("lookatmyquant.model.flow.Flow.pass_through", None)
    monkeypatch.setattr("lookatmyquant.building.program.Job._layer", None)
    for verb, suffix, options in [
        (lookatmyquant.compile, "gguf", {"bpw": 8, "calibration": text}),
        (lookatmyquant.compile, "lamq", {"bpw": 8, "calibration": "none"}),
        (lookatmyquant.run, "lamq", {"program": "rtn"}),
        (lookatmyquant.convert, "gguf", {}),
    ]:
        with pytest.raises(InputError, match=f"{name}.* holds NaN or infinity"):
            verb(model, tmp_path / f"a.{suffix}", **options)
    assert not list(tmp_path.glob("a.*"))


@pytest.mark.parametrize(("name", "factor", "kind"), [("A_log", -1e3, "F32"), ("mtp.fc", 1e9, "Q8_0")])
def test_a_tensor_that_no_plan_chooses_never_becomes_infinite(name, factor, kind, tmp_path):
    model = scaled(save_family(tmp_path / "model", "qwen3_5", **SHALLOW["qwen3_5"]), {name: factor})
    with pytest.raises(InputError, match=f"{name}.* is too large for {kind}"):
        write_gguf(tmp_path / "a.gguf", open_source(model), {}, [])


def test_convert_keeps_float32_where_float16_would_lose_a_whole_matrix(tmp_path, said):
    model = scaled(save_model(tmp_path, dtype=torch.float32, **SMALL), {"up_proj": 1e-9, "down_proj": 0})
    found = oracle.tensors(lookatmyquant.convert(model, tmp_path / "a.gguf").path)
    assert found["blk.0.ffn_up.weight"].all() and found["blk.0.ffn_down.weight"].itemsize == 2
    assert "up_proj.weight has values too small for F16" in said()


def test_a_first_layer_that_does_nothing_misleads_no_fold_in_the_others(tmp_path):
    model = scaled(
        save_model(tmp_path, dtype=torch.float32, **SMALL | {"num_hidden_layers": 2}), {r"0\..*(o|down)_proj": 0}
    )
    program, ids = "fit_to('original') >> each('joint', rescale() >> fold('scale'))", torch.arange(64).view(2, 32)
    path = lookatmyquant.run(model, tmp_path / "a.lamq", program=program, calibration=ids).path
    wanted = open_source(model).load(torch.float32)(ids).logits
    torch.testing.assert_close(lookatmyquant.load(path, dense=True)(ids).logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("few_tokens")
def test_widths_that_nothing_divides_and_a_padded_table_run_natively(tmp_path, text):
    shapes = {"hidden_size": 99, "head_dim": 18, "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": 701}
    model = save_model(tmp_path / "model", **SMALL | shapes | {"intermediate_size": 33})
    path, ids = (
        (built := lookatmyquant.compile(model, tmp_path / "a.lamq", bpw=6, calibration=text)).path,
        torch.arange(9)[None],
    )
    assert built.measured_kl < 0.05
    packed, dense = (lookatmyquant.load(path, dense=dense)(ids).logits for dense in (False, True))
    torch.testing.assert_close(packed, dense, atol=1e-4, rtol=0)


def test_the_last_token_can_be_written_though_the_numbering_has_gaps(tmp_path):
    model = save_model(tmp_path, vocab_size=640, **SMALL)
    fields = json.loads((model / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    edit_json(model / "tokenizer.json", model=fields | {"vocab": fields["vocab"] | {"<far>": 600}})
    assert open_source(model).token_rows == 601


def test_falcons_own_linear_layers_are_quantized_and_stay_packed(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", kind="falcon", hidden_size=64, num_hidden_layers=1)
    built, ids = lookatmyquant.compile(model, tmp_path / "a.lamq", bpw=7, calibration="none"), torch.arange(9)[None]
    wanted = open_source(model).load(torch.float32)(ids).logits
    monkeypatch.setattr(PackedWeight, "decoded", None)
    with torch.no_grad():
        assert (lookatmyquant.load(built.path)(ids).logits - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    ("kind", "cause"), [("dory", "no plain table of tokens and head"), ("camembert", "two places")]
)
def test_a_head_that_is_more_than_a_matrix_is_refused(kind, cause):
    with pytest.raises(InputError, match=cause):
        Stack(AutoConfig.for_model(kind, vocab_size=512, num_attention_heads=4, **SMALL), torch.float32)


@pytest.mark.usefixtures("few_tokens")
def test_a_model_that_overflows_gives_no_profile_and_no_imatrix(tmp_path, text):
    model = scaled(save_model(tmp_path / "model", **SMALL), {"proj": 1e30})
    for options in {}, {"imatrix": tmp_path / "i.gguf"}:
        with pytest.raises(InputError, match="NaN or infinity when it runs"):
            lookatmyquant.measure(model, calibration=text, effort="fast", **options)


def test_bits_of_a_native_file_are_over_the_weights_that_it_holds(tmp_path, said):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = save_family(tmp_path / "model", "qwen3_5", **SHALLOW["qwen3_5"] | narrow)
    profile = lookatmyquant.measure(model, menu="native", calibration="none", effort="fast")
    built = lookatmyquant.build(lookatmyquant.plan(profile, bpw=7), tmp_path / "a.lamq")
    held = sum(parameter.numel() for parameter in lookatmyquant.load(built.path, dense=True).parameters())
    assert 6.5 < built.bits_per_weight == 8 * sum(total.bytes for total in built.types.values()) / held <= 7
    assert "Leaving out the multi-token-prediction" in said()


@pytest.mark.usefixtures("few_tokens", "no_tiny_types")
def test_no_weight_waits_for_the_garbage_collector(tiny_model, tmp_path, text, monkeypatch):
    loaded, real = [], Source.tensor

    def tensor(*arguments):
        weight = real(*arguments)
        loaded.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(Source, "tensor", tensor)
    gc.disable()
    try:
        lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", bpw=5, calibration=text, seed=7)
        assert loaded and not any(weight() is not None for weight in loaded)
    finally:
        gc.enable()


def test_a_misspelled_matrix_is_refused_before_the_model_is_loaded(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "load", None)
    with pytest.raises(lookatmyquant.InputError, match="Did you mean q_proj"):
        lookatmyquant.run(tiny_model, tmp_path / "a.lamq", program="on('qproj', gptq)")
