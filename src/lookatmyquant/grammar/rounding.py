"""Restricting one matrix to a type: in order, on a grid, and with error feedback, as far as each was asked for."""

from dataclasses import replace

import torch
from torch import Tensor

from ..codes.base import Code, Fields, Metric, Scalable
from ..codes.codebook import RUN
from ..codes.float_formats import WideFloat
from ..codes.levels import Levels
from ..codes.packing import GgmlBlocks
from ..codes.reordered import Reordered
from ..codes.sparse import Sparse
from ..codes.vectors import VectorCode
from ..errors import InputError
from .descent import descend, diagonal_of
from .grid import Grid
from .inputs import Inputs
from .network import Feedback, Matrix
from .nodes import Link, Node, Product, node_of
from .sweep import Targets, sweep, unsorted
from .triangular import Factor
from .types import floats, integers
from .word import Word


def restricted(matrix: Matrix, type: Word, inputs: Inputs | None, feedback: Feedback | None) -> Matrix:
    weights = whole = matrix.values
    if isinstance(type.value, Sparse) and type["stored"] is None:
        type = type.changed(stored=matrix.floats)
    _check(matrix, type)
    order, metric = _metric(matrix, type, inputs, feedback)
    if inputs and feedback and feedback.drop_unused:
        weights = _without_unused(weights, inputs.curvature.h.diagonal())
    wanted = weights
    if order is not None:
        weights = weights.contiguous().index_select(0, order.to(weights.device))
    # GPTQ's authors fit a grid for a whole row before they drop anything, and one for a group afterwards.
    grid = Grid(matrix.rule, type, weights if matrix.group else whole, matrix.group) if matrix.rule else None
    span, keep = feedback.span if feedback else 0, matrix.keep or ()
    fields = _settled(weights, type, grid, metric, span, _inner_order(type.value, order, keep))
    nodes = [Node(Link("codes"), type, (weights.shape[0], weights.shape[1]), fields), *(grid.nodes() if grid else [])]
    if order is not None:
        nodes = _put_back(nodes, order, keep)
    if inputs and isinstance(metric, Factor) and isinstance(type.value, GgmlBlocks):
        _descend(nodes, type.value, wanted, inputs.curvature.h, metric, order)
    return replace(matrix, core=nodes[0], outer=(*nodes[1:], *matrix.outer), group=None, rule=None, keep=None)


def finished(matrix: Matrix) -> Product:
    """What would be stored if the program ended here."""
    if not isinstance(matrix.core, Node):
        matrix = restricted(replace(matrix, keep=None), floats(matrix.floats), None, None)
    assert isinstance(matrix.core, Node)
    return Product((matrix.core, *matrix.outer))


def _without_unused(weights: Tensor, energy: Tensor) -> Tensor:
    """If every input is zero, the data say nothing about which columns matter, so all are kept."""
    return weights.masked_fill(energy[:, None] == 0, 0) if energy.any() and not energy.all() else weights


def _check(matrix: Matrix, type: Word) -> None:
    code, columns = type.value, len(matrix.values)
    if matrix.rule and not isinstance(code, Scalable):
        raise InputError(f"{type.name} takes no scale. Remove the scale before it.")
    if not matrix.rule and isinstance(code, Scalable) and not isinstance(code, WideFloat):
        raise InputError(f"{type} needs a scale. Put one before restrict, such as scale('range') or scale('rms').")
    if columns % code.block:
        raise InputError(f"{type} needs a multiple of {code.block} columns, not {columns}. Choose another type.")


def _metric(
    matrix: Matrix, type: Word, inputs: Inputs | None, feedback: Feedback | None
) -> tuple[Tensor | None, Factor | Metric | None]:
    if inputs is None:
        if matrix.keep is not None:
            raise InputError("order needs data until the matrix is restricted. Remove the fit_to('weights') after it.")
        return None, None
    if feedback:
        try:
            return inputs.factor(matrix.keep, feedback.damping)
        except torch.linalg.LinAlgError:
            raise InputError("H is singular. Raise the sweep's damping, or give more varied inputs.") from None
    order = inputs.order(matrix.keep)
    if not isinstance(type.value, Sparse | GgmlBlocks):  # the others have one nearest value, whatever a column weighs
        return order, None
    cost = inputs.curvature.h.diagonal()
    return order, Metric(torch.empty(0, 0), cost if order is None else cost[order])


def _inner_order(code: Code, order: Tensor | None, keep: tuple[int, ...]) -> Tensor | None:
    """A grid's points cannot be shuffled, so where no order is stored, each run is settled in its own order."""
    if order is None or not isinstance(code, GgmlBlocks) or not isinstance(code.code, VectorCode):
        return None
    if not _together({code.block, code.code.group}, keep, len(order)):
        return None
    return order.view(-1, min(run for run in keep if run % RUN == 0)).argsort(dim=1)


def _settled(
    weights: Tensor, type: Word, grid: Grid | None, metric: Factor | Metric | None, span: int, inner: Tensor | None
) -> Fields:
    code = type.value

    def code_of(some: slice, _: Targets | None = None) -> Code:
        if inner is None:
            return code
        return Reordered(code, inner[some.start // inner.shape[1] : some.stop // inner.shape[1]])

    if not isinstance(metric, Factor):
        return (grid.code if grid else code_of)(slice(0, len(weights))).settle(weights.cpu(), metric)
    span += -span % code.block
    if grid and grid.span(span) % code.block:
        raise InputError(f"To sweep {type}, groups must be a multiple of {code.block} columns, not {grid.group}.")
    return sweep(weights, metric, grid.reached, grid.span(span)) if grid else sweep(weights, metric, code_of, span)


def _together(runs: set[int], keep: tuple[int, ...], columns: int) -> bool:
    return all(run in keep and columns % run == 0 for run in runs - {1, columns})


def _put_back(nodes: list[Node], order: Tensor, keep: tuple[int, ...]) -> list[Node]:
    """Nodes in the columns' own order if nothing that they share was split up; otherwise the order is stored too."""
    code, columns = nodes[0].code, len(order)
    runs = {code.block, *(node.link.group for node in nodes)}
    if isinstance(code, GgmlBlocks):
        runs.add(code.code.group)
    movable = isinstance(code, Levels | WideFloat | Sparse | GgmlBlocks)  # others code a run of columns as one
    if movable and _together(runs, keep, columns):
        return [replace(node, fields=unsorted(node.fields, order)) for node in nodes]
    bits = max(1, (columns - 1).bit_length())
    return [*nodes, node_of(order[:, None].float() - 2 ** (bits - 1), integers(bits), Link("order"))]


def _descend(
    nodes: list[Node], blocks: GgmlBlocks, weights: Tensor, h: Tensor, swept: Factor, order: Tensor | None
) -> None:
    """Improve the codes under the H that they were swept with, in whichever order they are stored."""
    if not blocks.descents:
        return
    diagonal = diagonal_of(swept)
    if order is not None and nodes[-1].link.role == "order":
        weights, h = weights[order], h[order[:, None], order]
    elif order is not None:
        diagonal = diagonal[order.argsort()]
    descend(nodes[0].fields, blocks.code, weights, h, diagonal, blocks.descents)
