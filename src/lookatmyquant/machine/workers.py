"""The one map that all heavy work goes through, and the ways of running it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Protocol, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Map(Protocol):
    """Results come in order, and items are taken only a few ahead. A function changes nothing but what it returns."""

    def __call__(self, function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]: ...


def in_order(started: Iterable[Any], wait: Callable[[Any], Any], at_once: int) -> Iterator[Any]:
    """The results of jobs that start as they are taken from `started`."""
    running: deque[Any] = deque()
    for job in started:
        running.append(job)
        if len(running) >= at_once:
            yield wait(running.popleft())
    while running:
        yield wait(running.popleft())


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
    """Two at once, so that one's matrix products run on the GPU while the other's kernels run on the CPU."""
    with ThreadPoolExecutor(2) as pool:
        run = torch.no_grad()(function)
        started = (pool.submit(copy_context().run, run, item) for item in items)  # the context shows progress
        yield from in_order(started, lambda job: job.result(), 2)


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Each of `items`, while the next is being made."""
    remaining, end = iter(items), object()
    take: Callable[..., Any] = torch.no_grad()(lambda: next(remaining, end))
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(copy_context().run, take)
        while (item := coming.result()) is not end:
            coming = pool.submit(copy_context().run, take)
            yield item
