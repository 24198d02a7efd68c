"""A native file as a transformers model whose matrices stay packed."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..codes.bounds import is_finite
from ..codes.float_formats import WIDE, WideFloat
from ..formats.native.decode import bytes_of, code_of, row_places, unpacked
from ..formats.native.header import Span, StoredNode, StoredParameter, damaged
from ..formats.native.read import NativeWeights, model_of
from ..grammar.nodes import Link, contract
from ..grammar.text import read
from ..machine.heap import release_memory
from ..machine.resources import gigabytes
from ..model.config import skeleton
from ..model.sites import is_linear
from ..model.stored import Stored
from ..progress import warn
from .cache import with_cache
from .layout import arranged, shape_of
from .matrix import Matrix, matrix_of
from .parts import Parts, Plain, Stacked, joined
from .weight import PackedWeight

MODULES = nn.Linear, nn.Embedding, Conv1D  # whose weights the kernels can stand in for

Decoded = tuple[StoredParameter, Span]


def dense_model(weights: NativeWeights, device: torch.device) -> PreTrainedModel:
    return with_cache(model_of(weights), weights.cache).to(device)


def packed_model(weights: NativeWeights, device: torch.device) -> PreTrainedModel:
    """In float32. A matrix that no kernel can run is decoded, and a warning says so."""
    modules = dict(skeleton(weights.source.config).named_modules())
    matrices, dense = dict[str, Parts | Stacked](), list[Decoded]()
    for name, parameter in weights.parameters.items():
        path, _, leaf = name.rpartition(".")
        stack = len(parameter.shape) == 3 and hasattr(modules.get(path), "has_gate")
        if stack or (leaf == "weight" and isinstance(modules.get(path), MODULES)):
            matrix, missed = _matrix(weights, name, isinstance(modules[path], nn.Embedding))
            matrices |= {name: matrix.to(device)} if matrix else {}
            dense += [(parameter, span) for span in missed if _floats(parameter, span) != WIDE["f32"]]
        else:  # such as a router, which is small
            dense += [(parameter, span) for span in parameter.parts if not _floats(parameter, span)]
    _warn_of_dense(dense)
    model = model_of(weights, but=matrices)
    packed = {
        id(blank := model.get_parameter(name)): nn.Parameter(
            PackedWeight(matrix, blank, name in weights.source.transposed), requires_grad=False
        )
        for name, matrix in matrices.items()
    }
    for module in model.modules():  # a tied head holds the table's own parameter
        module._parameters.update({key: packed[id(p)] for key, p in module._parameters.items() if id(p) in packed})
        if is_linear(module):  # Falcon's transposes its weight, which would decode it for every token
            module.__class__ = nn.Linear
    if any(isinstance(matrix, Stacked) for matrix in matrices.values()):
        model.set_experts_implementation("eager")  # the others multiply by a whole stack
    model.register_state_dict_post_hook(_decode_state)
    release_memory()
    return with_cache(model, weights.cache).to(device)


def _matrix(weights: NativeWeights, name: str, table: bool) -> tuple[Parts | Stacked | None, list[Span]]:
    """And the parts that have to be decoded. None if they all do."""
    parameter, arrays = weights.parameters[name], weights.nodes(name)
    try:
        parts = [_packed(parameter.nodes[span.nodes], arrays[span.nodes], table) for span in parameter.parts]
        missed = [span for span, part in zip(parameter.parts, parts, strict=True) if part is None]
        if len(missed) == len(parts) or parameter.parts[0].columns != parameter.shape[-1]:
            return None, parameter.parts
        every = [
            _plain(parameter.nodes[span.nodes], arrays[span.nodes]) if part is None else part
            for span, part in zip(parameter.parts, parts, strict=True)
        ]
        whole = joined(every, row_places(parameter, arrays))
    except (ValueError, IndexError) as error:
        raise damaged(weights.path, f"{name}: {error}") from error
    matrix = whole if len(parameter.shape) == 2 else whole.split(parameter.shape[0])
    return matrix, missed if matrix else parameter.parts


def _packed(nodes: Sequence[StoredNode], arrays: Sequence[Stored], table: bool) -> Matrix | None:
    if not (shape := shape_of(code := code_of(nodes[0].type), *nodes[0].shape)):
        return None
    codes = arranged(code, shape, arrays[0].shape[0], partial(bytes_of, arrays[0]))
    matrix = matrix_of(codes, _values(nodes[1:], arrays[1:]))
    return None if matrix is None or (table and matrix.mixes_rows) else matrix


def _plain(nodes: Sequence[StoredNode], arrays: Sequence[Stored]) -> Plain:
    (_, core), *outer = _values(nodes, arrays)
    return Plain(contract(core, outer).T.contiguous())


def _values(nodes: Sequence[StoredNode], arrays: Sequence[Stored]) -> list[tuple[Link, Tensor]]:
    found = [unpacked(node, bytes_of(array)) for node, array in zip(nodes, arrays, strict=True)]
    if not all(is_finite(values) for _, values in found):
        raise ValueError("it holds NaN or infinity")
    return found


def _floats(parameter: StoredParameter, span: Span) -> WideFloat | None:
    """Its type, if the part is nothing but floats."""
    core, *outer = parameter.nodes[span.nodes]
    return code if isinstance(code := code_of(core.type), WideFloat) and not outer else None


def _warn_of_dense(dense: Sequence[Decoded]) -> None:
    if kinds := Counter(read(parameter.nodes[span.nodes.start].type).name for parameter, span in dense):
        listed = ", ".join(f"{count} of type {kind}" for kind, count in kinds.items())
        size = gigabytes(sum(4 * span.rows * span.columns for _, span in dense))
        warn(f"No kernel runs some of this file's matrices ({listed}), so they are decoded and take {size} in float32.")


def _decode_state(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """A state dict holds plain tensors, so that it can be saved. Tied weights stay one tensor."""
    decoded: dict[int, Tensor] = {}
    for name, weight in state.items():
        if isinstance(weight, PackedWeight):
            if id(weight.matrix) not in decoded:
                decoded[id(weight.matrix)] = weight.decoded()
            state[name] = decoded[id(weight.matrix)]
