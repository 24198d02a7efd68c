"""The knapsack: one option for each piece, with the least total loss whose total price fits.

It knows nothing of bytes or types, so another price is only another list of integers.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

STEPS = 100_000
ROUGH_STEPS = 2_000  # while a further limit's rate is being searched for
_DAMAGE_UNITS = 2**40

Prices = Sequence[Sequence[int]]  # [piece][option]
Losses = Sequence[Sequence[float]]


class _Front(NamedTuple):
    """The options of one piece that are worth having: prices rise from zero and losses fall, both strictly."""

    options: list[int]
    prices: list[int]  # above the piece's cheapest
    losses: list[float]


def least_damage(prices: Prices, damages: Losses, budget: int, steps: int = STEPS) -> list[int]:
    """Each piece's option. The cheapest options must fit in `budget`."""
    fronts = _fronts(prices, damages)
    room = budget - sum(map(min, prices))
    if room >= sum(front.prices[-1] for front in fronts):
        return [front.options[-1] for front in fronts]
    core, left, greedy = _core(fronts, room)
    table = _tabulate(core, left, steps)
    tabulated = _options(core, _trace(table, len(table.losses) - 1))
    picks = [front.options.index(option) for front, option in zip(fronts, tabulated, strict=True)]
    filled = _options(fronts, _spend_remainder(fronts, picks, room))
    return min(filled, greedy, key=lambda choice: total(damages, choice))


def least_damage_within(limits: Sequence[tuple[Prices, int]], damages: Losses, steps: int = STEPS) -> list[int] | None:
    """Each piece's option, within every budget, or None. The last price is charged as damage until it is met."""
    *others, (prices, budget) = limits
    if not others:
        return least_damage(prices, damages, budget, steps) if sum(map(min, prices)) <= budget else None
    if (free := least_damage_within(others, damages, steps)) is None or total(prices, free) <= budget:
        return free

    def charged(rate: float, steps: int) -> list[int] | None:
        losses = [[d + rate * p for d, p in zip(*rows, strict=True)] for rows in zip(damages, prices, strict=True)]
        choice = least_damage_within(others, losses, steps)
        return choice if choice and total(prices, choice) <= budget else None

    usual = (total(damages, free) or 1) / (total(prices, free) or 1)
    low, high, found = usual * 1e-6, usual * 1e9, []
    for _ in range(14):
        found.append(charged(rate := math.sqrt(low * high), ROUGH_STEPS))
        low, high = (low, rate) if found[-1] else (rate, high)
    best = min(filter(None, [*found, charged(high, steps)]), key=lambda choice: total(damages, choice), default=None)
    return best and _improved(limits, damages, best)


def _improved(limits: Sequence[tuple[Prices, int]], damages: Losses, choice: list[int]) -> list[int]:
    """A charge leaves part of its budget unused. Make the best single change that fits, until none is left."""
    owner = np.repeat(np.arange(len(damages)), list(map(len, damages)))  # [all options]
    first, losses = np.searchsorted(owner, np.arange(len(damages))), np.concatenate(damages)
    prices = np.array([np.concatenate(rows) for rows, _ in limits])  # [limits, all options]
    held, budgets = first + choice, np.array([[budget] for _, budget in limits])
    while True:
        fits = (prices - prices[:, held[owner]] <= budgets - prices[:, held].sum(1, keepdims=True)).all(0)
        gains = (losses[held[owner]] - losses) * fits
        if gains[best := gains.argmax()] <= 0:
            return (held - first).tolist()
        held[owner[best]] = best


def least_price(prices: Prices, damages: Losses, limit: float) -> list[int]:
    """Each piece's option, with a total damage of at most `limit`. The best options must meet it."""
    # With damage as the price, the same solver comes within a rounding of the answer.
    slack = limit - math.fsum(map(min, damages))
    units = [[_in_units(damage - min(row), slack) for damage in row] for row in damages]
    close = least_damage(units, prices, _DAMAGE_UNITS - 1)
    # Then the table of prices up to that one settles it, exactly if prices are few enough steps.
    fronts = _fronts(prices, damages)
    core, left, _ = _core(fronts, int(total(prices, close)) - sum(map(min, prices)), limit)
    table = _tabulate(core, left)
    # The margin is for the table's order of addition; the exact sum has the last word below.
    settled = _options(core, _trace(table, int(np.argmax(table.losses <= limit * (1 + 1e-12)))))
    safest = [front.options[-1] for front in fronts]
    passing = [choice for choice in (settled, close, safest) if total(damages, choice) <= limit]
    return min(passing, key=lambda choice: total(prices, choice))


def total(values: Losses, choice: Sequence[int]) -> float:
    return math.fsum(row[option] for row, option in zip(values, choice, strict=True))


def _in_units(damage: float, slack: float) -> int:
    if damage == 0:
        return 0
    return _DAMAGE_UNITS if damage >= slack else max(1, math.ceil(damage / slack * _DAMAGE_UNITS))


def _fronts(prices: Prices, losses: Losses) -> list[_Front]:
    fronts = []
    for price, loss in zip(prices, losses, strict=True):
        kept: list[int] = []
        for _, _, option in sorted(zip(price, loss, range(len(price)), strict=True)):
            if not kept or loss[option] < loss[kept[-1]]:
                kept.append(option)
        fronts.append(_Front(kept, [price[i] - price[kept[0]] for i in kept], [loss[i] for i in kept]))
    return fronts


def _options(fronts: list[_Front], picks: Sequence[int]) -> list[int]:
    return [front.options[pick] for front, pick in zip(fronts, picks, strict=True)]


def _core(fronts: list[_Front], room: int, limit: float = 0) -> tuple[list[_Front], int, list[int]]:
    """The options that could be in the best choice or in any within `limit`, their room, and a greedy choice.

    With prices charged as loss at any rate, a choice's loss is a constant, plus each option's excess over its piece's
    best, plus the charge for the room that it leaves. So no option can have more excess than those sum to for the
    greedy choice. That settles most pieces, and the table is left with few and with finer steps.
    """
    widest = max((len(front.prices) for front in fronts), default=1)
    if widest == 1:
        return fronts, room, _options(fronts, [0] * len(fronts))
    prices = np.array([front.prices + front.prices[-1:] * (widest - len(front.prices)) for front in fronts])
    losses = np.array([front.losses + front.losses[-1:] * (widest - len(front.losses)) for front in fronts], float)
    pieces, rises = np.arange(len(fronts)), np.diff(prices)
    slopes = (-np.diff(losses)[rises > 0] / rises[rises > 0]).clip(1e-150)
    low, rate = slopes.min() / 2, slopes.max() * 2
    while rate > low * (1 + 1e-6):  # the lowest rate at which each piece's best fits
        middle = math.sqrt(low * rate)
        fits = prices[pieces, (losses + middle * prices).argmin(1)].sum() <= room
        low, rate = (low, middle) if fits else (middle, rate)
    charged = losses + rate * prices
    greedy = _spend_remainder(fronts, charged.argmin(1).tolist(), room)
    excess = charged - charged.min(1, keepdims=True)
    most = excess[pieces, greedy].sum() + rate * (room - prices[pieces, greedy].sum())
    most += max(0, limit - losses[pieces, greedy].sum()) + 1e-12 * abs(charged.min(1)).sum()
    core = []
    for front, possible in zip(fronts, (excess <= most).tolist(), strict=True):
        options, costs = list(compress(front.options, possible)), list(compress(front.prices, possible))
        core.append(_Front(options, [cost - costs[0] for cost in costs], list(compress(front.losses, possible))))
        room -= costs[0]
    return core, room, _options(fronts, greedy)


class _Table(NamedTuple):
    losses: np.ndarray  # [steps + 1]: the least total loss within that many steps
    picks: dict[int, np.ndarray]  # [steps + 1]: a piece's best pick when it and those before it share that many
    costs: list[list[int]]  # prices in steps


def _tabulate(fronts: list[_Front], room: int, steps: int = STEPS) -> _Table:
    """Dynamic programming over at most `steps` steps, with prices rounded up so that every entry fits."""
    # A step that divides every price rounds nothing, so the answer is then exact.
    common = math.gcd(*(price for front in fronts for price in front.prices if price <= room)) or room + 1
    step = common * max(1, -(-(room // common) // steps))
    costs = [[-(-price // step) for price in front.prices] for front in fronts]
    width = room // step + 1
    losses = np.full(width, math.fsum(front.losses[0] for front in fronts if len(front.losses) == 1))
    picks = {i: np.zeros(width, np.min_scalar_type(len(row))) for i, row in enumerate(costs) if len(row) > 1}
    for i, front_picks in picks.items():
        front = fronts[i]
        before, losses = losses, losses + front.losses[0]
        for pick, cost in enumerate(costs[i]):
            if 0 < cost < width:
                candidate = before[: width - cost] + front.losses[pick]
                np.putmask(front_picks[cost:], candidate < losses[cost:], pick)
                np.minimum(losses[cost:], candidate, out=losses[cost:])
    return _Table(losses, picks, costs)


def _trace(table: _Table, steps: int) -> list[int]:
    chosen = [0] * len(table.costs)
    for i, picks in reversed(table.picks.items()):
        chosen[i] = int(picks[steps])
        steps -= table.costs[i][chosen[i]]
    return chosen


def _spend_remainder(fronts: list[_Front], picks: list[int], room: int) -> list[int]:
    """Rounding up strands as much as a step for each piece. Buy upgrades with it, best value first."""
    owner = np.repeat(np.arange(len(fronts)), [len(front.prices) for front in fronts])  # [all options]
    first = np.searchsorted(owner, np.arange(len(fronts)))  # [pieces]
    prices = np.concatenate([front.prices for front in fronts])
    losses = np.concatenate([front.losses for front in fronts])
    held = first + picks
    while True:
        extra = prices - prices[held][owner]
        affordable = np.flatnonzero((extra > 0) & (extra <= room - prices[held].sum()))
        if not affordable.size:
            return (held - first).tolist()
        gain = losses[held[owner[affordable]]] - losses[affordable]
        best = affordable[np.argmax(gain / extra[affordable])]
        held[owner[best]] = best
