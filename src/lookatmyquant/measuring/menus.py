"""The types that a piece may take."""

from collections.abc import Iterable

from torch import Tensor

from ..codes.bounds import fits_float16
from ..formats.pieces import Piece
from ..model.source import Source
from ..planning import Layout, fitting_types


def menu_of(piece: Piece, layout: Layout, values: Iterable[Tensor]) -> list[str]:
    """Those that fit its rows, and whose float16 scales can reach the largest of its `values`."""
    types = fitting_types(next(tensor for tensor in layout.tensors if tensor.name == piece.name))
    return types if all(map(fits_float16, values)) else [kind for kind in types if kind in ("BF16", "F32")]


def in_blocks(source: Source, table: Piece, name: str) -> Iterable[Tensor]:
    """The values of a table or head, which is too large to read at once."""
    return (source.tensor(name, rows) for rows in table.blocks())
