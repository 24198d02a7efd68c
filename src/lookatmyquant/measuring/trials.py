"""Encode a sample of rows with each real code, and weigh the error by held-out gradients."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..codes.matmul import linear
from ..effort import Settings
from ..grammar.curvature import Curvature, fitted_curvature
from ..grammar.encode import encode
from ..model.products import squared_norms, weighted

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
    scale: float  # from a sum over these tokens to a mean over all


def tried(menus: Menus, trial: Trial) -> tuple[str, float, Damages]:
    """The stage's name, its damping, and the damage of each option."""
    inputs, sizes = trial.inputs, [len(rows) for rows in trial.rows.values()]
    curvature = fitted_curvature(trial.h, weighted(inputs, squared_norms(torch.hstack([*trial.gradients.values()]), 1)))
    by_window = (trial.windows.unique()[:, None] == trial.windows).to(inputs.device, torch.float32)
    programs = list(dict.fromkeys(program for name in trial.rows for program in menus[name]))
    effects: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in trial.rows}
    for program, error in _errors(programs, torch.cat([*trial.rows.values()]), curvature):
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
    menu: Sequence[str], settings: Settings, rows: Tensor, uses: Tensor, gradients: Tensor, curvature: Curvature | None
) -> dict[str, float]:
    """Of a table's `rows`, which held-out tokens select by `uses` [windows, length], with `gradients` [tokens, width].

    A row counts as often as it is looked up. A few frequent rows carry this damage, so their luck in rounding is
    averaged out over the directions of other rows' errors.
    """
    # Every use of a row in one window adds up before it is squared.
    pairs, places = (uses + len(rows) * torch.arange(len(uses))[:, None]).unique(return_inverse=True)
    summed = torch.zeros(len(pairs), gradients.shape[1]).index_add_(0, places.flatten(), gradients.float())
    sample = rows[:: max(1, len(rows) // settings.sample_rows)]
    sizes, damages = squared_norms(rows, 1)[pairs % len(rows)], dict.fromkeys(menu, 0.0)
    for program, error in _errors(menu, sample, curvature):
        relative = squared_norms(error, 1).sum().item() / squared_norms(sample, 1).sum().item()
        effects = linear(summed, normalize(error, dim=1)).square().mean(1) * sizes
        damages[program] = relative * effects.sum().item() / (2 * uses.numel())
    return damages


def _errors(menu: Sequence[str], rows: Tensor, curvature: Curvature | None) -> Iterator[tuple[str, Tensor]]:
    for program in menu:
        error = encode(program, rows, curvature, TRIES).dense() - rows.cpu()
        if error.any():
            yield program, error
