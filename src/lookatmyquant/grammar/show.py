"""A network as text: each matrix's nodes, their indices, their types and their bits."""

from collections.abc import Iterator

from .network import Matrix, Network
from .nodes import IN, OUT, Node
from .rounding import finished


def describe(network: Network, before: Network | None = None) -> str:
    """Every matrix, or those that differ from `before`, then the total. Bits are what would be stored as it stands."""
    lines, bits, weights = [], 0, 0
    for name, matrix in network.matrices.items():
        nodes = finished(matrix).nodes
        size, count = 8 * sum(node.bytes for node in nodes), matrix.contracted().numel()
        bits, weights = bits + size, weights + count
        if before is None or matrix is not before.matrices[name]:
            ordered = ", to be settled by importance" * (matrix.keep is not None)
            lines.append(f"  {name.removesuffix('.weight')}: {size / count:.2f} bits a weight{ordered}")
            for node, indices in _named(nodes, matrix):
                label = "gain" if matrix.gain else node.link.role
                lines.append(f"    {label}[{', '.join(indices)}]  {node.type}  {8 * node.bytes:,} bits")
    return "\n".join([*lines, f"  in all: {bits:,} bits, {bits / weights:.2f} a weight"] if lines else [])


def _named(nodes: tuple[Node, ...], matrix: Matrix) -> Iterator[tuple[Node, list[str]]]:
    """The nodes from the outside in, each with its indices and their lengths, rows first."""
    names = [".".join(name.split(".")[-2:]) for name in matrix.indices]
    group = matrix.group or max((node.link.group for node in nodes if node.shape[IN] > 1), default=1)
    for node in reversed(nodes):
        role, axis, (columns, rows) = node.link.role, node.link.axis, node.shape
        if role in ("basis", "hadamard", "order"):
            outer, names[axis] = names[axis], "rank" if role == "basis" else names[axis] + "′"
            yield node, [f"{outer} {columns}", f"{names[axis]} {rows if role == 'basis' else columns}"]
            continue
        across = f"{'group' if node.link.group > 1 else names[IN]} {columns}"
        if role == "codes" and 1 < group < columns:
            across = f"{names[IN]} = group {-(-columns // group)} × place {group}"
        yield node, [f"{names[OUT]} {rows}"] * (rows > 1) + [across] * (columns > 1)
