"""A native file as a transformers model whose matrices stay packed."""

import logging
import math
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..codes.bounds import is_finite
from ..codes.float_formats import WIDE
from ..formats.native import NativeWeights, model_of
from ..formats.native_decode import bytes_of, code_of, unpacked
from ..formats.native_header import damaged, entry
from ..grammar.text import read
from ..machine.heap import release_memory
from ..machine.resources import gigabytes
from ..model.config import skeleton
from .layout import arranged, shape_of
from .matrix import Matrix, matrix_of
from .weight import PackedWeight

MODULES = nn.Linear, nn.Embedding, Conv1D  # whose weights the kernels can stand in for


def packed_model(weights: NativeWeights, device: torch.device) -> PreTrainedModel:
    """In float32. A matrix that no kernel can run is decoded, and a warning says so."""
    modules = {f"{path}.weight": module for path, module in skeleton(weights.source.config).named_modules()}
    matrices = {}
    for name in weights.parameters:
        matrix = _matrix(weights, name) if isinstance(modules.get(name), MODULES) else None
        if matrix and not (isinstance(modules[name], nn.Embedding) and matrix.mixes_rows):
            matrices[name] = matrix.to(device)
    _warn_of_dense(weights, [name for name in weights.parameters if name not in matrices])
    model = model_of(weights, but=matrices)
    packed = {
        id(blank := model.get_parameter(name)): nn.Parameter(
            PackedWeight(matrix, blank, name in weights.source.transposed), requires_grad=False
        )
        for name, matrix in matrices.items()
    }
    for module in model.modules():  # a tied head holds the table's own parameter
        module._parameters.update({key: packed[id(p)] for key, p in module._parameters.items() if id(p) in packed})
    model.register_state_dict_post_hook(_decode_state)
    release_memory()
    return model.to(device)


def _matrix(weights: NativeWeights, name: str) -> Matrix | None:
    core, *outer = weights.parameters[name].nodes
    code, array = code_of(core.type), weights.arrays[entry(name, 0)]
    try:
        if weights.parameters[name].parts[0].nodes.stop <= len(outer) or not (shape := shape_of(code, *core.shape)):
            return None
        nodes = [unpacked(node, bytes_of(weights.arrays[entry(name, i)])) for i, node in enumerate(outer, 1)]
        if not all(is_finite(values) for _, values in nodes):
            raise ValueError("it holds NaN or infinity")
        return matrix_of(arranged(code, shape, array.shape[0], partial(bytes_of, array)), nodes)
    except (ValueError, IndexError) as error:
        raise damaged(weights.path, f"{name}: {error}") from error


def _warn_of_dense(weights: NativeWeights, names: list[str]) -> None:
    """Of the matrices among `names` that take more room than they do in the file."""
    kinds: Counter[str] = Counter()
    size = 0
    for name in names:
        parameter = weights.parameters[name]
        plain = len(parameter.nodes) == 1 and code_of(parameter.nodes[0].type) == WIDE["f32"]
        if len(parameter.shape) == 2 and not plain:
            kinds[read(parameter.nodes[0].type).name] += 1
            size += 4 * math.prod(parameter.shape)
    if kinds:
        listed = ", ".join(f"{count} of type {kind}" for kind, count in kinds.items())
        message = "No kernel runs some of this file's matrices (%s), so they are decoded and take %s in float32."
        logging.getLogger("lookatmyquant").warning(message, listed, gigabytes(size))


def _decode_state(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """A state dict holds plain tensors, so that it can be saved. Tied weights stay one tensor."""
    decoded: dict[int, Tensor] = {}
    for name, weight in state.items():
        if isinstance(weight, PackedWeight):
            if id(weight.matrix) not in decoded:
                decoded[id(weight.matrix)] = weight.decoded()
            state[name] = decoded[id(weight.matrix)]
