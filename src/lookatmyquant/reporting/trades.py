"""The way from another layout to the plan, one piece at a time."""

from collections import deque
from fractions import Fraction
from typing import NamedTuple

from ..planning.layout import padded
from .comparison import Comparison

REST = "The header and fixed tensors"


class Trade(NamedTuple):
    name: str
    before: str
    after: str
    bytes: int  # this and the damage are changes
    damage: float


def trades(comparison: Comparison) -> list[Trade]:
    """The best upgrade comes as soon as it is paid for, and the bytes that cost least are given up first."""
    start, ours, damages = comparison.start, comparison.ours, comparison.profile.damages
    changes = []
    for piece in comparison.profile.layout.pieces:
        if (before := start.types[piece.name]) != (after := ours.types[piece.name]):
            size, menu = padded(piece.bytes_as(after)) - padded(piece.bytes_as(before)), damages[piece.name]
            changes.append(Trade(piece.name, before, after, size, menu[after] - menu[before]))
    changes.sort(key=lambda trade: trade.damage / (abs(trade.bytes) or 1))
    upgrades, savings = deque(t for t in changes if t.bytes >= 0), deque(t for t in changes if t.bytes < 0)
    rest = ours.bytes - start.bytes - sum(trade.bytes for trade in changes)
    ordered, room = [], max(0, ours.bytes - start.bytes - rest)
    while upgrades or savings:
        affordable = upgrades and upgrades[0].bytes <= room
        ordered.append((upgrades if affordable or not savings else savings).popleft())
        room -= ordered[-1].bytes
    return ordered + [Trade(REST, "", "", rest, 0)] * bool(rest)


def totals(comparison: Comparison, ordered: list[Trade]) -> list[tuple[int, float]]:
    """The file's bytes and damage at the start, and after each trade."""
    damages = comparison.profile.damages
    # An exact sum, since a float's would lose a small last figure in the first's rounding.
    held = sum(Fraction(menu[comparison.start.types[name]]) for name, menu in damages.items())
    states = [(comparison.start.bytes, comparison.start.damage)]
    for trade in ordered:
        if trade.after:
            held += Fraction(damages[trade.name][trade.after]) - Fraction(damages[trade.name][trade.before])
        states.append((states[-1][0] + trade.bytes, float(held)))
    return states
