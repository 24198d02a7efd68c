"""A pretend GPU. Tensors stay in main memory but are marked, and whatever a real device would refuse is refused."""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

DEVICE = torch.device("mps")
PLACE = {"device": DEVICE, "is_cpu": False}
INDEXING = ("__getitem__", "__setitem__")  # these take indices from the CPU


def _there(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(values):
    return [
        t for value in values for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, Tensor)
    ]


def _marked(tensor):
    assert tensor.dtype != torch.float64, "this device has no float64"
    tensor.untyped_storage().on_gpu = True
    return tensor


def _names_it(value):
    return isinstance(value, torch.device | str) and str(value) == str(DEVICE)


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.products = {True: 0, False: 0}  # multiplications, by whether they ran on the device

    def install(self, monkeypatch):
        load, run = torch.load, threading.Thread.run

        def loaded(*arguments, map_location=None, **options):
            record = load(*arguments, **options)
            return tree_map_only(Tensor, _marked, record) if _names_it(map_location) else record

        def run_inside(thread):
            with self:
                run(thread)

        monkeypatch.setattr(torch, "load", loaded)
        monkeypatch.setattr(threading.Thread, "run", run_inside)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**34)
        return self

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        if name == "__get__":
            key = function.__self__.__name__
            return PLACE[key] if key in PLACE and _there(arguments[0]) else function(*arguments)
        if function is torch.device or name in ("copy_", "dim", "size", "numel", "__len__"):
            return function(*arguments, **options)
        tensors = _tensors([*arguments, *options.values()])
        there, asked = any(map(_there, tensors)), any(map(_names_it, [*arguments, *options.values()]))
        if asked:
            arguments = ["cpu" if _names_it(value) else value for value in arguments]
            options = {key: "cpu" if _names_it(value) else value for key, value in options.items()}
        if name in ("to", "cpu"):
            placed = any(isinstance(value, torch.device | str) for value in [*arguments, *options.values()])
            wanted = name == "to" and (asked if placed else _there(tensors[-1]))
            result = function(*arguments, **options)
            result = result.clone() if _there(result) != wanted else result
            return _marked(result) if wanted else result
        if there:
            assert name != "numpy", "a tensor on the device was given to numpy"
            strict = _tensors([arguments[0], *arguments[2:]]) if name in INDEXING else tensors
            assert all(_there(t) for t in strict if t.ndim), f"{name} was given tensors on two devices"
        result = function(*arguments, **options)
        if name.startswith(("linear", "_linear_pointwise")):
            self.products[there] += result.numel() * tensors[0].shape[-1]
        for tensor in _tensors([result]) if there or asked else ():
            _marked(tensor)
        return result
