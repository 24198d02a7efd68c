"""Ctrl-C and its kin. Libraries may swallow a KeyboardInterrupt, print it, or raise an error of their own instead."""

import _thread
import atexit
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # where the system has them
AGAIN_SECONDS = 0.25


@contextmanager
def stoppable() -> Iterator[None]:
    """Once a signal has come, the block is interrupted until it gives way, but never while it tidies up."""
    stopped = over = False

    def stop(number: int, _: object) -> None:
        nonlocal stopped
        if not stopped:
            stopped, sys.unraisablehook = True, lambda _: None
            _thread.start_new_thread(insist, (signal.Signals(number),))
        if not over and not _is_a_stop(sys.exception()):
            raise KeyboardInterrupt

    def insist(number: signal.Signals) -> None:
        while not over:
            time.sleep(AGAIN_SECONDS)
            if not over:
                _thread.interrupt_main(number)

    usual = signal.SIG_DFL, signal.default_int_handler  # under nohup, a hangup stays ignored
    taken = [each for each in signal.Signals if each.name in STOPS and signal.getsignal(each) in usual]
    hook, before = sys.unraisablehook, {each: signal.signal(each, stop) for each in taken}
    try:
        yield
    except Exception as error:
        if stopped:
            raise KeyboardInterrupt from error
        raise
    finally:
        over, sys.unraisablehook = True, hook
        for each, handler in before.items():
            signal.signal(each, handler)
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)  # torch takes a while to exit


def _is_a_stop(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_a_stop(error.__context__))
