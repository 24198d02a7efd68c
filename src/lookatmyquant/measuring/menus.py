"""The types that a piece may take."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from ..codes.bounds import FLOAT16, fits_float16, largest
from ..formats.pieces import Piece
from ..model.source import Source
from ..model.stack import ENTRY, Batch
from ..planning import Layout, fitting_types
from ..progress import track, warn
from ..text.builtin import builtin_windows
from .fitting import watched
from .subject import Subject

WIDE = ("BF16", "F32")  # with the range of float32
# Before a product, llama.cpp rounds the inputs too. For these types it keeps them, or a block's sum, in a float16.
NARROW_INPUTS = ("F16", "Q4_1", "Q5_1")
MOST_INPUT = FLOAT16.max / 4  # leaves room for that sum, and for other text
INPUT_LEVELS = 127  # for other block types, the float16 is the largest input over this


def menu_of(piece: Piece, layout: Layout, values: Iterable[Tensor], inputs: float = 0) -> list[str]:
    """Those that fit its rows, and whose float16s can reach the largest of its `values` and of its `inputs`."""
    types = fitting_types(next(tensor for tensor in layout.tensors if tensor.name == piece.name))
    if not all(map(fits_float16, values)):
        warn(f"{piece.name} has values too large for float16 scales, so it can only be {' or '.join(WIDE)}.")
        return list(WIDE)
    if layout.native or inputs <= MOST_INPUT:
        return types
    types = [kind for kind in types if kind not in NARROW_INPUTS]
    wide = inputs > INPUT_LEVELS * MOST_INPUT
    limit = f"can only be {' or '.join(WIDE)}" if wide else f"cannot be {' or '.join(NARROW_INPUTS)}"
    warn(f"The inputs of {piece.name} reach {inputs:.3g}, which can overflow in llama.cpp, so it {limit}.")
    return list(WIDE) if wide else types


def largest_inputs(subject: Subject) -> dict[str, float]:
    """By piece, where no calibration text is run. Huge ones come at the first token and at marks, so few will do."""
    stack, found = subject.stack, dict[str, float]()
    if subject.pieces.layout.native:
        return found
    batch = Batch(tokens := builtin_windows(subject.source.original, 1, 64, seed=0))
    for step in track(range(ENTRY, stack.head + 1), "Checking the inputs' range"):
        groups = subject.pieces.groups[step]
        held = stack.placed(stack.read(subject.source, step, tokens.unique() if step == ENTRY else slice(0, 1)))
        output, sizes = watched(stack, step, held, groups, batch, lambda _, x, routing: largest(x))
        found |= {piece.name: size for position, size in sizes.items() for piece in groups[position].pieces}
        batch = replace(output, calls=batch.calls or output.calls)
    return found


def in_blocks(source: Source, table: Piece, name: str) -> Iterable[Tensor]:
    """The values of a table or head, which is too large to read at once."""
    return (source.tensor(name, rows) for rows in table.blocks())
