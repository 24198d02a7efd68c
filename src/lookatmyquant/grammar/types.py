"""Types: the values that a node may take. The type sets what the node costs to store."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from ..codes.e8 import E8
from ..codes.float_formats import FLOATS, WIDE, SmallFloat, Wide, WideFloat
from ..codes.floats import FloatCode
from ..codes.ggml import GGML
from ..codes.hadamard import Signs
from ..codes.levels import MOST_LEVELS, Levels, lloyd_max, signed_integers
from ..codes.packing import GgmlBlocks
from ..codes.sparse import Sparse
from ..codes.trellis import ComputedTrellis, Trellis
from ..errors import InputError
from ..planning.names import known_name
from .word import term

Bits = Annotated[int, Field(ge=1, le=16)]
Share = Annotated[float, Field(ge=0, lt=1)]
Tries = Annotated[int, Field(ge=1, le=1024)]
Descents = Annotated[int, Field(ge=0, le=64)]
Level = Annotated[float, Field(ge=-1e9, le=1e9)]

BLOCK_TYPES = {name: code for name, code in GGML.items() if not isinstance(code, FloatCode)}
LONGEST_PATTERN = 64


@term("type")
def integers(bits: Bits) -> Levels:
    """An even grid, from −2^(bits − 1) up."""
    return signed_integers(bits)


@term("type")
def levels(values: Annotated[tuple[Level, ...], Field(max_length=MOST_LEVELS)]) -> Levels:
    return Levels(values)


@term("type")
def gaussian(bits: int) -> Levels:
    """The Lloyd–Max levels of a unit Gaussian."""
    return lloyd_max(bits)


@term("type")
def floats(format: Literal[Wide, "e5m2", "e4m3", "e3m2", "e2m3", "e2m1", "e8m0"]) -> WideFloat | SmallFloat:
    return FLOATS[format]


@term("type")
def e8(bits: int) -> E8:
    return E8(bits)


@term("type")
def trellis(bits: int, state_bits: int = 12) -> Trellis:
    return Trellis(bits, state_bits)


@term("type")
def computed_trellis(bits: int, height: Literal[16, 32, 64] = 64) -> ComputedTrellis:
    """A tile has at most `height` rows."""
    return ComputedTrellis(bits, height=height)


@term("type")
def hadamard(seed: Annotated[int, Field(ge=0, lt=2**63)] = 0) -> Signs:
    return Signs((-1.0, 1.0), seed)


@term("type")
def sparse(
    sparsity: Share | None = None,
    pattern: str | None = None,
    per: Literal["matrix", "row"] = "matrix",
    stored: Wide | None = None,
) -> Sparse:
    """The pattern "n:m" removes n of every m adjacent columns. Survivors are `stored` as the model's own floats."""
    survivors = WIDE[stored or "f32"]
    if pattern is None:
        return Sparse(survivors, 0.5 if sparsity is None else sparsity, per == "row")
    found = re.fullmatch(r" *([0-9]{1,2}) *: *([0-9]{1,2}) *", pattern)
    if not found or not 0 < int(found[1]) < int(found[2]) <= LONGEST_PATTERN:
        raise InputError(f'A pattern is "n:m" with 0 < n < m ≤ {LONGEST_PATTERN}, such as "2:4", not {pattern!r:.80}.')
    if sparsity not in (None, int(found[1]) / int(found[2])):
        raise InputError(f"The pattern {pattern} does not have a sparsity of {sparsity}. Give only one of the two.")
    return Sparse(survivors, removed=int(found[1]), block=int(found[2]))


@term("type")
def ggml(name: str, tries: Tries = 64, descents: Descents = 0) -> GgmlBlocks:
    """A ggml block type, whose search for scales grows with `tries`. A sweep into it ends with `descents` passes."""
    code = BLOCK_TYPES[known_name(name[:80], BLOCK_TYPES, "one of ggml's block types")]
    return GgmlBlocks(replace(code, tries=tries), descents)
