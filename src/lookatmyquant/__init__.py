"""LookAtMyQuant: the best language-model file that fits a budget.

The verbs load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, explained

if TYPE_CHECKING:
    from .api.compiling import build, compile, convert, measure
    from .api.inspecting import inspect
    from .api.ladders import ladder
    from .api.plans import plan
    from .api.priors import prior
    from .api.programs import run
    from .api.reports import report
    from .api.scoring import eval
    from .api.talking import chat, generate, load
    from .api.timing import bench
    from .grammar.encode import quantize_matrix

__all__ = [
    "InputError",
    "bench",
    "build",
    "chat",
    "compile",
    "convert",
    "eval",
    "generate",
    "inspect",
    "ladder",
    "load",
    "measure",
    "plan",
    "prior",
    "quantize_matrix",
    "report",
    "run",
]

_HOMES = {
    **dict.fromkeys(["build", "compile", "convert", "measure"], "api.compiling"),
    **dict.fromkeys(["chat", "generate", "load"], "api.talking"),
    "bench": "api.timing",
    "eval": "api.scoring",
    "ladder": "api.ladders",
    "prior": "api.priors",
    "report": "api.reports",
    "inspect": "api.inspecting",
    "plan": "api.plans",
    "quantize_matrix": "grammar.encode",
    "run": "api.programs",
}


def __getattr__(name: str) -> Any:
    if name == "progress":
        return import_module(".progress", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explained():
        verb = globals()[name] = explained()(getattr(import_module(f".{_HOMES[name]}", __name__), name))
    verb.__module__ = __name__  # where pickle looks for it
    return verb
