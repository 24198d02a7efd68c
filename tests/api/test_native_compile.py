import json
from dataclasses import replace

import pytest
import torch
from support.families import save_family
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.formats.native.pieces import bucket_sizes
from lookatmyquant.formats.native.read import contents
from lookatmyquant.planning.limits import price_of
from lookatmyquant.planning.targets import TARGETS

FEW = replace(SETTINGS[Effort.fast], window=64, fit_windows=32, check_windows=6, sample_rows=32, tries=8)
OWN = "gptq(bits=3, group=32)"


@pytest.fixture(scope="module", autouse=True)
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT * 12, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, Effort.fast, FEW)
        patch.setitem(SETTINGS, Effort.default, replace(FEW, tuning_rounds=1, tuning_windows=32, least_tuned=0.1))
        yield path


@pytest.fixture(scope="module")
def profile(tiny_model, text):
    return lookatmyquant.measure(tiny_model, menu="native", program=OWN, calibration=text, effort="fast")


def test_buckets_double_and_cover_the_table():
    assert bucket_sizes(262_144) == [256, *(256 << power for power in range(10))]
    assert bucket_sizes(50_257)[:3] == [273, 256, 512]
    assert all(sum(bucket_sizes(rows)) == rows and min(bucket_sizes(rows)) > 0 for rows in range(1, 1200))


def test_a_file_keeps_its_budget_and_gives_the_logits_that_were_scored(tiny_model, profile, tmp_path):
    plan = lookatmyquant.plan(profile, tmp_path / "plan.json", size="700KB", pin={"blk.1.ffn_up": OWN})
    assert plan.pieces["model.layers.1.mlp.up_proj.weight"] == OWN
    built = lookatmyquant.build(tmp_path / "plan.json", path := tmp_path / "a.lamq")
    assert 650_000 < path.stat().st_size == built.bytes <= plan.bytes <= 700_000
    assert built.measured_kl == pytest.approx(built.predicted_kl, rel=0.5)
    tokens = torch.from_numpy(plan.calibration.check).long()
    original = lookatmyquant.api.steps.open_source(tiny_model).load(torch.float32)
    with torch.no_grad():
        want, got = (model(tokens).logits.log_softmax(-1) for model in (original, lookatmyquant.load(path)))
    assert (want.exp() * (want - got)).sum(-1).mean().item() == pytest.approx(built.measured_kl, rel=1e-3)


def test_each_target_gets_the_plan_that_is_best_at_its_price(profile):
    plans = {name: lookatmyquant.plan(profile, bpw=4, target=name) for name in TARGETS}
    assert len({json.dumps([plan.pieces, plan.cache]) for plan in plans.values()}) == 4
    layout, damages = profile.layout, profile.damages
    for name, target in TARGETS.items():
        most = target.uniform_price(layout, 4) / target.batch
        assert price_of(layout, target, plans[name].pieces, plans[name].cache) <= most
        for other in plans.values():
            assert (
                price_of(layout, target, other.pieces, other.cache) > most
                or other.predicted_kl >= plans[name].predicted_kl
            )
        for kind in ("TR3", "LM3", "TR4", "LM4"):
            if price_of(layout, target, dict.fromkeys(damages, kind), {}) <= most:
                assert plans[name].predicted_kl < sum(menu[kind] for menu in damages.values())


def test_special_tokens_rank_first_and_no_bucket_is_free(profile):
    order = profile.calibration.ranks["model.embed_tokens.weight"]
    assert {0, 1, 2} <= set(order[:64])
    frequent, rare = (profile.damages[f"model.embed_tokens.weight#{i}"] for i in range(2))
    assert "TR1" not in rare
    assert 0.01 * frequent["TR3"] < rare["TR3"] < frequent["TR3"]


@pytest.mark.parametrize("family", ["gpt2", "gemma4_moe", "qwen3_5"])
def test_families_compile_with_a_cache_and_are_tuned(family, text, tmp_path):
    model, path = save_family(tmp_path / "model", family), tmp_path / "a.lamq"
    built = lookatmyquant.compile(model, path, bpw=2.5, target="laptop", calibration=text)
    assert 0.5 < built.measured_kl / built.predicted_kl < 3  # a change of expert is beyond a quadratic model
    with contents(path) as weights:
        assert weights.cache
        for name, shape in weights.source.shapes.items():
            rows = torch.arange(shape[0]).flip(0)[::3]
            torch.testing.assert_close(weights.tensor(name, rows), weights.tensor(name)[rows])


def test_without_text_every_bucket_has_the_same_bits(tiny_model, tmp_path):
    built = lookatmyquant.compile(tiny_model, tmp_path / "a.lamq", like="Q4_K_M", calibration="none")
    assert built.measured_kl < 0.1
    assert len([t for t in lookatmyquant.inspect(built.path).tensors if "embed" in t.name]) == 1


NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def test_attention_beside_the_mlp_is_measured(text, tmp_path):
    model = save_model(tmp_path, kind="phi", **NARROW)
    profile = lookatmyquant.measure(model, menu="native", calibration=text, effort="fast")
    assert profile.damages["model.layers.0.mlp.fc1.weight"]["TR3"] > 0


def test_a_head_of_another_name_is_not_taken_for_the_table(tmp_path):
    model = save_model(tmp_path, kind="biogpt", tie_word_embeddings=False, **NARROW)
    with pytest.raises(InputError, match="head is output_projection"):
        lookatmyquant.compile(model, tmp_path / "a.lamq", bpw=6, calibration="none")


def test_without_text_a_program_is_tried_on_whole_matrices(tmp_path):
    model = save_model(tmp_path, **NARROW)
    profile = lookatmyquant.measure(model, menu="native", program="svd(32)", calibration="none", effort="fast")
    menu = profile.damages["model.layers.0.mlp.up_proj.weight"]
    assert menu["svd(32)"] > 3 * menu["TR3"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.lamq", {"rewrite": True}, "for GGUF files"),
        ("a.lamq", {"split_size": "1MB"}, "not split"),
        ("a.lamq", {"pin": "*.v_proj=Q4_K"}, "not on its menu"),
        ("a.lamq", {"program": "awq"}, "cannot use"),
        ("a.lamq", {"program": "gptq(bits=99)"}, "bits"),
        ("a.gguf", {"program": OWN}, "Only a native file"),
        ("a.gguf", {"pin": "*.v_proj=TR3"}, "not on its menu"),
    ],
)
def test_what_does_not_suit_the_menu_is_refused(tiny_model, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        lookatmyquant.compile(tiny_model, tmp_path / name, bpw=5, **options)
    assert not list(tmp_path.iterdir())
