"""What `device="auto"` does when the GPU is too small."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ..errors import SmallGpuError
from ..progress import warn
from .arguments import as_resources

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def or_on_the_cpu(verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(verb)
    def run(*arguments: Any, **options: Any) -> Result:
        arguments = tuple(map(_repeatable, arguments))
        options = {key: _repeatable(value) for key, value in options.items()}
        try:
            return verb(*arguments, **options)
        except SmallGpuError:
            if as_resources(options.get("device", "auto"), None).device != "auto":
                raise
        warn("The GPU has too little free memory for this model, so it runs on the CPU.")
        options["device"] = "cpu"
        return verb(*arguments, **options)

    return run


def _repeatable(value: Any) -> Any:
    """An iterator of pins or files would be empty the second time."""
    return list(value) if isinstance(value, Iterator) else value
