"""ggml's types: each one's arithmetic, and the order of its bytes. Fields arrive as [blocks, entries]."""

import numpy as np
import torch
from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_NL, MXFP4

from .block_search import Shape
from .blocks import BlockCode
from .codebook import EVEN, FREE, UNSIGNED
from .floats import FloatCode
from .vectors import VectorCode

Array = np.ndarray


def _bits(values: Array, first: int, width: int, stride: int) -> Array:
    """Bits `first` to `first + width` of each value, packed so that values `stride` apart share a byte."""
    parts = (values.view(np.uint8) >> first & (1 << width) - 1).reshape(len(values), -1, 8 // width, stride)
    packed = parts[:, :, 0].copy()
    for i in range(1, 8 // width):
        packed |= parts[:, :, i] << i * width
    return packed.reshape(len(values), -1)


def _curve_index(levels: Array) -> Array:
    table = np.searchsorted(IQ4_NL.kvalues, np.arange(256).astype(np.int8)).astype(np.uint8)
    return table[levels.view(np.uint8)]


def _six_bit_pairs(scales: Array, offsets: Array) -> list[Array]:
    """Q4_K's and Q5_K's 12 bytes: groups 0 to 3 whole, under the top two bits of groups 4 to 7; then the rest."""
    tops = [x[:, :4] | x[:, 4:] >> 4 << 6 for x in (scales, offsets)]
    return [*tops, _bits(np.hstack([scales[:, 4:], offsets[:, 4:]]), 0, 4, 4)]


def _q4_0(levels: Array, scale: Array) -> list[Array]:
    return [scale, _bits(levels + 8, 0, 4, 16)]


def _q4_1(levels: Array, scale: Array, offset: Array) -> list[Array]:
    return [scale, offset, _bits(levels, 0, 4, 16)]


def _q5_0(levels: Array, scale: Array) -> list[Array]:
    return [scale, _bits(levels + 16, 4, 1, 1), _bits(levels + 16, 0, 4, 16)]


def _q5_1(levels: Array, scale: Array, offset: Array) -> list[Array]:
    return [scale, offset, _bits(levels, 4, 1, 1), _bits(levels, 0, 4, 16)]


def _q8_0(levels: Array, scale: Array) -> list[Array]:
    return [scale, levels]


def _iq4_nl(levels: Array, scale: Array) -> list[Array]:
    return [scale, _bits(_curve_index(levels), 0, 4, 16)]


def _iq4_xs(levels: Array, scale: Array, scales: Array) -> list[Array]:
    return [scale, _bits(scales + 32, 4, 2, 1), _bits(scales + 32, 0, 4, 1), _bits(_curve_index(levels), 0, 4, 16)]


def _q2_k(levels: Array, scale: Array, scales: Array, offset: Array, offsets: Array) -> list[Array]:
    return [scales | offsets << 4, _bits(levels, 0, 2, 32), scale, -offset]


def _q3_k(levels: Array, scale: Array, scales: Array) -> list[Array]:
    codes, scales = levels + 4, scales + 32
    return [_bits(codes, 2, 1, 32), _bits(codes, 0, 2, 32), _bits(scales, 0, 4, 8), _bits(scales, 4, 2, 4), scale]


def _q4_k(levels: Array, scale: Array, scales: Array, offset: Array, offsets: Array) -> list[Array]:
    return [scale, -offset, *_six_bit_pairs(scales, offsets), _bits(levels, 0, 4, 32)]


def _q5_k(levels: Array, scale: Array, scales: Array, offset: Array, offsets: Array) -> list[Array]:
    return [scale, -offset, *_six_bit_pairs(scales, offsets), _bits(levels, 4, 1, 32), _bits(levels, 0, 4, 32)]


def _q6_k(levels: Array, scale: Array, scales: Array) -> list[Array]:
    return [_bits(levels + 32, 0, 4, 64), _bits(levels + 32, 4, 2, 32), scales, scale]


def _mxfp4(levels: Array, exponent: Array) -> list[Array]:
    sizes = np.searchsorted(MXFP4.kvalues[:8], np.arange(13)).astype(np.uint8)
    return [exponent, _bits(sizes[abs(levels).view(np.uint8)] | (levels < 0).view(np.uint8) << 3, 0, 4, 16)]


def _words(*parts: tuple[Array, int, int]) -> Array:
    """Little-endian uint32 that hold, lowest first, `count` values of `width` bits from each (values, count, width)."""
    words: Array = np.zeros(1, np.uint32)
    place = 0
    for values, count, width in parts:
        for i in range(count):
            words = words | (values[:, i::count].astype(np.uint32) & (1 << width) - 1) << place
            place += width
    return np.asarray(words, "<u4")


def _low(points: Array) -> Array:
    return points.astype(np.uint8)


def _iq3_s(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    return [scale, _low(points), _bits(_low(points >> 8), 0, 1, 1), _bits(signs, 0, 1, 1), _bits(scales, 1, 4, 1)]


def _iq3_xxs(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    return [scale, _low(points), _words((_bits(signs, 0, 1, 1), 4, 7), (scales >> 1, 1, 4))]


def _iq2_s(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    return [scale, _low(points), _bits(signs, 0, 1, 1), _bits(_low(points >> 8), 0, 2, 1), _bits(scales, 1, 4, 1)]


def _iq2_xs(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    return [scale, _words((points, 1, 9), (_bits(signs, 0, 1, 1), 1, 7)).astype("<u2"), _bits(scales, 1, 4, 1)]


def _iq2_xxs(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    words = _words((points, 4, 8)), _words((_bits(signs, 0, 1, 1), 4, 7), (scales >> 1, 1, 4))
    return [scale, np.stack(words, -1).reshape(len(scale), -1)]


def _iq1_s(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    return [scale, _low(points), _words((points >> 8, 4, 3), (scales >> 1, 1, 3), (signs[:, ::32], 1, 1)).astype("<u2")]


def _iq1_m(points: Array, signs: Array, scale: Array, scales: Array) -> list[Array]:
    """The float16 is spread over the spare bits of the groups' scales."""
    nibbles = scale.view(np.uint16) >> np.arange(0, 16, 4)
    tops = _bits(_low(points >> 8) | signs[:, ::8] << 3, 0, 4, 1)
    return [_low(points), tops, _words((scales >> 1, 4, 3), (nibbles, 1, 4)).astype("<u2")]


GgmlCode = BlockCode | VectorCode | FloatCode

_CODES: list[GgmlCode] = [
    BlockCode("Q4_0", Shape(32, 32, -8, 7), _q4_0),
    BlockCode("Q4_1", Shape(32, 32, 0, 15, offset=True), _q4_1),
    BlockCode("Q5_0", Shape(32, 32, -16, 15), _q5_0),
    BlockCode("Q5_1", Shape(32, 32, 0, 31, offset=True), _q5_1),
    BlockCode("Q8_0", Shape(32, 32, -127, 127), _q8_0),  # llama.cpp's x86 kernels cannot negate −128
    BlockCode("IQ4_NL", Shape(32, 32, -127, 113, curved=True), _iq4_nl),
    BlockCode("IQ4_XS", Shape(256, 32, -127, 113, curved=True, multiples=(-32, 31)), _iq4_xs),
    BlockCode("Q2_K", Shape(256, 16, 0, 3, offset=True, multiples=(0, 15)), _q2_k),
    BlockCode("Q3_K", Shape(256, 16, -4, 3, multiples=(-32, 31)), _q3_k),
    BlockCode("Q4_K", Shape(256, 32, 0, 15, offset=True, multiples=(0, 63)), _q4_k),
    BlockCode("Q5_K", Shape(256, 32, 0, 31, offset=True, multiples=(0, 63)), _q5_k),
    BlockCode("Q6_K", Shape(256, 16, -32, 31, multiples=(-128, 127)), _q6_k),
    BlockCode("MXFP4", Shape(32, 32, -12, 12, floating=True), _mxfp4),
    VectorCode("IQ3_S", IQ3_S, FREE, group=32, top=31, step=1, layout=_iq3_s),
    VectorCode("IQ3_XXS", IQ3_XXS, EVEN, group=32, top=31, step=1 / 4, layout=_iq3_xxs),
    VectorCode("IQ2_S", IQ2_S, FREE, group=16, top=31, step=1 / 8, layout=_iq2_s),
    VectorCode("IQ2_XS", IQ2_XS, EVEN, group=16, top=31, step=1 / 8, layout=_iq2_xs),
    VectorCode("IQ2_XXS", IQ2_XXS, EVEN, group=32, top=31, step=1 / 8, layout=_iq2_xxs),
    VectorCode("IQ1_M", IQ1_S, UNSIGNED, group=16, top=15, step=1 / 8, layout=_iq1_m, shifted=8),
    VectorCode("IQ1_S", IQ1_S, UNSIGNED, group=32, top=15, step=1 / 8, layout=_iq1_s, shifted=32),
    FloatCode("BF16", torch.bfloat16),
    FloatCode("F16", torch.float16),
    FloatCode("F32", torch.float32),
]
GGML = {code.name: code for code in _CODES}
