"""Compiling with no measuring: from a prior, or from another model's profile."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import save_family
from support.tiny import TEXT, edit_json, save_model

import lookatmyquant
from lookatmyquant.errors import InputError
from lookatmyquant.measuring.curvature import Measurer
from lookatmyquant.model.source import open_source

SMALL = {"hidden_size": 64, "intermediate_size": 64}


@pytest.fixture
def quick(little_text, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 2, encoding="utf-8")
    return {"calibration": tmp_path / "text.txt", "effort": "fast"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "small", **SMALL)


def changed(model, folder, name, change):
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {name: change(weights[name])}, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_prior_builds_within_max_kl_with_no_backward_pass(model, quick, tmp_path, monkeypatch):
    monkeypatch.delattr(Measurer, "run")
    profile = lookatmyquant.measure(model, prior=True, **quick)
    rough = lookatmyquant.build(lookatmyquant.plan(profile, bpw=5), tmp_path / "rough.gguf")
    assert rough.predicted_kl < rough.measured_kl  # a random model suffers more than those that the prior knows
    limit = 0.7 * rough.measured_kl
    built = lookatmyquant.compile(model, tmp_path / "out.gguf", prior=True, max_kl=limit, **quick)
    assert built.measured_kl <= limit
    assert rough.bytes < built.bytes and built.bits_per_weight < 10


def test_a_native_prior_ranks_tokens_and_a_file_is_checked_against_its_plan(quick, tmp_path):
    settings = SMALL | {"moe_intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    model = save_family(tmp_path / "model", "qwen3_moe", **settings)
    profile = lookatmyquant.measure(model, menu="native", prior=True, **quick)
    calibration = profile.calibration
    commonest = np.bincount(calibration.fit.ravel()).argmax()
    assert {name: commonest in order[:4] for name, order in calibration.ranks.items()} == {
        "model.embed_tokens.weight": True,
        "lm_head.weight": True,
    }
    pins = {"*": "LM4", "lm_head.weight#0": "F16", "*v_proj": "TR2", "*down_proj#1": "LM6"}
    plan = lookatmyquant.plan(profile, bpw=6, target="laptop", pin=pins)
    assert set(plan.cache.values()) - {"F16"}
    lookatmyquant.build(plan, path := tmp_path / "out.lamq")
    assert lookatmyquant.inspect(path, plan=plan).pieces == len(plan.pieces)
    edits = {"lm_head.weight#1": "LM5", "model.layers.0.self_attn.v_proj.weight": "LM2"}
    with pytest.raises(InputError, match=r"(?s)lm_head.weight has .* as LM5.*cache.0.\w+ is KV\d, not F16") as refusal:
        lookatmyquant.inspect(path, plan=plan.model_copy(update={"pieces": plan.pieces | edits, "cache": {}}))
    assert "v_proj.weight has 2,048 weights as TR2, not 2,048 weights as LM2" in str(refusal.value)
    with pytest.raises(InputError, match="no native codes"):
        lookatmyquant.plan(profile, bpw=4, overrides=tmp_path / "overrides.txt")
    with pytest.raises(InputError, match="cannot guess"):
        lookatmyquant.measure(model, menu="native", prior=True, program="rtn(bits=4)", **quick)


def test_a_profile_serves_a_fine_tune(model, quick, tmp_path, monkeypatch):
    from lookatmyquant.api import steps

    base = lookatmyquant.measure(model, path := tmp_path / "base.json", **quick)
    huge = "model.layers.1.mlp.gate_proj.weight"
    tuned = changed(model, tmp_path / "tuned", huge, lambda x: x.index_fill(0, torch.tensor([3]), 1e5))
    edit_json(tuned / "tokenizer_config.json", chat_template="{{ messages[0]['content'] }}" + " " * 3000)
    (other := tmp_path / "other.txt").write_text(TEXT[::-1], encoding="utf-8")
    plans, build_plan = [], steps.build_plan
    monkeypatch.setattr(steps, "build_plan", lambda *given: plans.append(given[1]) or build_plan(*given))
    monkeypatch.delattr(Measurer, "run")

    built = lookatmyquant.compile(tuned, tmp_path / "a.gguf", profile=path, bpw=6, **quick | {"calibration": other})
    [plan] = plans
    assert (plan.model.name, plan.model.fingerprint) == (str(tuned), open_source(tuned).fingerprint)
    assert plan.bytes == built.bytes and plan.profile().layout.header_bytes > base.layout.header_bytes + 2000
    assert plan.calibration.origin == "other.txt" and plan.profile().guessed == f"the profile of {model}"
    assert plan.pieces["blk.1.ffn_gate.weight"] == "BF16"
    assert plan.profile().options["blk.0.ffn_gate.weight"] == base.options["blk.0.ffn_gate.weight"]
    guessed = lookatmyquant.measure(tuned, prior=True, calibration="none")
    assert set(guessed.damages["blk.1.ffn_gate.weight"]) == {"BF16", "F32"}

    edit_json(path, version=None)  # as an earlier version wrote it
    lookatmyquant.compile(model, tmp_path / "b.gguf", profile=path, bpw=6, **quick)
    assert plans[1] == lookatmyquant.plan(base, bpw=6)

    guessed.save(tmp_path / "none.json")
    wider = save_model(tmp_path / "wider", **SMALL | {"intermediate_size": 96})
    monkeypatch.setattr("lookatmyquant.api.profiles.calibration_text", None)  # refusals come before any text
    for source, profile, output, reason in [
        (wider, path, "c.gguf", r"other shapes: where it has blk.0.ffn_\w+.weight of \[64, 64\], this model has .*96"),
        (model, path, "c.lamq", "of the gguf menu"),
        (model, tmp_path / "none.json", "c.gguf", "--calibration none"),
    ]:
        with pytest.raises(InputError, match=reason):
            lookatmyquant.compile(source, tmp_path / output, profile=profile, bpw=8, **quick)
