"""A packed matrix that passes for a float32 tensor, so that a model's own modules run it unchanged."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from .parts import Parts, Stacked

aten = torch.ops.aten


class PackedWeight(Tensor):
    """Products and lookups go to the kernels, and an expert stays packed. Any other use is given a decoded copy."""

    matrix: Parts | Stacked
    transposed: bool  # it is [columns, rows], as GPT-2 has it
    held: Tensor

    def __new__(cls, matrix: Parts | Stacked, like: Tensor, transposed: bool) -> "PackedWeight":
        """`like` gives the shape and the type."""
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=matrix.held.device)
        self.matrix, self.transposed, self.held = matrix, transposed, matrix.held
        return self

    def decoded(self) -> Tensor:
        return (self.matrix.dense().mT if self.transposed else self.matrix.dense()).to(self.dtype).contiguous()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, device='{self.device}')"

    def __deepcopy__(self, _: Any) -> Tensor:
        return nn.Parameter(self, requires_grad=False) if isinstance(self, nn.Parameter) else self.detach()

    # With these two, `Module.to` moves a weight in place, so that a tied head stays tied.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(*_: Any) -> Tensor:
        raise TypeError("A packed weight cannot be compiled or exported. Load the file with dense=True.")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            own = _OWN.get(function)
            result = own(*arguments, **options or {}) if own else None
            return function(*arguments, **options or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator._schema.is_mutable and (isinstance(arguments[0], cls) or isinstance(options.get("out"), cls)):
            raise TypeError("A packed weight cannot be changed. Load the file with dense=True.")
        if operator is aten.detach.default:
            return cls(arguments[0].matrix, arguments[0], arguments[0].transposed)
        if operator is aten._to_copy.default:
            weight, device = arguments[0], options.get("device") or arguments[0].device
            like = torch.empty(weight.shape, dtype=options.get("dtype") or weight.dtype, device="meta")
            if like.is_floating_point():
                return cls(weight.matrix.to(device), like, weight.transposed)
        arguments, options = tree_map_only(cls, cls.decoded, (arguments, options))
        return operator(*arguments, **options)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor | None:
    """None leaves it to a decoded copy, through which gradients can pass."""
    if not isinstance(weight, PackedWeight) or not isinstance(weight.matrix, Parts):
        return None
    if isinstance(input, PackedWeight) or weight.transposed != transposed:
        return None
    if torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad):
        return None
    if input.device != weight.device or input.shape[-1] != weight.shape[not transposed]:
        return None  # torch has the words for these mistakes
    with _in_float32(input):
        y = weight.matrix.times(input.detach().reshape(-1, input.shape[-1]).float())
    y = y.view(*input.shape[:-1], y.shape[1]).to(input.dtype)
    return y if bias is None else y + bias


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **factors: Any) -> Tensor | None:
    return None if factors else _linear(mat1, mat2, input, transposed=True)


def _embedding(input: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> Tensor | None:
    if not isinstance(weight, PackedWeight) or not isinstance(weight.matrix, Parts):
        return None
    if weight.transposed or weight.matrix.mixes_rows or max_norm is not None:
        return None
    if (torch.is_grad_enabled() and weight.requires_grad) or input.device != weight.device or input.is_floating_point():
        return None
    with _in_float32(input):
        return weight.matrix.rows(input.flatten().long()).view(*input.shape, weight.shape[1]).to(weight.dtype)


def _matmul(input: Tensor, other: Tensor, **out: Any) -> Tensor | None:
    return None if out else _linear(input, other, transposed=True)


def _expert(weight: Tensor, index: Any) -> Tensor | None:
    if not isinstance(weight, PackedWeight) or not isinstance(weight.matrix, Stacked) or weight.requires_grad:
        return None
    if type(index) is not int and not (isinstance(index, Tensor) and not index.ndim and index.dtype == torch.long):
        return None
    like = torch.empty(weight.shape[1:], dtype=weight.dtype, device="meta")
    return PackedWeight(weight.matrix.matrices[int(index)], like, weight.transposed)


def _in_float32(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if torch.is_autocast_enabled(x.device.type) else nullcontext()


_OWN: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    functional.embedding: _embedding,
    Tensor.__getitem__: _expert,
    Tensor.numpy: lambda weight, **options: weight.decoded().numpy(**options),
    Tensor.tolist: lambda weight: weight.decoded().tolist(),
}
