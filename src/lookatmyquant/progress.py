"""Progress on standard error, with the time left. Silent unless inside `shown()`."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

LOG_SECONDS = 10  # between lines, when standard error is not a terminal

_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def shown() -> Iterator[None]:
    """Show the progress of everything that runs in this block."""
    token = _console.set(Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True))
    try:
        yield
    finally:
        _console.reset(token)


def say(message: str) -> None:
    if console := _console.get():
        console.print(message)


def track(items: Collection[Item], label: str) -> Iterator[Item]:
    """Each of `items`, which should take about equally long."""
    console = _console.get()
    start = time.monotonic()
    if console and console.is_terminal:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn(), TextColumn("left")
        with Progress(*columns, console=console, transient=True, speed_estimate_period=3600) as bar:
            yield from bar.track(items, description=label)
    else:
        logged = start
        for done, item in enumerate(items):
            now = time.monotonic()
            if done and now - logged > LOG_SECONDS:
                say(f"{label}: {done}/{len(items)}, {_clock((now - start) * (len(items) / done - 1))} left")
                logged = now
            yield item
    say(f"{label}: done in {_clock(time.monotonic() - start)}")


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
