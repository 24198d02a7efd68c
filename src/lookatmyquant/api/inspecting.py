"""`inspect`, which needs neither the model nor torch."""

from ..formats.inspection import Inspection, inspect_gguf
from ..formats.native_header import inspect_native
from .arguments import PathLike, as_path, is_native


def inspect(file: PathLike) -> Inspection:
    """What is stored where."""
    path = as_path(file)
    return inspect_native(path) if is_native(path) else inspect_gguf(path)
