"""Lossy verbs. All error comes from these."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field

from ..errors import InputError
from .exact import Size, changed_stream, stream_in_focus
from .grid import by_group
from .network import Matrix, Network
from .nodes import IN, OUT, Link, by_column, node_of
from .rounding import restricted
from .types import floats
from .word import Type, verb

Fraction = Annotated[float, Field(gt=0, le=1)]
EPSILON = "epsilon"  # the index of a norm's epsilon, which is a node of one number


@verb("lossy")
def restrict(network: Network, type: Type) -> Network:
    """Replace the core by the nearest values of a type. With data, errors are weighed by each input's energy."""
    if type.name == "hadamard" or type == floats("e8m0"):
        raise InputError(f"{type} cannot hold weights. Choose another type, such as integers(4).")
    if network.stream:
        raise InputError("restrict cannot run inside each('point', ...). Put it afterwards.")

    def rounded(matrix: Matrix) -> Matrix:
        inputs = network.needed_inputs(matrix, "sweep") if network.sweep else network.inputs(matrix)
        return restricted(matrix, type, inputs, network.sweep)

    return network.mapped(rounded)


@verb("lossy")
def truncate(
    network: Network,
    index: Literal["rank", "stream"],
    size: Size | None = None,
    keep: Fraction | None = None,
    multiple: Size = 1,
) -> Network:
    """Keep an index's first `size` entries, or the share `keep` of them, rounded down to a `multiple`."""
    if (size is None) == (keep is None):
        raise InputError("truncate needs one of size and keep.")

    def kept(length: int) -> slice:
        count = min(size or int(length * (keep or 1) + 1e-9), length) // multiple * multiple
        if not count:
            raise InputError(f"truncate would leave nothing of the {length} entries of {index!r}. Keep more.")
        return slice(count)

    def lower_rank(matrix: Matrix) -> Matrix:
        core = matrix.bare("truncate")
        if not matrix.outer or matrix.outer[0].link.role != "basis":
            raise InputError("truncate('rank', ...) must follow factor() or a rotation onto 'principal'.")
        basis, *rest = matrix.outer
        axis, part = basis.link.axis, kept(basis.shape[1])
        basis = node_of(basis.values()[:, part], basis.type, Link("basis", axis))
        matrix = replace(matrix, core=core[part] if axis == IN else core[:, part], outer=(basis, *rest))
        seen = {data: x.through(lambda x: x[part], True) for data, x in matrix.seen.items()}
        return replace(matrix, seen=seen) if axis == IN else matrix

    if index == "rank":
        return network.mapped(lower_rank)
    if not stream_in_focus(network, "truncate"):
        return network
    [(name, gain)] = ((name, matrix) for name, matrix in network.matrices.items() if matrix.gain)
    part = kept(gain.values.shape[OUT])
    return changed_stream(network, lambda x: x[part]).updated({name: replace(gain, core=gain.values[:, part])})


@verb("lossy")
def clip(network: Network, limit: Fraction = 0.9) -> Network:
    """Hold each group's weights within this share of its largest magnitude."""

    def clipped(matrix: Matrix) -> Matrix:
        values = matrix.bare("clip")
        group = matrix.group or len(values)
        most = by_column(by_group(values.abs(), group, torch.amax) * limit, group, len(values))
        return replace(matrix, core=values.clamp(-most, most))

    return network.mapped(clipped)


@verb("lossy")
def centre(network: Network) -> Network:
    """Subtract the mean over the index "out", so that every output sums to zero."""
    return network.mapped(lambda matrix: replace(matrix, core=matrix.values - matrix.values.mean(OUT, keepdim=True)))


@verb("lossy")
def epsilon(network: Network, value: Annotated[float, Field(ge=1e-12, le=1)]) -> Network:
    """Set what the norm at a point of the stream adds under its root."""
    if not stream_in_focus(network, "epsilon"):
        return network
    [name] = network.writers(EPSILON)
    return network.updated({name: replace(network.matrices[name], core=torch.full((1, 1), value))})


@verb("lossy")
def refit(network: Network) -> Network:
    """Move the weights so that, from the changed model's inputs, they best give the original's outputs."""

    def moved(matrix: Matrix) -> Matrix:
        inputs = network.needed_inputs(matrix, "refit")
        cross = inputs.cross(matrix.values)
        return matrix if cross is None else replace(matrix, core=matrix.values + inputs.curvature.solve(cross).T)

    return network.mapped(moved)
