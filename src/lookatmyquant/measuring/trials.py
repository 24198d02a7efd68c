"""Encode a sample of rows with each real code, and weigh the error by held-out gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..codes.matmul import linear
from ..formats.pieces import Piece
from ..grammar.curvature import Curvature, fitted_curvature
from ..grammar.encode import encode
from ..model.products import squared_norms, weighted
from ..planning.menus import BAND, TRELLISES, is_program

TRIES = 32  # enough to rank the types; see `Settings.refinement`

Damages = dict[str, dict[str, float]]  # by piece, then by program
Menus = Mapping[str, Sequence[str]]  # by piece


class Trial(NamedTuple):
    """A stage, or one of its experts. Columns are in the file's order."""

    stage: str
    h: Tensor
    inputs: Tensor  # held out, [tokens, columns]
    windows: Tensor  # [tokens]: which each is from
    gradients: dict[str, Tensor]  # by piece, [tokens, sampled rows]
    rows: dict[str, Tensor]  # by piece, [sampled rows, columns]
    wholes: dict[str, tuple[Tensor, Tensor]]  # by piece: its matrix, and which rows those are
    scale: float  # from a sum over these tokens to a mean over all


def tried(menus: Menus, trial: Trial) -> tuple[str, float, Damages]:
    """The stage's name, its damping, and the damage of each option."""
    inputs, sizes = trial.inputs, [len(rows) for rows in trial.rows.values()]
    curvature = fitted_curvature(trial.h, weighted(inputs, squared_norms(torch.hstack([*trial.gradients.values()]), 1)))
    by_window = (trial.windows.unique()[:, None] == trial.windows).to(inputs.device, torch.float32)
    programs = list(dict.fromkeys(program for name in trial.rows for program in menus[name]))
    effects: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in trial.rows}
    for program, error in _errors(programs, partial(_trial_error, menus, trial, curvature)):
        outputs = linear(inputs, error.to(inputs)).split(sizes, 1)
        for (name, gradient), output in zip(trial.gradients.items(), outputs, strict=True):
            effect = output.float().mul_(gradient)  # [tokens, rows]
            effects[name][program] = effect.norm().item() ** 2, (by_window @ effect).norm().item() ** 2
    damages = {}
    for name, found in effects.items():
        found = {program: found.get(program, (0, 0)) for program in menus[name]}
        # Errors at a window's tokens can push the same way. That ratio is noisy, so all programs share it.
        coherence = fmean([together / apart for apart, together in found.values() if apart] or [0])
        damages[name] = {program: coherence * apart * trial.scale / 2 for program, (apart, _) in found.items()}
    return trial.stage, curvature.damping, damages


def lookup_damages(
    menu: Sequence[str], sample: Tensor, looked_up: tuple[Tensor, Tensor], curvature: Curvature | None
) -> dict[str, float]:
    """Of some of a table's rows. `looked_up` has the squared size of each that was used, and its gradient.

    A few frequent rows carry this damage, so their luck in rounding is averaged out over the errors of a `sample`.
    """
    (sizes, gradients), damages = looked_up, dict.fromkeys(menu, 0.0)
    for program, error in _errors(menu, partial(error_of, sample, curvature)) if len(sizes) else ():
        relative = squared_norms(error, 1).sum().item() / (squared_norms(sample, 1).sum().item() or 1)
        damages[program] = relative * (linear(gradients, normalize(error, dim=1)).square().mean(1) * sizes).sum().item()
    return damages


def lookups_of(windows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Each token of each window once, with its gradient: all its uses there add up before they are squared."""
    span = int(windows.max()) + 1
    pairs, places = (windows + span * torch.arange(len(windows))[:, None]).unique(return_inverse=True)
    summed = torch.zeros(len(pairs), gradients.shape[1]).index_add_(0, places.flatten(), gradients.float())
    return pairs % span, summed / (2 * windows.numel()) ** 0.5


def centred(piece: Piece, rows: Tensor) -> Tensor:
    """As a code sees them. A bucket's mean is stored apart."""
    return (rows - rows.float().mean(0)).to(rows.dtype) if piece.bucket and len(rows) > 1 else rows


def error_of(rows: Tensor, curvature: Curvature | None, program: str, tries: int = TRIES) -> Tensor:
    filled = rows[torch.arange(len(rows) + -len(rows) % BAND) % len(rows)] if program in TRELLISES else rows
    return encode(program, filled, curvature, tries).dense()[: len(rows)] - rows.cpu()


def _trial_error(menus: Menus, trial: Trial, curvature: Curvature, program: str) -> Tensor:
    if not is_program(program):
        return error_of(torch.cat([*trial.rows.values()]), curvature, program)
    wholes = ((program in menus[name], *trial.wholes[name]) for name in trial.rows)
    return torch.cat([(error_of(w, curvature, program) if fits else 0 * w.float())[rows] for fits, w, rows in wholes])


def _errors(menu: Sequence[str], error: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    return ((program, found) for program in menu if (found := error(program)).any())
