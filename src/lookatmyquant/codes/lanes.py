"""A numba type that holds one float32 for each of 64 rows, so that a kernel reads as scalar code and runs as SIMD.

LLVM splits the vector to fit the processor's registers. Numbers mix freely with lanes in every operation.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 64
Lanes = Any
HALF_MIN, HALF_MAX = 2.0**-24, 65504.0

# For the parts of a kernel: no reference counts, no check for division by zero, and no way in from Python.
_PART = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
part: Callable[..., Any] = njit(**_PART)
inner: Callable[..., Any] = njit(forceinline=True, **_PART)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_FUSE = ("contract",)  # a * b + c may become one instruction; nothing is reordered


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


@register_model(LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_lanes = LanesType()


def _operation(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel function of lanes and numbers, from `emit(builder, *vectors)`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def vector(value: Any, kind: Any) -> Any:
            if kind == _lanes:
                return value
            number = context.cast(builder, value, kind, types.float32)
            first = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, _INTEGERS(None))

        return emit(builder, *map(vector, arguments, signature.args))

    typers = {
        1: lambda _, a: (_lanes(a), codegen),
        2: lambda _, a, b: (_lanes(a, b), codegen),
        4: lambda _, a, b, c, d: (_lanes(a, b, c, d), codegen),
    }
    return intrinsic(typers[emit.__code__.co_argcount - 1])


def _masked(builder: Any, x: Any, mask: int) -> Any:
    return builder.and_(builder.bitcast(x, _INTEGERS), _INTEGERS(mask))


def _llvm(builder: Any, name: str, x: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), [x])


splat = _operation(lambda _, x: x)
rint = _operation(lambda b, x: _llvm(b, "rint", x))
root = _operation(lambda b, x: _llvm(b, "sqrt", x))
magnitude = _operation(lambda b, x: _llvm(b, "fabs", x))
# The power of two at or below |x|: its exponent bits alone.
binade = _operation(lambda b, x: b.bitcast(_masked(b, x, 0x7F800000), _FLOATS))
# x with a whole number below 128 in its lowest bits, so that the least of many still says which it was.
tagged = _operation(lambda b, x, tag: b.bitcast(b.or_(_masked(b, x, ~127), b.fptosi(tag, _INTEGERS)), _FLOATS))
tag_of = _operation(lambda b, x: b.sitofp(_masked(b, x, 127), _FLOATS))
# `yes` where x < y, else `no`. A NaN compares false, so `least` and `most` turn a NaN x into y.
if_less = _operation(lambda b, x, y, yes, no: b.select(b.fcmp_ordered("<", x, y), yes, no))
least = _operation(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
most = _operation(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


def _arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    apply = _operation(lambda b, x, y: getattr(b, instruction)(x, y, flags=_FUSE))
    for symbol in operators:
        overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if _lanes in (x, y) else None)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul)
_arithmetic("fdiv", operator.truediv)


@inner
def half(x: Lanes) -> Lanes:
    """The nearest finite float16."""
    quantum = most(binade(x) * 2.0**-10, HALF_MIN)
    return least(most(rint(x / quantum) * quantum, -HALF_MAX), HALF_MAX)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    tile = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(builder.bitcast(tile.data, _FLOATS.as_pointer()), [arguments[1]], source_etype=_FLOATS)


@intrinsic
def load(_: Any, tile: Any, index: Any) -> Any:
    """tile[index], for a contiguous float32 tile [n, LANES]."""

    def codegen(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_address(context, builder, *call), align=4, typ=_FLOATS)

    return _lanes(tile, types.intp), codegen


@intrinsic
def store(_: Any, tile: Any, index: Any, value: Any) -> Any:
    """tile[index] = value."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(tile, types.intp, _lanes), codegen


@intrinsic
def load_repeated(_: Any, flat: Any, start: Any, shift: Any) -> Any:
    """Lane i is flat[start + (i >> shift)], for a shift of 0 to 6, which is quick only where it is a constant.

    `flat` is contiguous float32, with at least LANES numbers from `start` on.
    """

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(data, [arguments[1]], source_etype=ir.FloatType())
        result = plain = builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4, typ=_FLOATS)
        for n in range(1, 7):
            repeated = builder.shuffle_vector(plain, plain, _INTEGERS([i >> n for i in range(LANES)]))
            result = builder.select(builder.icmp_signed("==", arguments[2], arguments[2].type(n)), repeated, result)
        return result

    return _lanes(flat, types.intp, types.intp), codegen


@njit
def aligned(count: int) -> np.ndarray:
    """[count, LANES] zeros on a cache line's boundary, where wide loads are twice as fast."""
    spare = np.zeros((count + 1) * LANES, np.float32)
    skip = np.int64(-np.int64(spare.ctypes.data) % 64 // 4)
    return spare[skip : skip + count * LANES].reshape(count, LANES)


@njit
def copy_rows(source: np.ndarray, start: int, target: np.ndarray, place: int, count: int) -> None:
    """target[:, place : place + count] = source[:, start : start + count], to move a tile in or out."""
    for j in range(len(source)):
        values, into = source[j, start:], target[j, place:]
        for i in range(count):
            into[i] = values[i]
