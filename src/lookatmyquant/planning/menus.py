"""The names of the types that a plan chooses from."""

from functools import cache
from typing import Final

from gguf import GGML_QUANT_SIZES

from .names import known_name

FLOATS = ("BF16", "F16", "F32")
_GRIDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
GGUF_MENU = (
    *(*_GRIDS, "MXFP4"),
    *("Q2_K", "Q3_K", "IQ4_XS", "Q4_0", "IQ4_NL", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"),
    *FLOATS,
)
# ggml type name: (weights, bytes) in one block
BLOCKS = {kind.name: sizes for kind, sizes in GGML_QUANT_SIZES.items()}

# By their bits: trellises, and Lloyd–Max levels.
TRELLISES = {f"TR{bits}": bits for bits in range(1, 7)}
NATIVE_CODES = TRELLISES | {f"LM{bits}": bits for bits in range(2, 9)}
NATIVE_MENU = (*NATIVE_CODES, *FLOATS)
BAND: Final = 32  # a trellis needs a multiple of this many rows
STRIDE = 16  # and of this many columns

EXACT_CACHE = "F16"
NATIVE_CACHES = {f"KV{bits}": bits for bits in (2, 3, 4, 5, 6, 8)}
GGUF_CACHES = ("Q4_0", "Q8_0")  # llama.cpp's usual builds are fast only if keys and values both have one of these


def is_program(kind: str) -> bool:
    """Whether it is a user's own program, and not a type's name."""
    return "(" in kind


def known_type(text: str, what: str, names: tuple[str, ...] = (*GGUF_MENU, *NATIVE_CODES)) -> str:
    return " ".join(text.split()) if is_program(text) else known_name(text, names, what)


@cache
def decode_ops(kind: str) -> int:
    """The operations that decoding one weight is assumed to take."""
    searched = kind in TRELLISES or kind in _GRIDS or any(word in kind.lower() for word in ("trellis", "qtip", "quip"))
    return 1 if kind in FLOATS else 3 if searched else 2


def bits_of(kind: str) -> float:
    """For each weight."""
    return NATIVE_CODES.get(kind) or 8 * BLOCKS[kind][1] / BLOCKS[kind][0]
