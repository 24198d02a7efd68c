import re
from dataclasses import replace
from statistics import median

import pytest
import torch
from support.families import save_family
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.grammar.curvature import Curvature
from lookatmyquant.grammar.encode import encode
from lookatmyquant.machine.journal import scratch
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring import direct
from lookatmyquant.measuring.alone import Alone
from lookatmyquant.measuring.branches import Branches, Change
from lookatmyquant.measuring.probe import PROBE, predicted, shaped_noise
from lookatmyquant.measuring.repair import UNREPAIRED
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source
from lookatmyquant.planning.caches import by_reader
from lookatmyquant.progress import shown
from lookatmyquant.score.kl import scoring, summary

FEW = replace(SETTINGS[Effort.fast], window=64, fit_windows=32, check_windows=6, sample_rows=32, tries=8)
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_hidden_layers": 1, "moe_intermediate_size": 32, "head_dim": 32}
GEMMA = {"hidden_size_per_layer_input": 32, "head_dim": 32, "global_head_dim": 64, "intermediate_size": 32}


@pytest.fixture(scope="module", autouse=True)
def options(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT * 12, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setitem(SETTINGS, Effort.fast, FEW)
        patch.setattr(Machine, "dtype", torch.float32)  # so that building's H is the same to the last bits
        yield {"calibration": path, "effort": "fast"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **SMALL)


@pytest.fixture(scope="module")
def directly(llama, options):
    return lookatmyquant.measure(llama, method="direct", **options)


def built_alone(profile, name, kind, path):
    plan = lookatmyquant.plan(profile, size="1GB", pin={"*": "F32", name: kind})
    return lookatmyquant.build(plan, path).measured_kl


def opened(model, profile):
    return Subject.of(open_source(model), Machine(), profile.layout.native).ranked(profile.calibration)


def kls_alone(model, profile, runs):
    subject, calibration = opened(model, profile), profile.calibration
    named = {piece.name: piece for piece in subject.pieces.all}
    with scratch() as states, scratch() as fitted:
        alone = Alone(subject, calibration, FEW, 0, fitted)
        changes = (Change(alone.blocks(named[n], k)) if n in named else Change(caches={n: k}) for n, k in runs)
        return Branches(subject, torch.from_numpy(calibration.check), states).kls(changes)


@pytest.mark.parametrize("name", ["blk.0.attn_q.weight", "blk.1.ffn_down.weight", "token_embd.weight"])
def test_direct_damage_is_the_kl_of_a_file_with_that_piece_alone(directly, tmp_path, name):
    left = UNREPAIRED if name.startswith("blk") else 1
    assert directly.damages[name]["Q4_0"] == pytest.approx(
        left * built_alone(directly, name, "Q4_0", tmp_path / "a.gguf"), rel=0.01
    )
    assert directly.damages[name]["BF16"] == directly.damages[name]["F32"] == 0
    assert directly.damages[name]["F16"] < 1e-9 < directly.damages[name]["Q8_0"]


def test_the_probe_predicts_direct_measurement_and_a_stopped_run_carries_on(
    llama, options, directly, monkeypatch, capsys
):
    turns, real = [], Branches.kls

    def stopping(self, changes):
        turns.append(changes := list(changes))
        if len(turns) == 4:
            raise KeyboardInterrupt
        return real(self, changes)

    monkeypatch.setattr(Branches, "kls", stopping)
    with pytest.raises(KeyboardInterrupt), shown():
        lookatmyquant.measure(llama, method="probe", **options)
    assert re.search(r"adds \d+ passes, which will take about \d:\d\d:\d\d more", capsys.readouterr().err)
    probed = lookatmyquant.measure(llama, method="probe", **options)
    # The table and the spot layer's 7 matrices have 10 options each; 14 probes; 4 caches of 3; the turn that was lost.
    assert sum(map(len, turns)) == 8 * 10 + 14 + 4 * 3 + direct.TOGETHER
    assert probed.caches == directly.caches and probed.calibration.damping == directly.calibration.damping
    for name, damages in directly.damages.items():
        guessed = name.startswith("blk.0")
        assert (probed.damages[name] != damages) == guessed
        assert probed.damages[name] == pytest.approx(damages, rel=0.4, abs=1e-9)


def test_a_native_profile_of_experts_by_the_probe_builds_as_predicted(options, tmp_path):
    model = save_family(tmp_path / "model", "qwen3_moe", **SMALL | EXPERTS | {"num_experts": 2})
    profile = lookatmyquant.measure(model, menu="native", method="probe", **options)
    runs = [("model.layers.0.mlp.experts.down_proj#1", "TR3"), ("lm_head.weight#1", "TR3")]
    for run, kl in zip(runs, kls_alone(model, profile, runs), strict=True):
        assert kl == pytest.approx(built_alone(profile, *run, tmp_path / "a.lamq"), rel=0.05)
    assert all(0 < damages["LM8"] < damages["LM4"] < damages["LM2"] for damages in profile.damages.values())
    built = lookatmyquant.build(lookatmyquant.plan(profile, bpw=6, target="laptop"), tmp_path / "a.lamq")
    assert built.measured_kl == pytest.approx(built.predicted_kl, rel=0.3)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory, options):
    model = save_family(tmp_path_factory.mktemp("gemma"), "gemma4", **SMALL | GEMMA)
    return model, lookatmyquant.measure(model, menu="native", **options)


def test_the_curvature_of_caches_agrees_with_direct_measurement(llama, options, gemma):
    assert {cache.layers for cache in gemma[1].layout.caches} == {(0, 2), (1, 3)}
    for model, profile in (gemma, (llama, lookatmyquant.measure(llama, menu="native", **options))):
        runs = [(name, "KV5") for name in profile.caches]
        kls = dict(zip(runs, kls_alone(model, profile, runs), strict=True))
        ratios = [profile.caches[name][kind] / kl for (name, kind), kl in kls.items()]
        assert 0.7 < min(ratios) < max(ratios) < 1.4 and median(ratios) == pytest.approx(1, abs=0.15)
        source, shared = open_source(model), by_reader(profile.layout.caches, {"cache.0.keys": "KV5"})
        with scoring(source, {"": torch.from_numpy(profile.calibration.check)}, Machine()) as scorer:
            scored = summary(scorer.compare(source, cache=shared)[""]).kl
        assert kls["cache.0.keys", "KV5"] == pytest.approx(scored, rel=0.001)


def test_a_change_at_the_entry_reaches_the_arguments_of_every_layer(gemma, tmp_path):
    run = "model.embed_tokens_per_layer.weight#0", "LM4"
    assert kls_alone(*gemma, [run]) == [pytest.approx(built_alone(gemma[1], *run, tmp_path / "a.lamq"), rel=0.15)]


@pytest.mark.parametrize(("kind", "ratio"), [("TR3", 0.0198 * 64), ("Q4_0", 0.0074 * 64)])
def test_the_noise_costs_what_a_real_code_does_times_that_code_s_own_error(kind, ratio):
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(128, 128, generator=generator) * torch.logspace(0, -1.5, 128)[:, None]
    h, weights = mixing.T @ mixing, torch.randn(256, 128, generator=generator)
    curvature = Curvature(h, 0.08)
    errors = (
        encode(kind, weights, curvature, 32).dense() - weights,
        shaped_noise(weights, curvature, kind == "TR3", generator),
    )
    real, noise = ((error @ h * error).sum().item() for error in errors)
    assert real / noise == pytest.approx(ratio, rel=0.2)
    assert noise < 0.6 * h.trace() * len(weights) / 64  # white noise of the same level


def test_options_are_predicted_by_medians_over_the_spot_matrices():
    spots = {f"spot{i}": {PROBE: 1, "TR3": real, "TR2": 4 * real} for i, real in enumerate((1.25, 1.5, 9))}
    found = spots | {"dead": {PROBE: 0, "TR3": 0, "TR2": 0}, "other": {PROBE: 2, "odd(1)": 5}}
    damages = predicted({"spot2": ["TR3"], "other": ["TR2", "TR3", "odd(1)"]}, found)
    assert damages == {"spot2": {"TR3": 9}, "other": {"TR2": 12, "TR3": 3, "odd(1)": 5}}
    with pytest.raises(lookatmyquant.InputError, match="--method direct"):
        predicted({"other": ["TR3"]}, {name: found[name] for name in ("dead", "other")})
