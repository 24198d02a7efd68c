"""The places where a model multiplies by a matrix or looks a token up, made alike so that each can be watched."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from ..codes.matmul import linear

NAME = "lookatmyquant"
WIDENED_ROWS = 4096  # of a head that is held in 16 bits while the model runs in 32


class Routing(NamedTuple):
    """Where each row of an expert stack's input came from. The rows are in order of expert."""

    counts: list[int]  # by expert
    tokens: Tensor  # [rows]
    shares: Tensor  # [rows]: of its token's squared routing weights


class Experts(nn.Module):
    """One stack of experts' matrices, which transformers keeps as a bare parameter of `owner`."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        self.owner, self.name, self.transposed = weakref.ref(owner), name, bool(owner.is_transposed)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        owner: Any = self.owner()
        weights = getattr(owner, self.name).mT if self.transposed else getattr(owner, self.name)
        biases = getattr(owner, f"{self.name}_bias") if owner.has_bias else [None] * len(weights)
        parts = zip(x.split(routing.counts), weights, biases, strict=True)
        return torch.cat([linear(rows, weight, bias) for rows, weight, bias in parts if len(rows)])


class Lookup(nn.Identity):
    """The rows that a table's tokens select pass through this."""


def is_linear(module: nn.Module) -> bool:
    """Falcon's own class does only what nn.Linear does. Other subclasses, such as routers, do more."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def install_sites(model: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Route every product and lookup through this file. Returns them by the name of their weight."""
    sites: dict[str, nn.Module] = {}
    for path, module in list(model.named_modules()):
        own = weakref.ref(module)  # a cycle would keep the model in memory until the collector happened to run
        if is_linear(module) or type(module) is Conv1D:
            module.forward = partial(_product, own)
            sites[f"{path}.weight"] = module
        elif isinstance(module, nn.Embedding) and (module is model.get_input_embeddings() or "embed_tokens" in path):
            sites[f"{path}.weight"] = module.lookup = Lookup()
            module.register_buffer("tokens", None, persistent=False)
            vars(module).update(forward=partial(_look_up, own, dtype), padding_idx=None)
        elif hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
            names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
            module.stacks = [Experts(module, name) for name in names]
            sites |= {f"{path}.{stack.name}": stack for stack in module.stacks}
            module.config._experts_implementation = NAME
    return sites


def _product(own: Any, x: Tensor) -> Tensor:
    module = own()
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if weight.dtype == x.dtype:
        return linear(x, weight, module.bias)
    y = _Widened.apply(x, weight)
    return y if module.bias is None else y + module.bias


class _Widened(torch.autograd.Function):
    """A product that holds only a few rows of the weight in the type of x."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.parts = weight.split(WIDENED_ROWS)
        return torch.cat([linear(x, part.to(x.dtype)) for part in context.parts], -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, None]:
        pairs = zip(gradients[0].split(WIDENED_ROWS, -1), context.parts, strict=True)
        return sum(linear(g, part.to(g.dtype).T) for g, part in pairs), None


def _look_up(own: Any, dtype: torch.dtype, ids: Tensor) -> Tensor:
    """The table may hold only the rows of `module.tokens`. The model's own code goes on to scale what is found."""
    module = own()
    table, places = module.weight, ids.flatten()
    rows = table[places if module.tokens is None else torch.searchsorted(module.tokens, places)].to(dtype)
    module._parameters["weight"] = module.lookup(rows.requires_grad_(torch.is_grad_enabled()))
    try:
        return type(module).forward(module, torch.arange(len(rows), device=ids.device).view_as(ids))
    finally:
        module._parameters["weight"] = table


def _experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are [tokens, experts a token]."""
    experts, order = chosen.flatten().sort(stable=True)
    squares = weights.detach().float().square()
    shares = (squares / squares.sum(1, keepdim=True)).nan_to_num().flatten()[order]
    counts = experts.bincount(minlength=len(module.down_proj)).tolist()
    routing, (up, down) = Routing(counts, order // chosen.shape[1], shares), module.stacks
    # Repeating first makes the backward pass a sum in a fixed order.
    y = up(x.repeat_interleave(chosen.shape[1], 0)[order], routing)
    y = down(module._apply_gate(y) if module.has_gate else module.act_fn(y), routing)
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y, experts)
    return (y[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)


ExpertsInterface.register(NAME, _experts)
