"""Running a kernel that releases the GIL on as many threads as torch uses.

numba's own `parallel=True` would load a second OpenMP runtime, whose idle threads spin against torch's.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from itertools import pairwise

import torch


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def in_parallel(kernel: Callable[..., None], count: int, *arguments: object) -> None:
    """Call `kernel(start, stop, *arguments)` on ranges that cover `range(count)`."""
    threads = torch.get_num_threads()
    parts = max(1, min(threads, count))
    mine, *others = pairwise(count * i // parts for i in range(parts + 1))
    # The context carries the display of progress, and any thread may be the one that compiles the kernel.
    jobs = [_pool(threads).submit(copy_context().run, partial(kernel, *part, *arguments)) for part in others]
    kernel(*mine, *arguments)
    for job in jobs:
        job.result()
