"""The inner loop of a product with a computed trellis, a register at a time. Wider vectors would spill to memory."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..codes.trellis import CEILING, COMPUTED, LIFT, ComputedTrellis
from .vectors import REGISTER, call, loaded, number, prefetched

ROWS = 4  # whose states lie within 32 bits
WIDTH = REGISTER or 4

_INTEGERS, _FLOATS = ir.VectorType(ir.IntType(32), WIDTH), ir.VectorType(ir.FloatType(), WIDTH)
_HALVES, _FUSE = ir.VectorType(ir.IntType(16), 2 * WIDTH), ("contract",)


@intrinsic
def row_sums(_: Any, words: Any, x: Any, numbers: Any) -> Any:
    """Σ value·x over a band's tiles for ROWS rows, the highest first, before the trellis's unit.

    `numbers` are the bits, the tiles, the starts of two planes and of one to fetch, and a shift. In the 32 bits from
    that shift on, the highest row's state starts at `top_bit`, and each next one is `bits` lower.
    """
    result = types.UniTuple(types.float32, ROWS)

    def codegen(context: Any, b: Any, signature: Any, values: Any) -> Any:
        codes, inputs = (context.make_array(signature.args[i])(context, b, values[i]).data for i in range(2))
        bits, tiles, low, high, coming, shift = cgutils.unpack_tuple(b, values[2])
        sums, shift = [cgutils.alloca_once_value(b, _FLOATS(0.0)) for _ in range(ROWS)], number(b, shift, _INTEGERS)
        for known in COMPUTED:  # a loop for each, since shifting by a constant is quicker
            chosen = b.icmp_signed("==", bits, bits.type(known))
            with b.if_then(chosen), cgutils.for_range_slice(b, tiles.type(0), tiles, tiles.type(WIDTH)) as (tile, _):
                prefetched(b, codes, b.add(coming, tile))
                planes = (loaded(b, codes, b.add(start, tile), _INTEGERS) for start in (high, low))
                states = call(b, f"fshr.v{WIDTH}i32", _INTEGERS, *planes, shift)
                _accumulate(b, known, states, loaded(b, inputs, tile, _FLOATS), sums)
        name, zero = f"vector.reduce.fadd.v{WIDTH}f32", ir.FloatType()(-0.0)
        totals = [call(b, name, zero.type, zero, b.load(total), fastmath=("reassoc",)) for total in sums]
        return context.make_tuple(b, result, totals)

    return result(words, x, types.UniTuple(types.int64, 6)), codegen


@register_jitable
def top_bit(bits: int) -> int:
    return max(16, (ROWS - 1) * bits)


def _accumulate(b: Any, bits: int, states: Any, x: Any, sums: list[Any]) -> None:
    """Each state goes to the top half of its lane, since halves multiply sooner than whole lanes."""
    multiplier = b.bitcast(_INTEGERS(ComputedTrellis(bits).multiplier), _HALVES)
    for row, total in enumerate(sums):
        up = 16 - top_bit(bits) + row * bits
        state = b.shl(states, _INTEGERS(up)) if up >= 0 else b.lshr(states, _INTEGERS(-up))
        h = b.sitofp(b.bitcast(b.mul(b.bitcast(state, _HALVES), multiplier), _INTEGERS), _FLOATS)
        rest = b.fsub(_FLOATS(CEILING), b.fmul(h, h, flags=_FUSE), flags=_FUSE)
        size = b.sitofp(b.sub(_INTEGERS(LIFT), b.bitcast(rest, _INTEGERS)), _FLOATS)
        b.store(b.fadd(b.load(total), b.fmul(b.fmul(h, x), size, flags=_FUSE), flags=_FUSE), total)
