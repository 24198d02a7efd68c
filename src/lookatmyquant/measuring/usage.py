"""How often each token and each expert is used, and what to allow for those that calibration did not reach."""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor

from ..formats.pieces import Piece, Pieces
from ..model.source import Source
from ..text.builtin import language_tokens
from .trials import Damages

# Shares of the text that a file will meet, however little of them calibration held.
LANGUAGES, SPECIAL, ANY = 0.04, 0.02, 0.04
OTHER = LANGUAGES + SPECIAL + ANY
REFERENCE = "LM4"  # a code that every bucket and group can take


def token_prior(source: Source, rows: int) -> Tensor:
    """The share of each of a table's rows in text that is unlike the calibration. They sum to about OTHER."""
    special = torch.tensor([*source.tokenizer.added_tokens_decoder, *source.stop_tokens])
    return LANGUAGES * _shares(language_tokens(source), rows) + SPECIAL * _shares(special, rows) + ANY / rows


def token_ranks(source: Source, rows: int, tokens: Tensor, predicted: Tensor) -> Tensor:
    """A table's rows from the most used down, by their count in `tokens` and their summed `predicted` probability."""
    predicted = torch.nn.functional.pad(predicted / (predicted.sum() or 1), (0, rows - len(predicted)))
    shares = (1 - OTHER) * (_shares(tokens, rows) + predicted) / 2 + token_prior(source, rows)
    return shares.argsort(descending=True, stable=True)


def with_allowance(damages: Damages, pieces: Pieces, source: Source) -> Damages:
    """Each bucket or group also bears its share of what the code would cost the whole, on other text."""
    damages = dict(damages)
    parted = [piece for piece in pieces.all if piece.bucket or piece.experts is not None]
    for name, run in groupby(parted, lambda piece: piece.parameter):
        some, count = list(run), source.shapes[name][0]
        whole = _of_the_whole([damages[piece.name] for piece in some])
        prior = token_prior(source, count) if some[0].bucket else torch.full((count,), OTHER / count)
        for piece in some:
            share = prior[_held(piece)].sum().item()
            damages[piece.name] = {k: (1 - OTHER) * d + share * whole[k] for k, d in damages[piece.name].items()}
    return damages


def _held(piece: Piece) -> Tensor:
    return piece.rows if piece.experts is None else piece.experts


def _of_the_whole(menus: list[dict[str, float]]) -> Mapping[str, float]:
    """By code. Where some pieces cannot take one, it is scaled up from those that can."""

    def total(kind: str, among: str) -> float:
        return sum(menu.get(kind, 0) for menu in menus if among in menu)

    kinds = {kind for menu in menus for kind in menu}
    return {k: total(k, k) * (total(REFERENCE, REFERENCE) or 1) / (total(REFERENCE, k) or 1) for k in kinds}


def _shares(tokens: Tensor, rows: int) -> Tensor:
    counts = tokens.flatten().long().bincount(minlength=rows)[:rows]
    return counts / (counts.sum() or 1)
