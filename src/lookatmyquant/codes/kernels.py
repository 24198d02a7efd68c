"""Kernels that numba compiles when they are first called, and keeps for later runs."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

from ..progress import say

_IMPORT = re.compile(rb"^from (\.+)([\w.]+) import", re.MULTILINE)
_PACKAGES = "codes", "runtime"  # that kernels take their parts and constants from

_notices: dict[Any, str] = {}  # by kernel


def kernel(purpose: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A function that Python calls, on any thread. `purpose` ends "Compiling a kernel for ..."."""

    def decorate(function: Callable[..., Any]) -> Any:
        # numba files a kernel under its name, and watches only its own file for changes.
        sources = b"".join(path.read_bytes() for path in sorted(_sources(Path(function.__code__.co_filename))))
        function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:8]
        compiled = njit(nogil=True, **options)(function)
        try:
            compiled.enable_caching()
            _notices[compiled] = f"Compiling a kernel for {purpose}, which later runs will reuse."
        except RuntimeError:  # neither the package's folder nor the user's cache can be written
            _notices[compiled] = f"Compiling a kernel for {purpose}. To keep it, set NUMBA_CACHE_DIR to a folder."
        return compiled

    return decorate


@cache
def _sources(path: Path) -> frozenset[Path]:
    """A module and all that it imports."""
    found = _IMPORT.findall(path.read_bytes())
    files = (path.parents[len(dots) - 1].joinpath(*name.decode().split(".")).with_suffix(".py") for dots, name in found)
    return frozenset([path]).union(*(_sources(file) for file in files if file.parent.name in _PACKAGES))


class _Announcer(event.Listener):
    def on_start(self, compiling: Any) -> None:
        if notice := _notices.get(compiling.data["dispatcher"]):
            say(notice)

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
