"""The rungs of a publisher's ladder: names that say what a file holds (after bartowski's layout maps)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...errors import InputError
from ..layout import Layout, Tensor
from ..menus import BLOCKS
from ..names import known_name
from .stock import RECIPES, stock_bytes

S, M, L = 90, 70, 50


class Tier(NamedTuple):
    type: str
    percent: int  # of the body's weights, that have that type


# By rising size, on most models.
TIERS = {
    "IQ1_S": Tier("IQ1_S", S),
    "IQ1_M": Tier("IQ1_M", M),
    "IQ2_XXS": Tier("IQ2_XXS", M),
    "IQ2_XS": Tier("IQ2_XS", M),
    "IQ2_S": Tier("IQ2_S", S),
    "IQ2_M": Tier("IQ2_S", M),
    "Q2_K": Tier("Q2_K", L),
    "IQ3_XXS": Tier("IQ3_XXS", M),
    "IQ3_XS": Tier("IQ3_XXS", L),
    "Q3_K_S": Tier("Q3_K", S),
    "IQ3_M": Tier("IQ3_S", M),
    "Q3_K_M": Tier("Q3_K", M),
    "Q3_K_L": Tier("Q3_K", L),
    "IQ4_XS": Tier("IQ4_XS", M),
    "IQ4_NL": Tier("IQ4_NL", M),
    "Q4_K_S": Tier("Q4_K", S),
    "Q4_K_M": Tier("Q4_K", M),
    "Q4_K_L": Tier("Q4_K", L),
    "Q5_K_S": Tier("Q5_K", S),
    "Q5_K_M": Tier("Q5_K", M),
    "Q6_K": Tier("Q6_K", M),
    "Q6_K_L": Tier("Q6_K", L),
    "Q8_0": Tier("Q8_0", S),
}


def known_tier(text: str) -> str:
    return known_name(text, TIERS, "a tier")


def neighbours(name: str) -> tuple[str, str]:
    """The stock recipes that a tier lies halfway between. Both are its own name, if that is a recipe."""
    names = list(TIERS)
    return (name, name) if name in RECIPES else (names[names.index(name) - 1], names[names.index(name) + 1])


def tier_recipe(name: str) -> str:
    """The stock recipe that a tier's file is labelled as."""
    return neighbours(name)[0]


def tier_bytes(layout: Layout, name: str) -> int:
    """That of the stock file of its name; where there is none, halfway between the rungs on either side."""
    return sum(stock_bytes(layout.stock, recipe) for recipe in neighbours(name)) // 2


def is_tiny(layout: Layout, piece: Tensor) -> bool:
    """Whether it has under a ten-thousandth of the model's weights, within bounds. F32 then costs next to nothing."""
    return piece.weights < max(2**13, min(2**18, layout.parameters // 10_000))


def body(layout: Layout) -> list[Tensor]:
    """The layers' pieces. Tiny ones count against the named type, so the name is true however one counts."""
    return [piece for piece in layout.pieces if piece.name.startswith("blk.")]


def named_share(layout: Layout, name: str, types: Mapping[str, str]) -> float:
    """Of the body's weights, that have the tier's type."""
    return _share_of(layout, lambda piece: types[piece.name] == TIERS[name].type)


def _share_of(layout: Layout, counts: Callable[[Tensor], bool]) -> float:
    pieces = body(layout)
    return sum(piece.weights for piece in pieces if counts(piece)) / (sum(piece.weights for piece in pieces) or 1)


def allowed(layout: Layout, name: str, piece: Tensor, kind: str) -> bool:
    if is_tiny(layout, piece):
        return kind == "F32"
    return name.startswith("IQ") or not kind.startswith(("IQ", "MX"))


def check_tier(layout: Layout, name: str) -> None:
    """Refuse a tier that the model's widths cannot honour."""
    if layout.native:
        raise InputError("Tiers name GGUF's types. Write a .gguf file, or give --like, --size or --bpw.")
    kind, percent = TIERS[name]
    rule = f"{name} keeps {percent}% of the layers' weights as {kind}"
    way_out = f"Choose another tier, or give --like {tier_recipe(name)}."
    fitting = int(100 * _share_of(layout, lambda piece: piece.fits(kind)))
    free = int(100 * _share_of(layout, lambda piece: piece.fits(kind) and not is_tiny(layout, piece)))
    if fitting < percent:
        blocks = f"its blocks of {BLOCKS[kind][0]}"
        raise InputError(f"{rule}, but {blocks} divide the rows of only {fitting}% of them. {way_out}")
    if free < percent:
        raise InputError(f"{rule}, but tiny tensors are F32, which leaves only {free}%. {way_out}")
