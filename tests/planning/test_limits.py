"""Several limits at once, targets and their files, and speed as a budget."""

import itertools
import re

import numpy as np
import pytest

from lookatmyquant import InputError
from lookatmyquant.planning import GGUF_MENU, Budget, check_feasible, make_plan, parse_pins, stock_types
from lookatmyquant.planning.menus import BLOCKS
from lookatmyquant.planning.solver import least_damage_within, total
from lookatmyquant.planning.targets import TARGETS, Target, read_target

TOML = "# mine\nbatch = 4\ncontext = 1024\nbits_per_operation = 0.5\n\n[operations]\nQ4_K = 2\nIQ2_S = 3.5\n"


def test_several_limits_against_brute_force():
    """Charging a limit as damage is not exact. It must be sound, and nearly always right."""
    right = cases = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        counts = rng.integers(1, 5, size=rng.integers(1, 6))
        damages = [rng.exponential(size=count).tolist() for count in counts]
        prices = [[rng.integers(60, size=count).tolist() for count in counts] for _ in range(2 + (seed % 30 == 0))]
        choices = list(itertools.product(*map(range, counts)))
        limits = [(rows, int(total(rows, choices[rng.integers(len(choices))]))) for rows in prices]
        within = [choice for choice in choices if all(total(rows, choice) <= most for rows, most in limits)]
        found = least_damage_within(limits, damages)
        if found is None:
            assert not within or len(limits) > 2
            continue
        assert tuple(found) in within
        neighbours = [choice for choice in within if np.count_nonzero(np.subtract(choice, found)) == 1]
        assert all(total(damages, choice) >= total(damages, found) for choice in neighbours)
        right += total(damages, found) == min(total(damages, choice) for choice in within)
        cases += 1
    assert 100 < cases < 150 and right >= 0.93 * cases


@pytest.mark.parametrize(
    "saved",
    [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), str.lower, str.upper],
    ids=["plain", "windows", "lower", "upper"],
)
def test_a_target_file_as_people_save_it(saved, tmp_path):
    (path := tmp_path / "Mine.TOML").write_bytes(saved(TOML).encode())
    assert read_target(path) == Target(
        batch=4, context=1024, bits_per_operation=0.5, operations={"Q4_K": 2, "IQ2_S": 3.5}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"batch: 4", "not valid TOML"),
        (b"batch = 1\nBatch = 2", "a key twice"),
        (b"bacth = 1", "'bacth'.*sets some of batch"),
        (b"batch = 0", "'batch'.*greater"),
        (b'context = "2048"', "'context'.*integer"),
        (b"bits_per_operation = nan", "finite"),
        (b"[operations]\nQ4_K = -1", "Q4_K.*greater"),
        (b"[operations]\nQ4K = 1", "Did you mean Q4_K"),
        (b"[operations]\nQ4_K = 1\nq4_k = 2", "listed twice"),
        ("batch = 1".encode("utf-16"), "not UTF-8"),
        (b"#" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refused_target_files(content, message, tmp_path):
    (path := tmp_path / "target.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_target(path)


def test_target_names(tmp_path):
    assert read_target(" Laptop ") == TARGETS["laptop"]
    with pytest.raises(InputError, match="Did you mean server"):
        read_target("sever")
    with pytest.raises(InputError, match="Cannot read"):
        read_target(tmp_path / "missing.toml")


def timed(folder, seconds):
    """A target under which a weight of each type takes that long."""
    bits = {kind: 8 * BLOCKS[kind][1] / BLOCKS[kind][0] for kind in seconds}
    lines = [f"{kind} = {40 * time - bits[kind]}" for kind, time in seconds.items()]
    (path := folder / "timed.toml").write_text(
        "\n".join(["timed = true\nbits_per_operation = 1\n[operations]", *lines])
    )
    return path


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_is_as_fast_as_the_recipe_and_uses_only_timed_types(seed, profile, tmp_path):
    rng, pieces = np.random.default_rng(seed), profile.layout.pieces
    seconds = {kind: 1 + 2 * rng.random() for kind in GGUF_MENU if kind not in ("Q8_0", "F16", "BF16", "F32")}
    plan = make_plan(profile, Budget.parse(as_fast_as="q4_k_m", target=timed(tmp_path, seconds)))
    stock = stock_types(profile.layout, "Q4_K_M")
    ours, theirs = (sum(seconds[types[p.name]] * p.weights for p in pieces) for types in (plan.pieces, stock))
    assert ours <= theirs
    assert plan.predicted_kl < sum(profile.damages[piece.name][stock[piece.name]] for piece in pieces)


@pytest.mark.parametrize(
    ("recipe", "pins", "message"),
    [("Q4_K_M", [], "Q4_K_M holds Q6_K, which the target did not time"), ("Q8_0", ["*attn_v=Q5_K"], "not time Q5_K")],
)
def test_an_untimed_type_is_never_guessed(recipe, pins, message, profile, tmp_path):
    budget = Budget.parse(as_fast_as=recipe, target=timed(tmp_path, {"Q4_K": 1, "Q8_0": 2}))
    with pytest.raises(InputError, match=message):
        check_feasible(profile.layout, budget, parse_pins(pins))


def test_llama_cpps_times_say_nothing_of_a_native_file(profile, tmp_path):
    budget = Budget.parse(bpw=16, target=timed(tmp_path, {"F16": 1}))
    with pytest.raises(InputError, match="does not run native files"):
        check_feasible(profile.layout.model_copy(update={"native": True}), budget)


def test_a_speed_out_of_reach_is_refused_with_one_that_works(make_layout, make_profile):
    profile = make_profile(make_layout(width=576))
    pins = parse_pins(["*.ffn_*=Q8_0"])
    with pytest.raises(InputError, match="as fast as Q4_0") as refusal:
        check_feasible(profile.layout, Budget.parse(as_fast_as="Q4_0"), pins)
    assert make_plan(profile, Budget.of(re.search(r"Give (.*)\.", str(refusal.value))[1]), pins).pins


def test_a_table_that_is_only_looked_up_takes_no_time(make_layout, make_profile):
    layout, budget = make_layout(tied=False), Budget.parse(as_fast_as="Q4_K_M")
    with pytest.raises(InputError, match="Measure again"):
        check_feasible(layout, budget)
    table, *rest = layout.tensors
    layout = layout.model_copy(update={"tensors": (table.model_copy(update={"idle": 1}), *rest)})
    plan, stock = make_plan(make_profile(layout), budget), stock_types(layout, "Q4_K_M")
    assert plan.pieces[table.name] in ("F16", "BF16")
    ours, theirs = (sum(p.bytes_as(types[p.name]) for p in layout.pieces[1:]) for types in (plan.pieces, stock))
    assert 0.98 * theirs < ours <= theirs
