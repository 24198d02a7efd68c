"""The float16 scales inside a ggml tensor's bytes, which multiply a whole block."""

import numpy as np

from ..planning.menus import BLOCKS

# Which 16-bit words of a block are its scale and offset. MXFP4's scale is a power of two, so it is not here.
SCALE_WORDS = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 1)),
    **dict.fromkeys(("Q3_K", "Q6_K"), (-1,)),
    "Q2_K": (-2, -1),
    "IQ1_M": (-4, -3, -2, -1),  # one float16, in the top four bits of each
}
NIBBLES = np.arange(0, 16, 4, dtype=np.uint16)


def scaled(scales: np.ndarray) -> np.ndarray:
    """In float16, and finite."""
    largest = np.finfo(np.float16).max
    return scales.clip(-largest, largest).astype(np.float16)


def get_scales(kind: str, packed: np.ndarray) -> np.ndarray:
    """float16 [blocks, 1 or 2]."""
    words = np.ascontiguousarray(_words(kind, packed)[:, SCALE_WORDS[kind]])
    if kind == "IQ1_M":
        words = (words >> 12 << NIBBLES).sum(1, keepdims=True, dtype=np.uint16)
    return words.view(np.float16)


def set_scales(kind: str, packed: np.ndarray, scales: np.ndarray) -> None:
    words, places, halves = _words(kind, packed), SCALE_WORDS[kind], scaled(scales).view(np.uint16)
    words[:, places] = words[:, places] & 0xFFF | halves >> NIBBLES << 12 if kind == "IQ1_M" else halves


def _words(kind: str, packed: np.ndarray) -> np.ndarray:
    return packed.view("<u2").reshape(-1, BLOCKS[kind][1] // 2)
