"""Running a kernel on torch's own OpenMP threads.

A token takes hundreds of products, and waking Python's threads for each would take longer than the products do.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..codes.threads import in_parallel

# GOMP_parallel(function, data, threads, flags), as torch itself finds it. Windows has none.
_START = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0
_ADDRESS, _INT, _VOID = ir.IntType(8).as_pointer(), ir.IntType(32), ir.VoidType()


def on_team(kernel: Callable[..., None], count: int, *arguments: object) -> None:
    """Call `kernel(team, *arguments)`, which hands `count` jobs to `together`."""
    threads = max(1, min(torch.get_num_threads(), count))
    # A team of another size would make OpenMP end some of its threads, and start them again for torch.
    team = np.array([0, _START if threads > 1 else 0, torch.get_num_threads()], np.int64)
    if _START:
        kernel(team, *arguments)
    else:
        in_parallel(lambda *_: kernel(team, *arguments), threads)


@intrinsic
def claim(_: Any, team: Any) -> Any:
    """The number of a job that no other thread has."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        counter = context.make_array(team)(context, builder, values[0]).data
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(team), codegen


@intrinsic
def together(_: Any, share: Any, arguments: Any) -> Any:
    """Each thread calls `share(*arguments)`, which must not raise. The first argument is the team."""
    share.dispatcher.compile(arguments.types)
    compiled = share.dispatcher.overloads[arguments.types]

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        context.add_linking_libs([compiled.library])
        worker = ir.Function(builder.module, ir.FunctionType(_VOID, [_ADDRESS]), builder.module.get_unique_name("work"))
        worker.linkage, inside, kind = "internal", ir.IRBuilder(worker.append_basic_block()), values[1].type
        given = inside.load(inside.bitcast(worker.args[0], kind.as_pointer()), typ=kind)
        given = [inside.extract_value(given, i) for i in range(len(arguments))]
        context.call_internal_no_propagate(inside, compiled.fndesc, compiled.signature, given)
        inside.ret_void()

        builder.store(values[1], data := builder.alloca(kind))
        data, word = builder.bitcast(data, _ADDRESS), ir.IntType(64)
        team = context.make_array(arguments[0])(context, builder, builder.extract_value(values[1], 0)).data
        start, threads = (builder.load(builder.gep(team, [word(i)], source_etype=word), typ=word) for i in (1, 2))
        with builder.if_else(builder.icmp_unsigned("!=", start, word(0))) as (with_openmp, alone):
            with with_openmp:
                start = builder.inttoptr(
                    start, ir.FunctionType(_VOID, [worker.type, _ADDRESS, _INT, _INT]).as_pointer()
                )
                builder.call(start, [worker, data, builder.trunc(threads, _INT), _INT(0)])
            with alone:
                builder.call(worker, [data])
        return context.get_dummy_value()

    return types.void(share, arguments), codegen
