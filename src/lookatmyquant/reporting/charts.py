"""The page's charts, as inline SVG. They have one width, which reads on a phone and in half a desktop page."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from matplotlib.transforms import Bbox

from ..planning.caches import Cache
from .comparison import Comparison, File
from .kinds import Kinds, Part, Sensitivity, Spending, layers_of
from .wording import NOTHING, in_bytes, rounded, unit

# Okabe and Ito's blue and orange, which people with any kind of colour blindness can tell apart.
BLUE, ORANGE, INK, GREY, FAINT = "#0072b2", "#e69f00", "#1b2430", "#5b6675", "#e3e7ec"
WIDTH = 4.4  # inches
LONGEST_LABEL = 28
_STYLE = {
    **{"svg.fonttype": "none", "svg.hashsalt": "lamq", "text.parse_math": False, "path.simplify": False},
    **{"font.size": 9.5, "text.color": INK, "axes.labelcolor": GREY, "legend.frameon": False},
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    **{"xtick.color": GREY, "ytick.color": GREY, "xtick.major.size": 0, "ytick.major.size": 0},
    **{"grid.color": FAINT, "axes.axisbelow": True, "axes.titlesize": 9.5, "axes.titlelocation": "left"},
}

P = ParamSpec("P")


def chart(draw: Callable[Concatenate[Figure, P], None]) -> Callable[P, Markup]:
    @wraps(draw)
    def svg(*arguments: P.args, **options: P.kwargs) -> Markup:
        with style.context(["default", _STYLE]), warnings.catch_warnings(), io.StringIO() as text:
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
            draw(figure := Figure((WIDTH, 3), layout="constrained"), *arguments, **options)
            figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
            drawn = text.getvalue()
        # matplotlib has escaped the labels. Its own names for groups would recur in every chart.
        return Markup(re.sub(r'<g id="[\w.]+_\d+"', "<g", drawn[drawn.index("<svg") :]))

    return svg


def shades(count: int) -> list[str]:
    """From light to dark."""
    return [to_hex(colour) for colour in colormaps["viridis"](np.linspace(0.97, 0.08, count))]


@chart
def heat_map(figure: Figure, kinds: Kinds, found: Sensitivity) -> None:
    layers, axes = layers_of(kinds) or [0], _rows(figure, list(kinds), 1.3)
    cells = found.cells
    values = [[cells.get((kind, layer), cells.get((kind, None), np.nan)) for layer in layers] for kind in kinds]
    powers = np.arange(-4, 5)
    colours = ListedColormap(colormaps["YlOrBr"](np.linspace(0.04, 1, len(powers) + 1)))
    norm = BoundaryNorm(2.0**powers, colours.N, extend="both")
    mesh = axes.pcolormesh(range(len(layers)), range(len(kinds)), values, shading="nearest", cmap=colours, norm=norm)
    axes.hlines(np.arange(len(kinds) - 1) + 0.5, -0.5, len(layers) - 0.5, color="white", linewidth=1.5)
    _layer_ticks(axes, layers)
    key = figure.colorbar(mesh, location="bottom", aspect=32, pad=0.02, label="Damage per weight (mean: 1×)")
    key.set_ticks([1 / 16, 1 / 4, 1, 4, 16], labels=["1/16", "1/4", "1×", "4×", "16×"])
    key.minorticks_off()
    key.outline.set_visible(False)


@chart
def changes(figure: Figure, rows: Sequence[Spending], other: str) -> None:
    axes, sizes = _rows(figure, [row.kind for row in rows], 1.3), [row.change for row in rows]
    axes.barh(range(len(rows)), sizes, 0.62, color=[BLUE if size > 0 else ORANGE for size in sizes])
    reach = 1.05 * max(1, *map(abs, sizes))
    for place, size in enumerate(sizes):  # on the empty side of the line, where there is always room
        side, align = (-4, "right") if size > 0 else (4, "left")
        text = in_bytes(size, "+", reach) if size else "same"
        axes.annotate(text, (0, place), (side, 0), textcoords="offset points", ha=align, va="center")
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set(xlim=(-reach, reach), xticks=[], xlabel=f"← fewer bytes than {other}  |  more →")
    spent = [f"{8 * row.theirs / row.weights:.1f} → {8 * row.ours / row.weights:.1f}" for row in rows]
    (right := axes.secondary_yaxis("right")).set_yticks(range(len(rows)), spent)
    right.spines[:].set_visible(False)
    axes.annotate("Bits per weight", (1, 1), (50, 4), "axes fraction", "offset points", ha="right", color=GREY)


@chart
def frontier(figure: Figure, seen: Comparison, best: Mapping[int, float], even: Sequence[File], measure: str) -> None:
    axes, ours, (scale, name) = figure.subplots(), seen.ours, unit(seen.ours.bytes)
    stocks = [file for file in seen.stocks if min(best) <= file.bytes <= 1.02 * max(best) or file is seen.stock]
    floor = max(NOTHING, 1e-5 * max(best.values()))

    def at(points: Iterable[File | tuple[int, float]]) -> np.ndarray:
        return np.array([(size / scale, max(damage, floor)) for *_, size, damage in points]).reshape(-1, 2).T

    axes.plot(*at(best.items()), color=BLUE, linewidth=1.6, label="Best plan")
    if even:
        axes.plot(*at(even), "--", color=GREY, linewidth=1.3, label="Uniform plan")
    if stocks:
        axes.plot(*at(stocks), "s", color=ORANGE, mec="white", mew=0.6, ms=6, label="Stock layout")
    if seen.stock and seen.stock is not seen.start:
        axes.axvline(seen.stock.bytes / scale, color=ORANGE, linewidth=1.3, label=f"Size of {seen.stock.name}")
    axes.plot(*at([ours]), "o", color=BLUE, mec="white", mew=1.2, ms=10, label="This plan")
    axes.set(yscale="log", xlabel=f"File size, {name}", ylabel=measure)
    axes.margins(0.05, 0.08)
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + 0.14 * (right - left) * bool(stocks))  # room for the last name
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axes.yaxis.set_major_formatter(lambda value, _: rounded(value))
    axes.minorticks_off()
    axes.grid()
    figure.legend(
        loc="outside upper right", ncols=4, handlelength=1.2, handletextpad=0.4, columnspacing=1, fontsize=8.5
    )
    # Name the plan's own recipe, then each of the others whose name would cover no other name or point.
    points, taken = axes.transData.transform(at(stocks).T), list[Bbox]()
    for file in sorted(stocks, key=lambda file: (file is not seen.stock, not file.name.endswith("_K_M"))):
        own, point = file is seen.stock, tuple(at([file])[:, 0])
        text = axes.annotate(file.name, point, (5, 3), textcoords="offset points", size=8.5, in_layout=False)
        text.set(color=INK if own else GREY, weight="bold" if own else "normal")
        box = text.get_window_extent().padded(2)
        if not own and (box.count_overlaps(taken) or box.count_contains(points)):
            text.remove()
        else:
            taken.append(box)


@chart
def trail(figure: Figure, damages: Sequence[float], measure: str) -> None:
    """The page's script moves the mark `here` along the line `trail`."""
    figure.set_figheight(2.1)
    axes = figure.subplots()
    axes.axhline(damages[0], color=ORANGE, linestyle="--", linewidth=1.2)
    axes.plot(damages, color=BLUE, linewidth=1.6, gid="trail")
    axes.plot(len(damages) - 1, damages[-1], "o", color=BLUE, mec="white", mew=1.2, ms=10, gid="here", clip_on=False)
    axes.set(xlabel="Step", ylabel=measure, ylim=(0, 1.08 * max(NOTHING, *damages)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_formatter(lambda value, _: rounded(value))
    axes.grid(axis="y")


@chart
def buckets(figure: Figure, parts: Sequence[Part], counted: str) -> None:
    axes = _rows(figure, [part.label for part in parts], 0.4)
    bars = axes.barh(range(len(parts)), [part.bits for part in parts], 0.66, color=BLUE)
    axes.bar_label(bars, [f"{part.bits:.1f}  {_label(part.type)}" for part in parts], padding=4)
    axes.set(xlim=(0, 1.35 * max(part.bits for part in parts)), xticks=[], xlabel="Bits per weight", ylabel=counted)


@chart
def cache_bits(figure: Figure, caches: Sequence[Cache], types: Mapping[str, str]) -> None:
    figure.set_figheight(2.1)
    axes, layers = figure.subplots(), sorted({cache.layers[0] for cache in caches})
    for side, colour, marker, size in (("keys", BLUE, "o-", 5.5), ("values", ORANGE, "s--", 3.2)):
        some = [cache for cache in caches if cache.side == side]
        spent = [8 * cache.bytes_as(types[cache.name]) / cache.heads / cache.width for cache in some]
        places = [layers.index(cache.layers[0]) for cache in some]
        axes.plot(places, spent, marker, color=colour, ms=size, linewidth=1, label=side.capitalize())
    axes.set(ylabel="Bits per number", ylim=(0, axes.get_ylim()[1] + 1))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _layer_ticks(axes, layers)
    axes.grid(axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=2)


def _rows(figure: Figure, labels: Sequence[str], margin: float) -> Axes:
    """Axes with a row for each label, from the top down."""
    figure.set_figheight(margin + 0.24 * len(labels))
    axes = figure.subplots()
    axes.set_yticks(range(len(labels)), map(_label, labels), color=INK)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return axes


def _layer_ticks(axes: Axes, layers: Sequence[int]) -> None:
    every = next(step for step in (1, 2, 5, 10, 20, 50, 200) if len(layers) <= 8 * step)
    axes.set_xticks(range(0, len(layers), every), map(str, layers[::every]))
    axes.set_xlabel("Layer")


def _label(text: str) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= LONGEST_LABEL else "…" + text[1 - LONGEST_LABEL :]
