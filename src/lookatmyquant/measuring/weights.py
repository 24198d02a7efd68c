"""Ranking options from the weights alone, for `--calibration none`. The figures are not KL."""

import torch

from ..effort import Settings
from ..model.source import HEAD
from ..progress import track
from .menus import in_blocks, menu_of
from .subject import Subject
from .trials import Damages, centred, error_of

# The same relative error costs about this many times more, for each layer of the model, than in one layer's matrix.
HEAD_COST = 2.0
LOOKUP_COST = 0.4


def by_weights(subject: Subject, settings: Settings) -> Damages:
    source, stack, pieces = subject.source, subject.stack, subject.pieces
    damages, tables = {}, {table.name for table in pieces.tables}
    for piece in track(pieces.all, "Measuring the weights"):
        head = piece.weight == stack.head_weight
        name = HEAD if head else piece.weight
        if head or piece.name in tables:
            menu = menu_of(piece, pieces.layout, in_blocks(source, piece, name))
            rows = source.tensor(name, _spaced(piece.rows, settings.sample_rows))
        else:
            menu = menu_of(piece, pieces.layout, [weight := source.tensor(name)])
            rows = _spaced(piece.matrix(weight)[..., piece.rows, :].flatten(0, -2), settings.sample_rows)
        rows = centred(piece, piece.ordered(rows)).double()
        cost = stack.head * (HEAD_COST * head + LOOKUP_COST * (piece.name in tables)) or 1
        if piece.bucket or piece.experts is not None:  # no text says which are used most
            cost *= len(piece.rows if piece.experts is None else piece.experts) / source.shapes[piece.parameter][0]
        errors = {program: error_of(rows, None, program, settings.tries) for program in menu}
        size = rows.square().sum().item() or 1
        damages[piece.name] = {program: cost * error.square().sum().item() / size for program, error in errors.items()}
    return damages


def _spaced(rows: torch.Tensor, count: int) -> torch.Tensor:
    return rows[:: max(1, len(rows) // count)]
