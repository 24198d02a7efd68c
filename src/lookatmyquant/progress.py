"""Progress on standard error, with the time left. Silent unless inside `shown()`."""

import logging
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
# Controls, and the marks that reverse the direction of what follows them. Joiners and odd spaces are part of a text.
UNSAFE = {*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)} - {ord("\n"), ord("\t")}
SPELLED_OUT = {code: chr(code).encode("unicode_escape").decode() for code in UNSAFE}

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
        console.print(message.translate(SPELLED_OUT))  # it may quote a name from a file


def warn(message: str) -> None:
    """Of a result that is worse or slower than was asked for. A program that shows no progress gets it by logging."""
    if _console.get():
        say(message)
    else:
        logging.getLogger("lookatmyquant").warning(message.translate(SPELLED_OUT))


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
