"""What a model has in common with its fine-tunes."""

import hashlib
import json
from importlib.metadata import version

from .layout import Layout


def shape_key(layout: Layout) -> str:
    """Of the architecture, the tensors' names and shapes in order, and this package's version."""
    shapes = [(tensor.name, tensor.shape) for tensor in layout.tensors]
    return hashlib.sha256(json.dumps([version("lookatmyquant"), layout.architecture, shapes]).encode()).hexdigest()[:16]
