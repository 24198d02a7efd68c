"""Llama's layers with a matrix on each skip connection, so that every point of the stream can have its own basis."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..codes.matmul import linear

NORMS = ("input_layernorm", "post_attention_layernorm")
SHORTCUTS = ("attn_shortcut", "mlp_shortcut")


class StreamNorm(nn.Module):
    """An RMS norm that goes on dividing by the stream's original width, however much of the stream is left."""

    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.weight, self.epsilon, self.width = _parameter(gain), _placeholder(1), len(gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.square().sum(-1, keepdim=True) / self.width + self.epsilon))


class Shortcut(nn.Module):
    """Not an nn.Linear, so that tracing does not take it for a matrix to quantize."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = _placeholder(width, width), None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


def add_shortcuts(model: Any) -> None:
    """Make places for shortcuts, epsilons and an untied head. Raises AttributeError if it is not named as Llama is."""
    body = model.base_model
    for layer in body.layers:
        for norm, shortcut in zip(NORMS, SHORTCUTS, strict=True):
            setattr(layer, norm, StreamNorm(getattr(layer, norm).weight))
            setattr(layer, shortcut, Shortcut(model.config.hidden_size))
        layer.forward = partial(_forward, layer)
    body.norm = StreamNorm(body.norm.weight)
    model.lm_head.weight = _parameter(model.lm_head.weight)
    model.config.tie_word_embeddings = False


def is_shortcut(name: str) -> bool:
    return name.endswith(tuple(f".{shortcut}.weight" for shortcut in SHORTCUTS))


def neutral(name: str, config: Any) -> Tensor | None:
    """For a shortcut or an epsilon, the value with which the model computes what it did without."""
    if name.endswith(".epsilon"):
        return torch.tensor([config.rms_norm_eps])
    return torch.eye(config.hidden_size) if is_shortcut(name) else None


def attend(layer: Any, x: Tensor, **options: Any) -> Tensor:
    return layer.attn_shortcut(x) + layer.self_attn(hidden_states=layer.input_layernorm(x), **options)[0]


def feed_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.mlp_shortcut(x) + layer.mlp(layer.post_attention_layernorm(x))


def install(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Replace parameters for good, by values of any shape."""
    for name, weight in weights.items():
        model.get_parameter(name).data = weight
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
        elif isinstance(module, nn.Embedding):
            module.embedding_dim = module.weight.shape[1]


def _forward(layer: nn.Module, x: Tensor, **options: Any) -> Tensor:
    return feed_forward(layer, attend(layer, x, **options))


def _parameter(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach(), requires_grad=False)


def _placeholder(*shape: int) -> nn.Parameter:
    """Takes no memory."""
    return _parameter(torch.zeros(()).expand(shape))
