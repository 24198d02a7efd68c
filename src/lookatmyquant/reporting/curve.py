"""KL against size: reading a curve between its files, and drawing curves."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .wording import unit

NEAR = 0.99  # being this little smaller than a file earns nothing


class Point(NamedTuple):
    bytes: int
    kl: float
    label: str = ""


def blend(points: Sequence[Point], size: int) -> dict[Point, float]:
    """The files whose log KL, with these weights, is the curve's at `size`. There are none beyond its ends.

    The curve joins those files that no smaller one beats, with straight lines in (bytes, log KL).
    """
    best = [point for point in sorted(points) if all(point.kl < other.kl for other in points if other < point)]
    if near := [point for point in best if NEAR * point.bytes <= size <= point.bytes]:
        return {near[0]: 1.0}
    for left, right in pairwise(best):
        if left.bytes <= size <= right.bytes:
            share = (size - left.bytes) / (right.bytes - left.bytes)
            return {left: 1 - share, right: share}
    return {}


def kl_at(points: Sequence[Point], size: int) -> float:
    """NaN beyond the curve's ends."""
    weights = blend(points, size)
    return math.prod(point.kl**weight for point, weight in weights.items()) if weights else math.nan


def draw(path: Path, panels: Mapping[str, Mapping[str, Sequence[Point]]], loose: Collection[str] = ()) -> None:
    """A PNG file with a panel for each title, and its curves by name. The points of `loose` ones are not joined."""
    figure = Figure(figsize=(7 * len(panels), 4.6), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        scale, units = unit(max(max(points).bytes for points in curves.values()))
        for i, (name, points) in enumerate(curves.items()):
            sizes, kls, labels = zip(*sorted(points), strict=True)
            sizes = tuple(size / scale for size in sizes)
            [line] = axes.plot(sizes, kls, "s" if name in loose else "s--" if i else "o-", markersize=4, label=name)
            side = 1 if i else -1  # the first curve's labels go under it, away from the others
            for label, *place in zip(labels, sizes, kls, strict=True):
                style = {"ha": "left" if i else "right", "va": "center", "color": line.get_color(), "size": 7}
                axes.annotate(label, (place[0], place[1]), (6 * side, 3 * side), textcoords="offset points", **style)
        axes.set(xlabel=f"File size, {units}", ylabel="KL from the original, nats a token", yscale="log", xmargin=0.12)
        axes.set_title(title, parse_math=False)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.legend()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a title may be in any script
        figure.savefig(path, format="png", dpi=130)
