"""What the CPU kernels need beyond `codes.lanes`. Here a lane may hold an integer's bits in place of a float's.

Arrays are flat and contiguous, and nothing checks an index. LLVM has a way to run each of these on any processor.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from ..codes.lanes import LANES, LanesType

# The lanes that one instruction shuffles, and its name, for the processor that numba compiles for.
_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_PERMUTES = {"+avx512f": (16, "x86.avx512.permvar.sf.512"), "+avx2": (8, "x86.avx2.permps")}
REGISTER, _PERMUTE = next((way for feature, way in _PERMUTES.items() if feature in _FEATURES), (0, ""))

_LANES, _INT, _FLOAT = LanesType(), ir.IntType(32), ir.FloatType()
_INTEGERS, _FLOATS = ir.VectorType(_INT, LANES), ir.VectorType(_FLOAT, LANES)
_EVERY = ir.VectorType(ir.IntType(1), LANES)(1)


def _operation(result: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel function from `emit(builder, ...)`, which gets arrays as addresses, and lanes as integers."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def plain(value: Any, kind: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            if kind == _LANES:
                return builder.bitcast(value, _INTEGERS)
            return context.cast(builder, value, kind, types.intp)

        value = emit(builder, *map(plain, arguments, signature.args))
        if result == _LANES:
            return builder.bitcast(value, _FLOATS)
        return context.get_dummy_value() if result == types.void else value

    typers = {
        1: lambda _, a: (result(a), codegen),
        2: lambda _, a, b: (result(a, b), codegen),
        3: lambda _, a, b, c: (result(a, b, c), codegen),
        4: lambda _, a, b, c, d: (result(a, b, c, d), codegen),
    }
    return intrinsic(typers[emit.__code__.co_argcount - 1])


def call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments, **flags)


def number(builder: Any, value: Any, kind: Any = _INTEGERS) -> Any:
    first = builder.insert_element(kind(None), builder.trunc(value, _INT), _INT(0))
    return builder.shuffle_vector(first, first, kind(None))


def loaded(builder: Any, array: Any, start: Any, kind: Any) -> Any:
    address = builder.gep(builder.bitcast(array, _INT.as_pointer()), [start], source_etype=_INT)
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=4, typ=kind)


def _addresses(builder: Any, array: Any, start: Any, index: Any) -> Any:
    first = builder.gep(array, [start], source_etype=_FLOAT)
    addresses = builder.gep(first, [index], source_etype=_FLOAT)
    addresses.type = ir.VectorType(first.type, LANES)  # llvmlite does not know that many indices give many addresses
    return addresses


def _gather(builder: Any, table: Any, start: Any, index: Any) -> Any:
    addresses = _addresses(builder, table, start, index)
    return call(builder, f"masked.gather.v{LANES}f32.v{LANES}p0", _FLOATS, addresses, _INT(4), _EVERY, _FLOATS(None))


def _scatter(builder: Any, array: Any, start: Any, stride: Any, x: Any) -> Any:
    addresses = _addresses(builder, array, start, builder.mul(_INTEGERS(list(range(LANES))), number(builder, stride)))
    name = f"masked.scatter.v{LANES}f32.v{LANES}p0"
    return call(builder, name, ir.VoidType(), builder.bitcast(x, _FLOATS), addresses, _INT(4), _EVERY)


def look_up(size: int) -> Callable[..., Any]:
    """`(table, start, index)` gives table[start + index], for indices below `size`. A small table is shuffled."""

    def pick(builder: Any, table: Any, start: Any, index: Any, size: int) -> Any:
        if size <= REGISTER:
            entries = loaded(builder, table, start, ir.VectorType(_FLOAT, REGISTER))
            return call(builder, _PERMUTE, entries.type, entries, index)
        halves = (builder.add(start, start.type(half)) for half in (0, size // 2))
        lower = builder.icmp_unsigned("==", builder.and_(index, index.type(size // 2)), index.type(0))
        return builder.select(lower, *(pick(builder, table, half, index, size // 2) for half in halves))

    def emit(builder: Any, table: Any, start: Any, index: Any) -> Any:
        indices = (_part(builder, index, index, first, REGISTER) for first in range(0, LANES, REGISTER))
        parts = [pick(builder, table, start, some, size) for some in indices]
        while len(parts) > 1:
            parts = [_part(builder, a, b, 0, 2 * a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return _operation(_LANES, emit if size <= 4 * REGISTER else _gather)


def _part(builder: Any, left: Any, right: Any, first: int, count: int) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, count)(list(range(first, first + count))))


def prefetched(builder: Any, array: Any, index: Any) -> Any:
    address = builder.gep(array, [index], source_etype=_INT)
    return call(builder, "prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))


def _eight_bytes(builder: Any, data: Any, start: Any) -> Any:
    address, word = builder.gep(data, [start], source_etype=ir.IntType(8)), ir.IntType(64)
    return builder.load(builder.bitcast(address, word.as_pointer()), align=1, typ=word)


def _top_times(builder: Any, x: Any, factor: Any) -> Any:
    """(x >> 16)·factor, for a factor whose low half is zero. Halves multiply sooner than whole lanes."""
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    return builder.mul(builder.bitcast(x, halves), builder.bitcast(number(builder, factor), halves))


def _total(builder: Any, x: Any) -> Any:
    terms = _FLOAT(0), builder.bitcast(x, _FLOATS)
    return call(builder, f"vector.reduce.fadd.v{LANES}f32", _FLOAT, *terms, fastmath=("reassoc",))


read = _operation(_LANES, lambda b, array, start: loaded(b, array, start, _INTEGERS))
# The 32 bits of high:low that start at `shift`.
window = _operation(
    _LANES, lambda b, low, high, shift: call(b, f"fshr.v{LANES}i32", _INTEGERS, high, low, number(b, shift))
)
masked = _operation(_LANES, lambda b, x, mask: b.and_(x, number(b, mask)))
raised = _operation(_LANES, lambda b, x, shift: b.shl(x, number(b, shift)))
lowered = _operation(_LANES, lambda b, x, shift: b.lshr(x, number(b, shift)))
top_times = _operation(_LANES, _top_times)
as_float = _operation(_LANES, lambda b, x: b.sitofp(x, _FLOATS))  # the float that equals a lane's integer
eight_bytes = _operation(types.uint64, _eight_bytes)
total = _operation(types.float32, _total)
scatter = _operation(types.void, _scatter)
prefetch = _operation(types.void, prefetched)
