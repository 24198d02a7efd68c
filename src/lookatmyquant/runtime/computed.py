"""The inner loop of a product with a computed trellis, a register at a time. Wider vectors would spill to memory."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..codes.trellis import CEILING, LIFT
from .vectors import REGISTER, call, loaded, number, prefetched

ROWS = 4  # whose states lie within 32 bits
WIDTH = REGISTER or 4

_INTEGERS, _FLOATS = ir.VectorType(ir.IntType(32), WIDTH), ir.VectorType(ir.FloatType(), WIDTH)
_HALVES, _FUSE = ir.VectorType(ir.IntType(16), 2 * WIDTH), ("contract",)


@intrinsic
def row_sums(_: Any, words: Any, x: Any, numbers: Any) -> Any:
    """Σ value·x over a band's tiles for ROWS rows, the highest first, before the trellis's unit.

    `numbers` are the tiles, the starts of two planes and of one to fetch, a shift, bits, multiplier and `top`.
    In the 32 bits that start at that shift, the highest row's state is at bit `top`, and each next one is `bits` lower.
    """
    result = types.UniTuple(types.float32, ROWS)

    def codegen(context: Any, b: Any, signature: Any, values: Any) -> Any:
        codes, inputs = (context.make_array(signature.args[i])(context, b, values[i]).data for i in range(2))
        tiles, low, high, coming, *rest = cgutils.unpack_tuple(b, values[2])
        shift, bits, multiplier, top = (number(b, value, _INTEGERS) for value in rest)
        sums, over = [cgutils.alloca_once_value(b, _FLOATS(0.0)) for _ in range(ROWS)], b.sub(top, _INTEGERS(16))
        with cgutils.for_range_slice(b, tiles.type(0), tiles, tiles.type(WIDTH)) as (tile, _):
            prefetched(b, codes, b.add(coming, tile))
            planes = (loaded(b, codes, b.add(start, tile), _INTEGERS) for start in (high, low))
            states, some = call(b, f"fshr.v{WIDTH}i32", _INTEGERS, *planes, shift), loaded(b, inputs, tile, _FLOATS)
            for row, total in enumerate(sums):  # its state goes in the top half of a lane, where multiplying is cheaper
                state = b.shl(states, b.sub(b.mul(bits, _INTEGERS(row)), over)) if row else b.lshr(states, over)
                h = b.mul(b.bitcast(state, _HALVES), b.bitcast(multiplier, _HALVES))
                h = b.sitofp(b.bitcast(h, _INTEGERS), _FLOATS)
                rest = b.fsub(_FLOATS(CEILING), b.fmul(h, h, flags=_FUSE), flags=_FUSE)
                size = b.sitofp(b.sub(_INTEGERS(LIFT), b.bitcast(rest, _INTEGERS)), _FLOATS)
                b.store(b.fadd(b.load(total), b.fmul(b.fmul(h, some), size, flags=_FUSE), flags=_FUSE), total)
        name, zero = f"vector.reduce.fadd.v{WIDTH}f32", ir.FloatType()(0)
        totals = [call(b, name, zero.type, zero, b.load(total), fastmath=("reassoc",)) for total in sums]
        return context.make_tuple(b, result, totals)

    return result(words, x, types.UniTuple(types.int64, 8)), codegen
