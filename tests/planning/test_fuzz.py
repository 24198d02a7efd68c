"""A damaged profile, plan, prior or target is refused or works. It never gives a traceback."""

import base64
import json
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from support.fuzz import damaged_bytes, damaged_json, survives

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.planning import Budget, load_plan, load_profile, make_plan
from lookatmyquant.planning.caches import Cache
from lookatmyquant.planning.priors.prior import SHIPPED
from lookatmyquant.reporting.comparison import compare

FIXTURES = Path(__file__).parent / "fixtures"
BUDGETS = [
    {"bpw": 6},
    {"bpw": 6, "target": "server"},
    {"like": "Q5_K_M", "prior": True},
    {"tier": "Q4_K_M"},
    {"max_kl": 0.01, "pin": "*.v_proj=F16"},
    {"as_fast_as": "Q8_0"},
    {"vram": "4MB", "margin": 0, "ram": "1GB", "context": 256},
    {"ram": "1GB"},
]


@pytest.fixture(scope="module")
def profiles(make_layout, make_profile):
    caches = tuple(Cache(side=side, layers=(0,), heads=4, width=64, window=None) for side in ("keys", "values"))
    profile = make_profile(make_layout(layers=1).model_copy(update={"caches": caches}))
    damages = {cache.name: {"Q4_0": 0.1, "Q8_0": 1e-4, "F16": 0.0} for cache in caches}
    return [profile.model_copy(update={"caches": damages}), load_profile(FIXTURES / "profile-2.json")]


def written(path, document, generator):
    if generator.random() < 0.15:
        path.write_bytes(damaged_bytes(json.dumps(document).encode(), generator))
    else:
        path.write_text(json.dumps(damaged_json(document, generator)), encoding="utf-8")
    return path


def test_profiles(profiles, tmp_path):
    documents = [profile.model_dump(mode="json") for profile in profiles]

    def trial(generator):
        profile = load_profile(written(tmp_path / "profile", generator.choice(documents), generator))
        for budget in BUDGETS:
            with suppress(InputError):
                plan = lookatmyquant.plan(profile, **budget)
                assert plan.bytes == profile.layout.file_bytes(plan.types_for(profile.layout))
        lookatmyquant.prior(profile, tmp_path / "prior")

    survives(trial, 30)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"layers":1,', '"layers":1000000000000,'),
        ('"layers":[0]', '"layers":[1]'),
        ('"blk.0.attn_norm', '"blk.5.attn_norm'),
        ("blk.0.ffn_down", "blk.0.ffn_dawn"),
    ],
)
def test_memory_is_not_counted_for_a_layout_that_is_not_a_model(profiles, tmp_path, old, new):
    (tmp_path / "profile").write_text(profiles[0].model_copy(update={"caches": {}}).model_dump_json().replace(old, new))
    with pytest.raises(InputError, match="layers"):
        lookatmyquant.plan(tmp_path / "profile", ram="1GB")


def test_the_order_of_keys_makes_no_difference(profiles, tmp_path):
    (tmp_path / "sorted").write_text(json.dumps(profiles[0].model_dump(mode="json"), sort_keys=True))
    for vram in (18, 19, 20, 22):
        budget = {"vram": f"{vram}MB", "margin": 0, "context": 4096}
        ours, theirs = (lookatmyquant.plan(each, **budget) for each in (profiles[0], tmp_path / "sorted"))
        assert (ours.pieces, ours.flags) == (theirs.pieces, theirs.flags)


def test_plans(profiles, tmp_path):
    plans = make_plan(profiles[0], Budget.parse(ram="1GB")), load_plan(FIXTURES / "plan-2.json")
    documents = [plan.model_dump(mode="json") for plan in plans]

    def trial(generator):
        document = generator.choice(documents)
        if generator.random() < 0.3:
            measured = damaged_json(json.loads(zlib.decompress(base64.b64decode(document["measured"]))), generator)
            packed = base64.b64encode(zlib.compress(json.dumps(measured).encode())).decode()
            (tmp_path / "plan").write_text(json.dumps(document | {"measured": packed}), encoding="utf-8")
        else:
            written(tmp_path / "plan", document, generator)
        plan = load_plan(tmp_path / "plan")
        layout = profiles[plan.native].layout
        assert len(plan.types_for(layout) | plan.cache_for(layout)) == len(layout.pieces) + len(layout.caches)
        if profile := plan.profile():
            assert compare(plan, profile).ours.bytes > 0

    survives(trial, 30)


def test_priors(profiles, tmp_path):
    document = json.loads(SHIPPED.read_text(encoding="utf-8"))

    def trial(generator):
        prior = written(tmp_path / "prior", document, generator)
        assert lookatmyquant.plan(generator.choice(profiles), bpw=6, prior=prior).predicted_kl >= 0

    survives(trial, 40)


def test_targets(profiles, tmp_path):
    fields = {"batch": 4, "context": 8192, "bits_per_operation": 0.5, "timed": False, "operations": {"Q4_K": 2}}

    def trial(generator):
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in damaged_json(fields, generator).items())
        data = text.replace('":', '" =').encode()
        (tmp_path / "a.toml").write_bytes(damaged_bytes(data, generator) if generator.random() < 0.3 else data)
        assert lookatmyquant.plan(profiles[0], **generator.choice(BUDGETS) | {"target": tmp_path / "a.toml"}).pieces

    survives(trial, 20)
