import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import oracle
from support.families import save_family
from support.tiny import edit_json

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.formats.write import convert
from lookatmyquant.model.equivalent import Equivalent, possible_widths, stage_widths
from lookatmyquant.model.source import open_source
from lookatmyquant.planning import Rewrite

ODD = {"hidden_size": 192, "intermediate_size": 224, "num_attention_heads": 6}
KEY = "lookatmyquant.rewrites"


@pytest.fixture(autouse=True)
def quick(little_text, monkeypatch):
    monkeypatch.setattr("lookatmyquant.planning.layout.GGUF_MENU", ("Q3_K", "Q4_0", "Q5_0", "Q8_0"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("mistral", {}), ("qwen2", {}), ("qwen3", {})],
)
def test_any_rewrite_gives_llama_cpp_the_originals_logits(family, settings, llama_cpp, tmp_path):
    model = save_family(tmp_path / "model", family, rms_norm_eps=0.01, **ODD, **settings)
    source, random = open_source(model), np.random.default_rng(0)
    width, inner = possible_widths(source.config)[-1]
    scales = {name: random.uniform(0.5, 2, size).astype(np.float32) for name, size in stage_widths(source).items()}
    order = random.permutation(np.arange(width, dtype=np.int32) % 192)
    convert(Equivalent(source, Rewrite(order=order, inner=inner, scales=scales)), path := tmp_path / "a.gguf")
    assert lookatmyquant.inspect(path).metadata[KEY][-1] == "padding" and inner == 256
    ours, theirs = oracle.both_kls(llama_cpp, path, model, family)
    assert ours < 1e-4 and theirs < 1e-4


def test_scales_pay_where_columns_are_uneven_and_padding_is_not_taken_where_it_costs(tmp_path, text):
    model = save_family(tmp_path / "model", "llama", **ODD)
    weights = {name: w.clone() for name, w in load_file(model / "model.safetensors").items()}
    for name in [name for name in weights if "down_proj" in name]:
        weights[name][:, ::8] *= 8
        weights[name.replace("down", "up")][::8] /= 8
    save_file(weights, model / "model.safetensors")
    options = {"like": "Q5_0", "effort": "fast", "calibration": text}
    plain, built = (lookatmyquant.compile(model, tmp_path / f"{r}.gguf", rewrite=r, **options) for r in (False, True))
    assert KEY not in lookatmyquant.inspect(plain.path).metadata
    assert lookatmyquant.inspect(built.path).metadata[KEY] == ["column scales", "channel order", "head rotations"]
    assert built.bytes == pytest.approx(plain.bytes, rel=0.01) and built.measured_kl < 0.8 * plain.measured_kl


def test_padding_opens_smaller_files(llama_cpp, tmp_path, text):
    model, options = save_family(tmp_path / "model", "llama", **ODD), {"effort": "fast", "calibration": text}
    pin = {"token_embd": "Q3_K"}
    with pytest.raises(InputError, match="does not fit"):
        lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=6, pin=pin, **options)
    built = lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=6, pin=pin, rewrite=True, **options)
    assert built.bits_per_weight <= 6 and lookatmyquant.inspect(built.path).weights > open_source(model).parameters
    ours, theirs = oracle.both_kls(llama_cpp, tmp_path / "a.gguf", model, "llama")
    assert ours == pytest.approx(theirs, rel=0.1) and ours == pytest.approx(built.measured_kl, rel=0.5)  # on other text


def test_a_profile_and_its_plan_carry_the_rewrite(tiny_model, tmp_path, text, monkeypatch):
    monkeypatch.setattr("lookatmyquant.measuring.rewrites.NOISE", 2)  # even weights gain nothing
    options = {"effort": "fast", "calibration": text, "rewrite": True}
    lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", bpw=4, **options)
    lookatmyquant.measure(tiny_model, tmp_path / "profile.json", **options)
    plan = lookatmyquant.plan(tmp_path / "profile.json", path := tmp_path / "plan.json", bpw=4)
    lookatmyquant.build(path, tmp_path / "b.gguf")
    assert plan.rewrite and (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    edit_json(path, rewrite=plan.rewrite.model_dump() | {"inner": 768})
    with pytest.raises(InputError, match="rewrite does not belong"):
        lookatmyquant.build(path, tmp_path / "b.gguf")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {}, "--rewrite knows llama"),
        ("llama", {"calibration": "none"}, "needs text"),
        ("llama", {"rewrite": "no"}, "True or False"),
        ("llama", {"bpw": 1}, "smallest possible file"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_early(family, options, message, tmp_path, monkeypatch):
    model = save_family(tmp_path / "model", family)
    monkeypatch.setattr("lookatmyquant.model.source.Source.tensor", None)
    with pytest.raises(InputError, match=message):
        lookatmyquant.compile(model, tmp_path / "a.gguf", **{"bpw": 5, "rewrite": True} | options)
