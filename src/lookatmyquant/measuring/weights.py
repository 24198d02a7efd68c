"""Ranking options from the weights alone, for `--calibration none`. The figures are not KL."""

import torch

from ..effort import Settings
from ..model.checkpoint import HEAD
from ..planning.menus import is_program
from ..progress import track
from .menus import in_blocks, largest_inputs, menu_of
from .subject import Subject
from .trials import Damages, centred, error_of

# The same relative error costs about this many times more, for each layer of the model, than in one layer's matrix.
HEAD_COST = 2.0
LOOKUP_COST = 0.4
SPAN = 256  # the longest block


def by_weights(subject: Subject, settings: Settings) -> Damages:
    source, stack, pieces = subject.source, subject.stack, subject.pieces
    damages, tables, inputs = {}, {table.name for table in pieces.tables}, largest_inputs(subject)
    for piece in track(pieces.all, "Measuring the weights"):
        head = piece.weight == stack.head_weight
        name = HEAD if head else piece.weight
        if head or piece.name in tables:
            menu = menu_of(piece, pieces.layout, in_blocks(source, piece, name), inputs.get(piece.name, 0))
            rows = source.tensor(name, _spaced(piece.rows, settings.sample_rows))
        else:
            menu = menu_of(piece, pieces.layout, [weight := source.tensor(name)], inputs.get(piece.name, 0))
            matrices = piece.matrix(weight)[..., piece.rows, :]
            rows, whole = _spaced(matrices.flatten(0, -2), settings.sample_rows), matrices[(0,) * (matrices.ndim - 2)]
        rows = _narrowed(centred(piece, piece.ordered(rows))).double()
        cost = stack.head * (HEAD_COST * head + LOOKUP_COST * (piece.name in tables)) or 1
        if piece.bucket or piece.experts is not None:  # no text says which are used most
            cost *= len(piece.rows if piece.experts is None else piece.experts) / source.shapes[piece.parameter][0]
        tried = {program: whole.double() if is_program(program) else rows for program in menu}  # a user's may mix rows
        damages[piece.name] = {program: cost * _relative(x, program, settings) for program, x in tried.items()}
    return damages


def _relative(rows: torch.Tensor, program: str, settings: Settings) -> float:
    return error_of(rows, None, program, settings.tries).square().sum().item() / (rows.square().sum().item() or 1)


def _narrowed(rows: torch.Tensor) -> torch.Tensor:
    """A span of each row, each further along than the last. Without feedback, a row's other blocks tell little more."""
    if rows.shape[1] <= SPAN:
        return rows
    return rows.gather(1, torch.arange(len(rows) * SPAN).view(-1, SPAN) % rows.shape[1])


def _spaced(rows: torch.Tensor, count: int) -> torch.Tensor:
    return rows[:: max(1, len(rows) // count)]
