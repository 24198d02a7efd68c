"""Profiles and plans on disk, whole, edited and damaged."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lookatmyquant
from lookatmyquant.errors import InputError
from lookatmyquant.planning import Array, Budget, load_plan, load_profile, make_plan, parse_pins
from lookatmyquant.planning.targets import DISK
from lookatmyquant.planning.values import Value

FIXTURES = Path(__file__).parent / "fixtures"
PLAN, PROFILE = FIXTURES / "plan-1.json", FIXTURES / "profile-1.json"


def edited(original, folder, old, new):
    text = original.read_text(encoding="utf-8")
    assert old in text
    (folder / original.name).write_text(text.replace(old, new, 1), encoding="utf-8")
    return folder / original.name


def test_format_1_still_opens():
    plan = load_plan(PLAN)
    again = make_plan(load_profile(PROFILE), Budget.parse(like=plan.like))
    assert again.model_copy(update={"format": 1, "measured": None}) == plan


def test_format_2_still_opens():
    profile, plan = load_profile(PROFILE.with_stem("profile-2")), load_plan(PLAN.with_stem("plan-2"))
    assert plan.profile() == profile
    assert (plan.types_for(profile.layout), plan.cache_for(profile.layout)) == (plan.pieces, plan.cache)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_is_still_planned_from_and_saved(version, tmp_path):
    profile, plan = (FIXTURES / f"{kind}-{version}.json" for kind in ("profile", "plan"))
    assert load_profile(profile).format == load_plan(plan).format == version
    kept = load_plan(plan)
    budget = replace(Budget.of(kept.budget), target=kept.target or DISK)
    assert make_plan(load_profile(profile), budget, parse_pins(kept.pins)).pieces.keys() == kept.pieces.keys()
    assert lookatmyquant.plan(profile, tmp_path / "plan", bpw=8) == load_plan(tmp_path / "plan")


def test_round_trip(profile, tmp_path):
    plan = make_plan(profile, Budget.parse(bpw=5))
    profile.save(tmp_path / "profile")
    plan.save(tmp_path / "plan")
    assert (load_profile(tmp_path / "profile"), load_plan(tmp_path / "plan")) == (profile, plan)
    text = (tmp_path / "plan").read_text(encoding="utf-8")
    assert list(json.loads(text))[-2:] == ["calibration", "measured"]
    assert plan.profile() == profile
    assert sum('.weight": "' in line for line in text.splitlines()) == len(plan.pieces)


@pytest.mark.parametrize("dtype", ["int32", ">i4", "uint8", "float16", "float64", "bool"])
def test_arrays_keep_their_values(dtype):
    class Holder(Value):
        array: Array

    array = np.arange(6).reshape(2, 3).astype(dtype).T
    back = Holder.model_validate_json(Holder(array=array).model_dump_json()).array
    assert back.dtype.name == array.dtype.name
    assert np.array_equal(back, array)


def test_a_plan_saved_by_another_editor(tmp_path):
    text = PLAN.read_text(encoding="utf-8").replace('": "Q', '": "q').replace("\n", "\r\n\r\n")
    text = re.sub(r'"[\w.]+":|"plan"|"default"', lambda word: word[0].upper(), text).replace('"Q":', '"q":')
    (tmp_path / "plan").write_bytes(text.encode("utf-8-sig"))
    layout = load_profile(PROFILE).layout
    assert load_plan(tmp_path / "plan").types_for(layout) == load_plan(PLAN).pieces


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "format 3.*Upgrade"),
        ('"format": 1,', "", "not a plan"),
        ('"kind": "plan"', '"kind": "profile"', "is a profile, not a plan"),
        ('"kind": "plan"', '"kind": []', "not a plan"),
        ('"seed": 0', '"seed": 0, "seed": 1', "'seed' appears twice"),
        ('"seed": 0', '"seed": true', "seed"),
        ('"seed": 0', '"seed": 0, "sead": 1', "sead"),
        ('"seed": 0', '"seed": ' + "[" * 100_000, "nested too deeply"),
        ('"seed": 0', '"seed": ' + "9" * 100_000, "not valid JSON"),
        ('"max_kl": null', '"max_kl": NaN', "max_kl.*finite"),
        ('"max_kl": null', '"max_kl": 1e999', "max_kl.*finite"),
        ('"shape": [', '"shape": [2,', "needs .* bytes, but it holds"),
        ('"shape": [', '"shape": [1000000000,', "limit"),
        ('"dtype": "int32"', '"dtype": "object"', "dtype"),
        ('"dtype": "int32"', '"dtype": "uint32"', "must be int32"),
        ('"lookup": 0.2', '"lookup": 1e300', "lookup"),
        ('"q": 0.125', '"q": 1e300', "damping"),
        ('"base64": "', '"base64": "!', "calibration > fit"),
    ],
    ids=lambda text: text[:24],
)
def test_damaged_plans(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load_plan(edited(PLAN, tmp_path, old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bytes": ', '"bytes": 1', r"takes \d+ bytes as"),
        ('"damage": ', '"damage": -', "damage"),
        ('"program": "Q4_0"', '"program": "Q9"', "cannot be stored as 'Q9'"),
        ('"program": "Q4_0"', '"program": "Q8_0"', "twice"),
        ('"token_embd.weight": [', '"other": [', "'other' has options but is not a piece"),
        ('"fixed": "F32"', '"fixed": null', "has no options"),
        ('"fixed": "F32"', '"fixed": "F33"', "cannot be stored"),
        ('"name": "output_norm.weight"', '"name": "token_embd.weight"', "listed 2 times"),
    ],
)
def test_damaged_profiles(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load_profile(edited(PROFILE, tmp_path, old, new))


@pytest.mark.parametrize(("original", "load"), [(PLAN, load_plan), (PROFILE, load_profile)])
def test_any_truncation_is_refused(tmp_path, original, load):
    data = original.read_bytes().rstrip()
    for length in range(0, len(data), 37):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(InputError, match="cut short"):
            load(tmp_path / "cut")


def test_an_emphasis_that_would_overflow_is_refused(tmp_path):
    plan = load_plan(PLAN)
    plan.calibration.emphasis["q"][0, 0] = 6e4
    plan.save(tmp_path / "plan")
    with pytest.raises(InputError, match="emphasis is over the limit"):
        load_plan(tmp_path / "plan")


def test_other_files_are_refused(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\x03\0\0\0\xff")
    (tmp_path / "list.json").write_bytes(b"[]")
    for name, message in [("model.gguf", "not a plan"), ("list.json", "not a plan"), ("absent", "Cannot read")]:
        with pytest.raises(InputError, match=message):
            load_plan(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_embd.weight": None}, "no type for token_embd.weight"),
        ({"token_embd.weight": None, "token_embed.weight": "Q4_0"}, "not a piece.*Did you mean token_embd.weight"),
        ({"Token_Embd.weight": "Q4_0"}, "'token_embd.weight' twice"),
        ({"output_norm.weight": "F16"}, "not a piece"),
        ({"token_embd.weight": "q80"}, "Did you mean Q8_0"),
        ({"token_embd.weight": "Q4_K"}, "does not fit"),
        ({"token_embd.weight": "F32"}, 'over its ceiling.*"max_bytes"'),
    ],
)
def test_refused_edits(change, message):
    plan = load_plan(PLAN)
    pieces = {name: program for name, program in (plan.pieces | change).items() if program}
    with pytest.raises(InputError, match=message):
        plan.model_copy(update={"pieces": pieces}).types_for(load_profile(PROFILE).layout)


def test_the_ceiling_can_be_lifted():
    plan = load_plan(PLAN)
    pieces = dict.fromkeys(plan.pieces, "F32")
    lifted = plan.model_copy(update={"pieces": pieces, "max_bytes": None})
    assert lifted.types_for(load_profile(PROFILE).layout) == pieces
