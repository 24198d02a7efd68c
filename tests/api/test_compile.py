import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.oracle import decoded
from support.tiny import TEXT, edit_json, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.building import files
from lookatmyquant.building.layers import Builder
from lookatmyquant.formats.write import write_gguf
from lookatmyquant.model.source import open_source
from lookatmyquant.planning.recipes.stock import RECIPES


def types_in(path):
    return {tensor.name: tensor.type for tensor in lookatmyquant.inspect(path).tensors}


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "attention_bias": True, "hidden_size": 192}])
def test_the_file_beats_stock_at_its_size_and_runs_in_llama_cpp(llama_cpp, tmp_path, settings):
    model = save_model(tmp_path / "model", **settings)
    ours, stock = tmp_path / "ours.gguf", tmp_path / "stock.gguf"
    built = lookatmyquant.compile(model, ours, like="q4_k_m", effort="fast")
    llama_cpp("llama-quantize", lookatmyquant.convert(model, tmp_path / "16.gguf").path, stock, "Q4_K_M", 1)
    assert 0.995 * stock.stat().st_size <= built.bytes == ours.stat().st_size <= stock.stat().st_size
    assert built.measured_kl == pytest.approx(built.predicted_kl, rel=0.25)
    scores = lookatmyquant.eval(model, [ours, stock], windows=4).files
    assert scores[0].kl < 0.7 * scores[1].kl

    source = open_source(model)
    tokens, logits = oracle.logits(llama_cpp, ours, TEXT)
    p = source.load(torch.float32, decoded(ours, source))(tokens[None]).logits[0].log_softmax(-1)
    assert (p.exp() * (p - logits.log_softmax(-1))).sum(-1).mean() < built.measured_kl / 10


@pytest.mark.usefixtures("few_tokens", "no_tiny_types")
def test_one_seed_gives_one_file_by_either_route(tiny_model, tmp_path, monkeypatch):
    def fresh_cache(name):
        monkeypatch.setenv("LAMQ_CACHE", str(tmp_path / name))

    fresh_cache("a")
    lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", bpw=4, effort="fast", seed=3)
    lookatmyquant.compile(tiny_model, tmp_path / "cached.gguf", bpw=4, effort="fast", seed=3)
    fresh_cache("b")
    lookatmyquant.measure(tiny_model, tmp_path / "profile.json", effort="fast", seed=3)
    lookatmyquant.plan(tmp_path / "profile.json", tmp_path / "plan.json", bpw=4)
    lookatmyquant.build(tmp_path / "plan.json", tmp_path / "b.gguf")
    lookatmyquant.compile(tiny_model, tmp_path / "other.gguf", bpw=4, effort="fast")
    a, cached, b, other = ((tmp_path / f"{name}.gguf").read_bytes() for name in ("a", "cached", "b", "other"))
    assert a == cached == b != other


def test_each_tensor_has_the_planned_type_after_an_edit(little_profile, tmp_path):
    lookatmyquant.plan(little_profile, path := tmp_path / "plan.json", bpw=5, pin="*.v_proj=Q8_0")
    plan = json.loads(path.read_text(encoding="utf-8"))
    plan["pieces"]["blk.1.ffn_up.weight"] = "Q2_K"
    path.write_text(json.dumps(plan), encoding="utf-8")
    types = types_in(lookatmyquant.build(path, tmp_path / "a.gguf").path)
    assert {name: types[name] for name in plan["pieces"]} == plan["pieces"]
    assert types["blk.0.attn_v.weight"] == "Q8_0" and types["output_norm.weight"] == "F32"


def test_a_missed_max_kl_is_planned_again_keeping_pins(little_profile, tmp_path):
    plan = lookatmyquant.plan(little_profile, max_kl=0.05, pin="blk.0.attn_q=F16")
    real, calls = files.check_file, []

    def twice_as_bad(*arguments):
        score = real(*arguments)
        calls.append(score)
        return score.model_copy(update={"kl": 2 * score.kl})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "check_file", twice_as_bad)
        built = lookatmyquant.build(plan, tmp_path / "b.gguf")
    assert 0.035 < built.measured_kl <= 0.05 and built.bytes > plan.bytes and 2 <= len(calls) <= 3
    assert types_in(built.path)["blk.0.attn_q.weight"] == "F16"


@pytest.mark.usefixtures("no_tiny_types")
def test_calibration_none_needs_no_text_and_calibration_does_better(tiny_model, tmp_path, text):
    plain = lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", size="0.8MB", calibration="none")
    fitted = lookatmyquant.compile(tiny_model, tmp_path / "b.gguf", size="0.8MB", calibration=[text])
    assert plain.predicted_kl is None and 796_000 <= plain.bytes <= 800_000
    worse, better = lookatmyquant.eval(tiny_model, [plain.path, fitted.path], text=text).files
    assert better.kl < worse.kl < 3 * plain.measured_kl


@pytest.mark.usefixtures("no_tiny_types")
def test_a_few_words_of_calibration_do_no_harm(tiny_model, tmp_path):
    (text := tmp_path / "few.txt").write_text(TEXT[:150], encoding="utf-8")
    built = [
        lookatmyquant.compile(tiny_model, tmp_path / f"{i}.gguf", bpw=5, calibration=c)
        for i, c in enumerate([text, "none"])
    ]
    few, none = lookatmyquant.eval(tiny_model, [b.path for b in built], windows=2).files
    assert few.kl < 1.3 * none.kl


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": "100KB"}, "smallest possible file is 2"),
        ({"bpw": 4, "pin": "blk.9.*=Q8_0"}, "matches no tensor"),
        ({"bpw": 4, "like": "Q4_0"}, "cannot be used together"),
        ({"bpw": 4, "output": "missing/a.gguf"}, "Cannot write"),
        ({"bpw": 4, "output": "a.bin"}, "writes .gguf or .lamq files"),
        ({"bpw": 4, "calibration": "missing.txt"}, "Cannot read"),
        ({"bpw": 4, "effort": "lots"}, "not an effort"),
        ({"bpw": 4, "seed": -1}, "--seed"),
        ({"max_kl": 0.1, "calibration": "none"}, "needs calibration"),
        ({"bpw": 4, "model": "./nowhere"}, "no folder"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(tiny_model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lookatmyquant.model.source.Source.tensor", None)
    with pytest.raises(InputError, match=message):
        lookatmyquant.compile(**{"model": tiny_model, "output": "a.gguf"} | arguments)
    assert not list(tmp_path.iterdir())


def test_a_plan_follows_its_model_and_no_other(tiny_model, little_profile, tmp_path):
    plan = lookatmyquant.plan(little_profile, bpw=5)
    moved = shutil.copytree(tiny_model, tmp_path / "tiny")
    assert lookatmyquant.build(plan, tmp_path / "a.gguf", model=moved).bytes == plan.bytes
    with pytest.raises(InputError, match="not the model that this plan was measured on"):
        lookatmyquant.build(plan, tmp_path / "a.gguf", model=save_model(tmp_path / "other", seed=1))


def test_an_output_never_replaces_an_input(tiny_model, text):
    for output in (text, tiny_model / "config.json"):
        with pytest.raises(InputError, match="also an input"):
            lookatmyquant.measure(tiny_model, output, calibration=text)


def test_an_interrupted_build_leaves_the_old_file(little_profile, tmp_path, monkeypatch):
    real = Builder.encoded

    def interrupted(self):
        yield next(real(self))
        raise KeyboardInterrupt

    monkeypatch.setattr(Builder, "encoded", interrupted)
    (path := tmp_path / "a.gguf").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        lookatmyquant.build(lookatmyquant.plan(little_profile, bpw=5), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_every_recipe_can_label_a_file(tiny_model, tmp_path):
    source = open_source(tiny_model)
    for recipe in RECIPES:
        write_gguf(tmp_path / "a.gguf", source, {}, [], recipe)
        assert "general.file_type" in lookatmyquant.inspect(tmp_path / "a.gguf").metadata


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"like": "best"}, "recipes"),
        ({"seed": 2**70}, "seed"),
        ({"calibration": None}, "max_kl needs calibration"),
        ({"max_kl": 0.005, "max_bytes": 700_000}, "over its ceiling of 700,000"),
    ],
)
def test_edits_that_cannot_be_honoured_are_refused(tiny_profile, tmp_path, edits, message):
    lookatmyquant.plan(tiny_profile, path := tmp_path / "plan.json", max_kl=0.05)
    edit_json(path, **edits)
    with pytest.raises(InputError, match=message):
        lookatmyquant.build(path, tmp_path / "a.gguf")
    assert list(tmp_path.iterdir()) == [path]


def test_a_max_kl_lowered_in_the_plan_is_met(little_profile, tmp_path):
    lookatmyquant.plan(little_profile, path := tmp_path / "plan.json", max_kl=0.05)
    edit_json(path, max_kl=0.005)
    assert 0.003 < lookatmyquant.build(path, tmp_path / "a.gguf").measured_kl <= 0.005


def test_json_never_replaces_a_model_file(tiny_profile, tmp_path):
    (path := tmp_path / "a.GGUF").write_bytes(b"old")
    with pytest.raises(InputError, match="writes JSON"):
        lookatmyquant.plan(tiny_profile, path, bpw=5)
    assert path.read_bytes() == b"old"


@pytest.mark.usefixtures("few_tokens", "no_tiny_types")
def test_a_model_that_overflows_is_refused_and_not_given_a_kl_of_zero(tiny_model, tmp_path, text):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    huge = {name: w * (1e20 if "layernorm" in name else 1) for name, w in load_file(tiny_model / weights.name).items()}
    save_file(huge, weights)
    for calibration in (text, "none"):
        with pytest.raises(InputError, match="model gives NaN or infinity"):
            lookatmyquant.compile(weights.parent, tmp_path / "a.gguf", bpw=5, calibration=calibration)
