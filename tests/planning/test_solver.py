import itertools

import numpy as np
import pytest

from lookatmyquant.planning.solver import STEPS, least_damage, least_price, total


def small_case(seed, scale=32, spread=60):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 5, size=rng.integers(1, 6))
    prices = [(scale * rng.integers(1, spread, size=count)).tolist() for count in counts]
    # Rounding makes ties and zeros common.
    damages = [rng.exponential(size=count).round(seed % 3 * 3).tolist() for count in counts]
    everything = [(total(prices, c), total(damages, c)) for c in itertools.product(*map(range, counts))]
    return rng, prices, damages, everything


def assert_nothing_wasted(prices, damages, choice):
    for row_prices, row_damages, chosen in zip(prices, damages, choice, strict=True):
        for price, damage in zip(row_prices, row_damages, strict=True):
            assert not (price < row_prices[chosen] and damage <= row_damages[chosen])


@pytest.mark.parametrize("scale", [1, 32, 10**9])
def test_least_damage_equals_brute_force(scale):
    for seed in range(300):
        rng, prices, damages, everything = small_case(seed, scale)
        budget = int(everything[rng.integers(len(everything))][0]) + seed % 2 * (scale - 1)
        choice = least_damage(prices, damages, budget)
        assert total(prices, choice) <= budget
        assert total(damages, choice) == pytest.approx(min(d for p, d in everything if p <= budget), rel=1e-12)
        assert_nothing_wasted(prices, damages, choice)


def test_least_price_equals_brute_force():
    for seed in range(300):
        rng, prices, damages, everything = small_case(seed)
        limit = everything[rng.integers(len(everything))][1] + seed % 2 * rng.random()
        choice = least_price(prices, damages, limit)
        assert total(damages, choice) <= limit
        assert total(prices, choice) == min(p for p, d in everything if d <= limit)
        assert_nothing_wasted(prices, damages, choice)


def test_rounded_prices_cost_at_most_a_step_for_each_piece():
    for seed in range(100):
        rng, prices, damages, everything = small_case(seed, scale=1, spread=10**9)
        budget = int(everything[rng.integers(len(everything))][0])
        choice = least_damage(prices, damages, budget)
        assert total(prices, choice) <= budget
        surely_found = budget * (1 - (len(prices) + 1) / STEPS)
        assert total(damages, choice) <= min((d for p, d in everything if p <= surely_found), default=np.inf) + 1e-12
        assert_nothing_wasted(prices, damages, choice)


def test_thousands_of_pieces_fill_the_budget():
    rng = np.random.default_rng(0)
    bits = np.array([3, 4, 8])
    prices = (rng.integers(10**5, 10**6, size=(2500, 1)) * bits).tolist()
    damages = (rng.lognormal(size=(2500, 1)) * 4.0**-bits).tolist()
    budget = int(0.9 * sum(map(max, prices)))
    assert 0.999 * budget <= total(prices, least_damage(prices, damages, budget)) <= budget


def test_no_pieces():
    assert least_damage([], [], 0) == least_price([], [], 0.1) == []


def test_many_pieces_lose_nothing_to_rounding():
    """A table with a step for each unit of price is exact, and has several times as many as the solver's."""
    for seed in range(5):
        rng = np.random.default_rng(seed)
        bits = np.array([2, 3, 4, 6])
        prices = rng.integers(50, 150, size=(200, 1)) * bits
        damages = rng.lognormal(size=(200, 1)) * 4.0**-bits
        least = np.zeros(int(prices.mean(1).sum()) + 1)
        for row, losses in zip(prices, damages, strict=True):
            least = np.min([np.r_[np.full(p, np.inf), least[:-p]] + d for p, d in zip(row, losses, strict=True)], 0)
        choice = least_damage(prices.tolist(), damages.tolist(), len(least) - 1, steps=10_000)
        assert total(prices, choice) < len(least)
        assert total(damages, choice) == pytest.approx(least[-1], rel=1e-12)
