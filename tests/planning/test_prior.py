"""Fitting a prior and planning from it, on made-up profiles."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

import lookatmyquant
from lookatmyquant.errors import InputError
from lookatmyquant.planning import Tensor, fitting_types, load_plan, stock_types
from lookatmyquant.planning.caches import Cache
from lookatmyquant.planning.layout import Coding
from lookatmyquant.planning.priors.fit import fit_prior
from lookatmyquant.planning.priors.prior import SHIPPED, load_prior
from lookatmyquant.planning.priors.reuse import shape_key

COSTS = {"attn_q": 1, "attn_k": 8, "attn_v": 30, "attn_output": 2, "ffn_gate": 1, "ffn_up": 4, "ffn_down": 12}


def lawful(profile):
    """With damages that follow class, depth and the table's size, and the noise that it had."""
    layout, options = profile.layout, {}
    body = sum(piece.weights for piece in layout.pieces[1:])
    for piece in layout.pieces:
        if piece.name.startswith("blk."):
            _, layer, kind, _ = piece.name.split(".")
            cost = COSTS[kind] * (1 + 12 * (int(layer) / (layout.layers - 1) - 0.5) ** 2) / layout.layers
        else:
            cost = 200 * (piece.weights / body) ** 0.7
        rng = np.random.default_rng(list(piece.name.encode()))
        options[piece.name] = tuple(
            o.model_copy(update={"damage": cost * rng.lognormal(sigma=0.1) * 4 ** (-8 * o.bytes / piece.weights)})
            for o in profile.options[piece.name]
        )
    return profile.model_copy(update={"options": options})


def guesses(layout, ranked=True):
    return load_prior(SHIPPED).damages(layout, {piece.name: fitting_types(piece) for piece in layout.pieces}, ranked)


def with_pieces(layout, *pieces, **fields):
    return layout.model_copy(update={"tensors": (*layout.tensors, *pieces), **fields})


def test_a_fitted_prior_plans_a_model_of_another_size_nearly_as_well_as_measuring(make_layout, make_profile, tmp_path):
    sizes = (8, 320), (12, 20480), (10, 4096)
    *known, new = (lawful(make_profile(make_layout(layers=n, vocabulary=rows))) for n, rows in sizes)
    known[0].save(tmp_path / "one.json")
    fitted = lookatmyquant.prior([tmp_path / "one.json", known[1]], tmp_path / "prior.json")
    assert fitted.classes["attn_v"] / fitted.classes["ffn_up"] == pytest.approx(30 / 4, rel=0.15)
    assert load_prior(tmp_path / "prior.json").size_power == pytest.approx(0.7, abs=0.07)

    def log_kl(types):
        return math.log(sum(menu[types[name]] for name, menu in new.damages.items()))

    stock = log_kl(stock_types(new.layout, "Q4_K_M"))
    measured, guessed, shipped = (
        log_kl(lookatmyquant.plan(new, like="Q4_K_M", prior=prior).pieces)
        for prior in (False, tmp_path / "prior.json", True)
    )
    assert stock - guessed > 0.85 * (stock - measured) > 0
    assert guessed < shipped


def test_a_priors_plan_ignores_what_was_measured_and_says_that_it_is_a_guess(profile, tmp_path):
    profile.save(tmp_path / "profile.json")
    script = "import sys; from lookatmyquant.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    arguments = "plan", "profile.json", "--prior", "--like", "Q4_K_M", "-o", "plan.json"
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "predicted KL is a guess" in done.stderr
    plan = load_plan(tmp_path / "plan.json")
    assert plan.profile().guessed == "the shipped prior"
    assert plan.pieces == lookatmyquant.plan(lawful(profile), like="Q4_K_M", prior=True).pieces
    assert plan.pieces != lookatmyquant.plan(profile, like="Q4_K_M").pieces


def test_classes_that_the_prior_never_saw(make_layout):
    def piece(name, *shape, **fields):
        return Tensor(name=f"{name}.weight", sources=(name,), shape=shape, **fields)

    layout = with_pieces(
        make_layout(layers=4, tied=False),
        piece("blk.1.ffn_down_exps", 64, 256, 512, idle=0.9),
        piece("blk.1.ssm_out", 256, 256),
        piece("blk.1.ssm_alpha", 8, 256),
        piece("per_layer_token_embd", 320, 1024, idle=1),
    )
    damage = {name.removesuffix(".weight"): menu["Q4_K"] for name, menu in guesses(layout).items()}
    assert damage["blk.1.ffn_down_exps"] == damage["blk.1.ffn_down"]  # so each of its weights matters far less
    assert damage["blk.1.ssm_out"] == damage["blk.1.attn_output"]
    assert damage["blk.1.attn_k"] < damage["blk.1.ssm_alpha"] < damage["blk.1.ffn_down"]
    assert 0 < damage["token_embd"] < damage["per_layer_token_embd"] < damage["output"]
    assert {"ffn_down_exps", "ssm_alpha", "output"} <= set(load_prior(SHIPPED).unseen(layout))


def test_a_prior_from_one_menu_serves_the_other_and_the_caches(profile, make_layout):
    def piece(name, rows, *more, table=False):
        sources = (name.partition("#")[0], *more)
        return Tensor(name=name, sources=sources, shape=(rows, 256), native=Coding(parts=1, table=table))

    buckets = [piece(f"model.embed_tokens.weight#{i}", 256, "lm_head.weight", table=True) for i in range(3)]
    matrices = [piece(f"model.layers.0.self_attn.{x}_proj.weight", 256) for x in "qv"]
    caches = tuple(Cache(side=side, layers=(0,), heads=2, width=64, window=None) for side in ("keys", "values"))
    layout = make_layout().model_copy(update={"tensors": (*buckets, *matrices), "native": True, "caches": caches})
    prior, menus = fit_prior([lawful(profile)]), {each.name: fitting_types(each) for each in layout.pieces}
    ranked, unranked = (prior.damages(layout, menus, flag) for flag in (True, False))
    first, second, third = (ranked[bucket.name]["TR3"] for bucket in buckets)
    assert first > second > third
    assert [unranked[bucket.name]["TR3"] for bucket in buckets] == pytest.approx([(first + second + third) / 3] * 3)
    q, v = (ranked[matrix.name] for matrix in matrices)
    assert v["LM4"] / q["LM4"] == pytest.approx(30, rel=0.4)
    assert v["LM5"] < v["TR4"] < v["LM4"]
    assert all(ranked[c.name]["KV2"] > ranked[c.name]["KV8"] > ranked[c.name]["F16"] == 0 for c in caches)


def test_the_shape_key_follows_shapes_alone(make_layout):
    layout = make_layout()
    assert shape_key(layout) == shape_key(layout.with_extra(64))
    changes = {"architecture": "qwen2"}, {"tensors": layout.tensors[::-1]}
    others = make_layout(hidden=768), make_layout(tied=False), *(layout.model_copy(update=x) for x in changes)
    assert len({shape_key(each) for each in (layout, *others)}) == 5


def test_refusals(profile, make_layout, make_profile, tmp_path):
    profile.save(path := tmp_path / "profile.json")
    guessed = load_prior(SHIPPED).applied(profile, "the shipped prior")
    for profiles, output, reason in [
        ([], "prior.json", "No profile"),
        ([path], path.name, "also an input"),
        (guessed, "prior.json", "comes from the shipped prior"),
        (make_profile(make_layout(), calibrated=False), "prior.json", "--calibration none"),
        (make_profile(make_layout(width=80, hidden=80)), "prior.json", "no layer matrix"),
    ]:
        with pytest.raises(InputError, match=reason):
            lookatmyquant.prior(profiles, tmp_path / output)
    (damaged := tmp_path / "damaged.json").write_text(json.dumps(json.loads(SHIPPED.read_text()) | {"level": -1}))
    (copy := tmp_path / "copy.json").write_text("\ufeff" + SHIPPED.read_text(), encoding="utf-8", newline="\r\n")
    assert load_prior(copy) == load_prior(SHIPPED)
    (target := tmp_path / "target.toml").write_text("batch = 2")
    for options, reason in [
        ({"prior": damaged}, "not a valid prior: at 'level'"),
        ({"prior": path}, "is a profile, not a prior"),
        ({"prior": copy, "output": copy}, "also an input"),
        ({"target": target, "output": target}, "also an input"),
        ({"target": target, "overrides": target}, "also an input"),
    ]:
        with pytest.raises(InputError, match=reason):
            lookatmyquant.plan(path, bpw=4, **options)
    target = target.rename(tmp_path / "target.gguf")
    with pytest.raises(InputError, match="also an input"):
        lookatmyquant.compile("example/tiny", target, bpw=4, target=target)
