"""Exact verbs: they change how the network is written, and keep its output."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from ..codes.hadamard import Signs, mixed
from ..codes.matmul import product
from ..errors import InputError
from .grid import By, Rule, Stored
from .inputs import Change
from .network import STREAM, Matrix, Network
from .nodes import IN, OUT, Link, Node, node_of
from .types import floats
from .word import Word, of_kind, verb

Size = Annotated[int, Field(ge=1, le=2**24)]
Power = Annotated[float, Field(ge=-2, le=2)]
Basis = Annotated[Word, of_kind("type", "hadamard()")]

LEAST_RESCALE = 1e-4


@verb("exact")
def split(network: Network, size: Size | None) -> Network:
    """in → (group, place), with `size` places, or fewer in the last group. None makes each row one group."""

    def regrouped(matrix: Matrix) -> Matrix:
        if matrix.rule:
            raise InputError("split cannot follow scale. Put split first.")
        return replace(matrix, core=matrix.values, group=size)

    return network.mapped(regrouped)


@verb("exact")
def scale(network: Network, by: By, per: Literal["group", "matrix"] = "group", stored: Stored = "f32") -> Network:
    """W = scale·(core − zero). Only "range" and "span" have a zero point."""

    def ruled(matrix: Matrix) -> Matrix:
        if matrix.rule:
            raise InputError("The matrix already has a scale. Remove one of the two.")
        return replace(matrix, core=matrix.values, rule=Rule(by, per == "matrix", stored, late=bool(network.sweep)))

    return network.mapped(ruled)


@verb("exact")
def offset(network: Network) -> Network:
    """W = core + the mean of its rows, in float16."""

    def centred(matrix: Matrix) -> Matrix:
        core = matrix.bare("offset")
        node = node_of(-core.mean(OUT, keepdim=True), floats("f16"), Link("zero"))
        return replace(matrix, core=core + node.values(), outer=(node, *matrix.outer))

    return network.mapped(centred)


@verb("exact")
def rescale(network: Network, power: Power = 0.5) -> Network:
    """W = (W·S)·S⁻¹, where S is each input's mean magnitude to this power, centred on 1."""

    def change(stage: list[Matrix]) -> tuple[Node, Change, Change]:
        s = network.needed_inputs(stage[0], "rescale").sums.magnitude.pow(power)[:, None]
        s = s.clamp(LEAST_RESCALE, LEAST_RESCALE**-2)
        s = s / (s.max() * s.min()).sqrt()
        return node_of(1 / s, floats("f32"), Link("scale")), lambda w: w * s, lambda x: x / s

    return _changed_inputs(network, "rescale", change)


@verb("exact")
def rotate(network: Network, index: Literal["in", "out", "stream"], onto: Literal["principal"] | Basis) -> Network:
    """W = (W·Q)·Qᵀ on one index. Q is hadamard(), or the principal axes of what passes there, largest first."""
    if isinstance(onto, Word) and not isinstance(onto.value, Signs):
        raise InputError(f"rotate cannot go onto {onto}. Give hadamard() or 'principal'.")
    if index == STREAM:
        return _rotated_stream(network, onto)
    if index == "out":
        return network.mapped(partial(_rotated_rows, onto)) if isinstance(onto, Word) else factor()(network)

    def change(stage: list[Matrix]) -> tuple[Node, Change, Change]:
        if isinstance(onto, Word):
            node, turn = _hadamard(onto, len(stage[0].values), IN)
        else:
            inputs = network.inputs(stage[0])
            weights = torch.hstack([matrix.values for matrix in stage])
            axes = _principal(inputs.sums.h if inputs else product(weights, weights.T))
            node, turn = node_of(axes, floats(stage[0].floats), Link("basis", IN)), partial(product, axes.T)
        return node, turn, turn

    return _changed_inputs(network, "rotate", change)


@verb("exact")
def factor(network: Network) -> Network:
    """W = U·(Uᵀ·W), joined by a new index, rank. U is the principal axes of W's outputs, or with no data, of W."""

    def factored(matrix: Matrix) -> Matrix:
        # W = span·R, so that the eigenproblem has the size of the rank and not of the rows.
        span, r = torch.linalg.qr(matrix.bare("factor").T.double())
        inputs = network.inputs(matrix)
        u = product(span.float(), _principal((r @ inputs.sums.h.double() if inputs else r) @ r.T))
        node = node_of(u, floats(matrix.floats), Link("basis", OUT))
        return replace(matrix, core=product(matrix.values, u), outer=(node, *matrix.outer))

    return network.mapped(factored)


@verb("exact")
def fold(network: Network, node: Literal["scale", "gain"]) -> Network:
    """Merge a diagonal into its neighbours: a `rescale` into what feeds it, or a norm's gain into what reads it."""
    indices = dict.fromkeys(network.matrices[name].indices[IN] for name in network.focus)
    if node == "gain":
        gains = {m.indices[OUT]: name for name, m in network.matrices.items() if m.gain and m.indices[OUT] in indices}
        if network.focus and not gains:
            raise InputError("fold('gain') needs matrices that read a norm with a gain and no bias.")
    for index in gains if node == "gain" else indices:
        if network.all_or_none(_stage(network, index), "fold"):
            network = _folded_gain(network, index, gains[index]) if node == "gain" else _folded_scale(network, index)
    return network


def _folded_scale(network: Network, index: str) -> Network:
    readers = {name: network.matrices[name] for name in network.readers(index)}
    node, *others = {matrix.along(IN)[-1] if matrix.along(IN) else None for matrix in readers.values()}
    if others or node is None or node.link != Link("scale") or node.shape[OUT] != 1:
        raise InputError("fold('scale') needs a rescale, before any other change of the index 'in'.")
    if not network.writers(index):
        raise InputError(f"{', '.join(readers)} has no neighbour to fold into. Use each('joint', ...) to skip it.")
    changed = {name: replace(m, outer=tuple(n for n in m.outer if n is not node)) for name, m in readers.items()}
    for name in network.writers(index):
        writer = network.matrices[name]
        changed[name] = replace(writer, core=_untouched(writer, OUT, name) * node.values().T)
    return network.updated(changed)


def _folded_gain(network: Network, index: str, name: str) -> Network:
    gain = network.matrices[name].values.T  # [columns, 1]
    inverse = (1 / gain).nan_to_num(posinf=0, neginf=0)  # where the gain is zero, so are the input and the new weights
    changed = {name: replace(network.matrices[name], core=torch.ones_like(gain.T))}
    stage = {reader: network.matrices[reader] for reader in _stage(network, index)}
    seen = {data: x.through(lambda x: x * inverse, True) for data, x in next(iter(stage.values())).seen.items()}
    changed |= {n: replace(matrix, core=_untouched(matrix, IN, n) * gain, seen=seen) for n, matrix in stage.items()}
    return network.updated(changed)


def _untouched(matrix: Matrix, axis: int, name: str) -> Tensor:
    if matrix.along(axis) or isinstance(matrix.core, Node):
        raise InputError(f"fold cannot reach {name}, which has already been rewritten. Fold earlier.")
    return matrix.values


def _stage(network: Network, index: str) -> list[str]:
    """The readers of an index, but for a skip connection, which reads the stream before the norm."""
    return [name for name in network.readers(index) if name != network.skip]


def stream_in_focus(network: Network, word: str) -> bool:
    """Words on the stream change all that meets there, and do so if its readers are in focus."""
    if not network.stream:
        raise InputError(f"{word} on the stream needs a whole model, and belongs inside each('point', ...).")
    return network.all_or_none(_stage(network, STREAM), word)


def changed_stream(network: Network, change: Change) -> Network:
    """`change` applied to the stream's index in every node that has it. Gains are left to the caller."""
    changed = {}
    for name, matrix in network.matrices.items():
        if STREAM in matrix.indices and not matrix.gain:
            axis = matrix.indices.index(STREAM)
            changed[name] = replace(matrix, core=change(matrix.values.transpose(0, axis)).transpose(0, axis))
    return network.updated(changed)


def _rotated_stream(network: Network, onto: str | Word) -> Network:
    if not stream_in_focus(network, "rotate"):
        return network
    [gain] = (matrix.values for matrix in network.matrices.values() if matrix.gain)
    if (gain != 1).any():
        raise InputError("A rotation of the stream cannot pass through a norm's gain. Put fold('gain') before it.")
    if isinstance(onto, Word):
        return changed_stream(network, _hadamard(onto, gain.shape[OUT], IN)[1])
    if network.data != "changed" or not network.stream:
        raise InputError("The stream's axes come from the model as changed so far. Put fit_to('changed') first.")
    return changed_stream(network, partial(product, _principal(network.stream(network)).T))


def _rotated_rows(onto: Word, matrix: Matrix) -> Matrix:
    rows = matrix.bare("rotate").T
    node, turn = _hadamard(onto, len(rows), OUT)
    return replace(matrix, core=turn(rows).T, outer=(node, *matrix.outer))


def _changed_inputs(
    network: Network, word: str, choose: Callable[[list[Matrix]], tuple[Node, Change, Change]]
) -> Network:
    """For each stage, `choose` gives a node to split out, and how that changes the weights and the inputs."""
    for names in network.stages():
        stage = [network.matrices[name] for name in names]
        node, weights, inputs = choose(stage)
        basis = node.type if node.link.role == "hadamard" else None
        seen = {data: x.through(inputs, node.link.role == "scale", basis) for data, x in stage[0].seen.items()}
        changed = [replace(m, core=weights(m.bare(word)), outer=(node, *m.outer), seen=seen) for m in stage]
        network = network.updated(dict(zip(names, changed, strict=True)))
    return network


def _hadamard(type: Word, width: int, axis: int) -> tuple[Node, Change]:
    signs = type.value.drawn(width, axis)
    return node_of(signs, type, Link("hadamard", axis)), lambda x: mixed(x * signs)


def _principal(covariance: Tensor) -> Tensor:
    """Eigenvectors as columns, largest first."""
    return torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).float()
