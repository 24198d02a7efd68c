"""Budgets and pins, from what a user types to the plan."""

import re
import shlex
import subprocess
import sys

import pytest

from lookatmyquant.errors import InputError
from lookatmyquant.planning import Budget, check_feasible, make_plan, parse_pins, stock_bytes

ROOMY = Budget.parse(bpw=6)


def typed(text):
    flag, value = shlex.split(text)
    return Budget.parse(**{flag.removeprefix("--").replace("-", "_"): value})


def suggestion(refusal):
    return typed(re.search(r"Give (--\S+ \S+) or more", str(refusal.value))[1])


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("250MB", 250_000_000),
        ("8gb", 8 * 10**9),
        (" 8 GB ", 8 * 10**9),
        ("7.5GiB", 15 * 2**29),
        ("1.001kB", 1001),
        (".5GB", 5 * 10**8),
        ("105454112", 105_454_112),
        ("105,454,112 bytes", 105_454_112),
        (4096, 4096),
    ],
)
def test_sizes(size, expected):
    budget = Budget.parse(size=size)
    assert budget.size == expected
    assert typed(budget.text) == budget


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "No budget"),
        ({"size": "1GB", "like": "Q4_0"}, "--size and --like cannot"),
        ({"size": "250"}, "no unit"),
        ({"size": "4.5"}, "unclear"),
        ({"size": "1,5GB"}, "unclear"),
        ({"size": "1,500GB"}, "unclear"),
        ({"size": "8Gb"}, "bits or bytes. For bytes, write 8GB"),
        ({"size": "8G"}, "unit"),
        ({"size": "0MB"}, "between"),
        ({"size": "9999TB"}, "between"),
        *(({"size": size}, "not a size") for size in ["", "-1GB", "big", "1e9", "9" * 5000, -5]),
        *(({"bpw": bits}, "above zero") for bits in [0, -1, float("nan"), float("inf"), "many", True]),
        ({"bpw": 450}, "limit"),
        ({"max_kl": 0}, "above zero"),
        ({"like": "q4km"}, "Did you mean Q4_K_M"),
    ],
)
def test_refused_budgets(arguments, message):
    with pytest.raises(InputError, match=message):
        Budget.parse(**arguments)


@pytest.mark.parametrize("width", [576, 2048])
def test_budgets_are_filled_and_never_passed(make_layout, make_profile, width):
    profile = make_profile(make_layout(layers=30, width=width, hidden=1536, vocabulary=49153, groups=4))
    layout, last = profile.layout, None
    for bpw in (4.6, 5.3, 8, 12):
        plan = make_plan(profile, Budget.parse(bpw=bpw))
        assert 0.995 * bpw <= 8 * (plan.bytes - layout.header_bytes) / layout.parameters <= bpw
        assert plan.bytes == layout.file_bytes(plan.types_for(layout))
        assert last is None or plan.predicted_kl < last.predicted_kl
        last = plan
    plan = make_plan(profile, Budget.parse(like="q4_k_m"))
    assert (plan.budget, plan.like, plan.max_bytes) == ("--like Q4_K_M", "Q4_K_M", stock_bytes(layout, "Q4_K_M"))
    assert 0.995 * plan.max_bytes <= plan.bytes <= plan.max_bytes - 1024


def test_pins_may_take_all_of_a_stock_size(profile):
    plan = make_plan(profile, Budget.parse(like="Q8_0"), parse_pins(["*=Q8_0"]))
    assert plan.bytes == plan.max_bytes


def test_max_kl_mirrors_a_size(profile):
    sized = make_plan(profile, ROOMY)
    plan = make_plan(profile, Budget.parse(max_kl=sized.predicted_kl))
    assert (plan.pieces, plan.max_bytes, plan.max_kl) == (sized.pieces, None, sized.predicted_kl)


@pytest.mark.parametrize("text", ["--size 100KB", "--bpw 1", "--like Q1_0"])
@pytest.mark.parametrize("pins", [(), parse_pins(["token_embd=F32"])])
def test_the_smallest_size_works_when_pasted_back(profile, text, pins):
    with pytest.raises(InputError, match="smallest possible file") as early:
        check_feasible(profile.layout, typed(text), pins)
    with pytest.raises(InputError) as late:
        make_plan(profile, typed(text), pins)
    assert str(early.value) == str(late.value)
    exact = Budget.parse(size=re.search(r"is ([\d,]+ bytes)", str(early.value))[1])
    assert make_plan(profile, exact, pins).bytes == exact.size
    assert exact.size <= make_plan(profile, suggestion(early), pins).bytes <= 1.002 * exact.size
    with pytest.raises(InputError):
        check_feasible(profile.layout, Budget.parse(size=exact.size - 1), pins)


def test_the_least_kl_works_when_pasted_back(profile):
    pins = parse_pins(["*attn_v=Q2_K"])
    with pytest.raises(InputError, match="least predicted KL with these pins") as refusal:
        make_plan(profile, Budget.parse(max_kl=1e-9), pins)
    assert make_plan(profile, suggestion(refusal), pins).predicted_kl <= suggestion(refusal).max_kl


def test_without_calibration_there_is_no_kl(profile, make_profile):
    relative = make_profile(profile.layout, calibrated=False)
    assert make_plan(relative, ROOMY).predicted_kl is None
    with pytest.raises(InputError, match="--calibration none"):
        make_plan(relative, Budget.parse(max_kl=1))


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        (["blk.*.attn_v=bf16"], {"blk.0.attn_v.weight", "blk.1.attn_v.weight"}),
        ([" *.1.*.V_PROJ.weight = BF16"], {"blk.1.attn_v.weight"}),
        ({"lm_head": "BF16"}, {"token_embd.weight"}),
        (["blk.0.*=Q4_0", "blk.0.attn_q=BF16", "blk.0.attn_q=BF16"], {"blk.0.attn_q.weight"}),
    ],
)
def test_pins(profile, pins, expected):
    plan = make_plan(profile, ROOMY, parse_pins(pins))
    assert {name for name, program in plan.pieces.items() if program == "BF16"} == expected
    assert plan.bytes <= plan.max_bytes


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        (["attn_v"], "not GLOB=TYPE"),
        (["=Q4_0"], "not GLOB=TYPE"),
        (["*=Q8"], "Did you mean Q8_0"),
        (["attn_v=Q8_0"], r"matches no tensor. Did you mean \*attn_v\*"),
        (["token_embed=Q8_0"], "Did you mean token_embd"),
        (["*norm=F16"], "type is fixed"),
        (["*=Q4_K"], "Q4_K does not fit token_embd.weight"),
        (["token_embd=Q8_0", "*=Q4_0"], "later pins override it"),
    ],
)
def test_refused_pins(make_layout, pins, message):
    with pytest.raises(InputError, match=message):
        check_feasible(make_layout(width=576), Budget.parse(max_kl=0.1), parse_pins(pins))


def test_a_later_pin_excuses_a_type_that_does_not_fit(make_layout, make_profile):
    plan = make_plan(make_profile(make_layout(hidden=96)), ROOMY, parse_pins(["*=Q4_K", "*ffn_down=Q4_0"]))
    assert set(plan.pieces.values()) == {"Q4_K", "Q4_0"}


def test_a_pin_needs_its_option_measured(profile):
    narrow = profile.model_copy(update={"options": {name: menu[:3] for name, menu in profile.options.items()}})
    with pytest.raises(InputError, match="did not measure"):
        make_plan(narrow, ROOMY, parse_pins(["token_embd=Q8_0"]))


def test_planning_imports_nothing_slow():
    code = "import sys, lookatmyquant.planning; print({'torch', 'numba', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
