"""From a native parameter's bytes to its values. Damaged ones raise ValueError or IndexError."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...codes.float_formats import WideFloat
from ...codes.levels import Levels
from ...codes.trellis import Trellis
from ...grammar.nodes import IN, OUT, Link, contract
from ...grammar.text import read
from ...grammar.word import Word
from ...model.stored import Stored
from .header import StoredNode, StoredParameter


@lru_cache(maxsize=64)
def code_of(text: str) -> Any:
    type = read(text)
    if not isinstance(type, Word) or type.kind != "type":
        raise ValueError(f"{text} is not a type")
    return type.value


def bytes_of(array: Stored, part: slice = slice(None)) -> np.ndarray:
    start, stop, _ = part.indices(array.shape[0])
    return replace(array, offset=array.offset + start, shape=(1, stop - start)).read()[0].numpy()


def unpacked(node: StoredNode, array: np.ndarray) -> tuple[Link, Tensor]:
    values = code_of(node.type).unpack(array, *node.shape)
    if values.shape != node.shape:
        raise ValueError(f"{node.type} cannot hold its shape")
    return Link(node.role, node.axis, node.group), values


def decoded(parameter: StoredParameter, arrays: Iterable[np.ndarray]) -> Tensor:
    """Of a parameter in one part, from the bytes of each node."""
    return _contracted(parameter.nodes, arrays).reshape(parameter.shape)


def row_places(parameter: StoredParameter, arrays: Sequence[Stored]) -> Tensor:
    """Where each row is among the parts' rows, when those are put one after another."""
    if parameter.nodes[-1].role != "rows":
        return torch.arange(sum(part.rows for part in parameter.parts))
    return unpacked(parameter.nodes[-1], bytes_of(arrays[-1]))[1][0].argsort(stable=True).argsort()


def decoded_rows(parameter: StoredParameter, arrays: Sequence[Stored], rows: Tensor) -> Tensor:
    """[rows, columns], for these of its first axis. A stack of experts gives each one's rows in turn."""
    places = row_places(parameter, arrays).view(parameter.shape[0] if parameter.shape else 1, -1)[rows].flatten()
    values, start = torch.empty(len(places), parameter.parts[0].columns), 0
    for part in parameter.parts:
        inside = ((places >= start) & (places < start + part.rows)).nonzero()[:, 0]
        if len(inside):
            found = _some_rows(parameter.nodes[part.nodes], arrays[part.nodes], places[inside] - start)
            if len(inside) == len(places):
                return found
            values[inside] = found
        start += part.rows
    return values


def _some_rows(nodes: Sequence[StoredNode], arrays: Sequence[Stored], rows: Tensor) -> Tensor:
    """Where rows are coded apart, or in bands, only those that are wanted are read."""
    (core, *outer), (columns, count) = nodes, nodes[0].shape
    code = code_of(core.type)
    band = code.tile_height(columns, count) if isinstance(code, Trellis) else 1
    whole_bytes = isinstance(code, WideFloat) or (isinstance(code, Trellis | Levels) and columns % 8 == 0)
    apart = whole_bytes and all(node.axis == IN or node.role in ("zero", "scale") for node in outer)
    if not apart or arrays[0].shape[0] % (count // band):
        return _contracted(nodes, map(bytes_of, arrays))[rows]
    bands, places = (rows // band).unique(return_inverse=True)
    data = replace(arrays[0], shape=(count // band, arrays[0].shape[0] * band // count)).read(bands)
    code = replace(code, height=band) if isinstance(code, Trellis) else code
    inner, places = code.unpack(data.numpy().ravel(), columns, band * len(bands)), places * band + rows % band
    around = (unpacked(node, bytes_of(array)) for node, array in zip(outer, arrays[1:], strict=True))
    some = ((link, x[:, rows] if link.role in ("zero", "scale") and x.shape[OUT] > 1 else x) for link, x in around)
    return contract(inner if places.equal(torch.arange(inner.shape[OUT])) else inner.T[places].T, some).T


def _contracted(nodes: Sequence[StoredNode], arrays: Iterable[np.ndarray]) -> Tensor:
    core, *outer = (unpacked(node, array) for node, array in zip(nodes, arrays, strict=True))
    return contract(core[1], outer).T
