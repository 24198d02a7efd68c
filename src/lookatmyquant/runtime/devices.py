"""Which kernels a device has."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from ..errors import InputError


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and find_spec("triton") is not None)


@cache
def kernels_for(device: torch.device) -> Any:
    """The module that runs codes on this device."""
    if not has_kernels(device):
        way = "Install Triton (`pip install triton`), or run" if device.type == "cuda" else "Run"
        raise InputError(f"There are no kernels for packed weights on {device.type} here. {way} it on the CPU.")
    return import_module(".cpu" if device.type == "cpu" else ".gpu", __package__)
