"""The paper's probe: noise with the shape of LDLQ's error stands in for every code, but for a few spot layers."""

import math
from collections.abc import Collection, Mapping
from statistics import median

import torch
from torch import Tensor

from ..codes.hadamard import Signs, mixed
from ..errors import InputError
from ..formats.pieces import Pieces
from ..grammar.curvature import Curvature
from .trials import Damages, Menus

PROBE = "probe"
VARIANCE = 4.0**-3  # of a miss, over that of the weights: the least that any code of three bits could leave
GROUP = 32  # weights that share a scale, in most of ggml's types
SPOT_LAYERS = 3
REFERENCES = ("TR3", "LM3", "Q3_K", "IQ4_NL")  # the first of those that the most spot matrices can take


def shaped_noise(weights: Tensor, curvature: Curvature, native: bool, generator: torch.Generator) -> Tensor:
    """White misses through the inverse of H's factor, in the basis and with the scales that the menu's codes use."""
    width = weights.shape[1]
    groups = weights.unflatten(1, (-1, width if native else math.gcd(width, GROUP)))
    sizes = (VARIANCE * groups.square().mean(2, keepdim=True)).sqrt()
    misses = (torch.randn(groups.shape, generator=generator) * sizes).flatten(1)
    if not native:
        order, factor = curvature.sorted_factor()
        return factor.divided(misses[:, order])[:, order.argsort()]
    signs = Signs((-1.0, 1.0), 0).drawn(width, 0)
    _, factor = curvature.turned(PROBE, lambda x: mixed(signs * x)).sorted_factor(None)
    return (signs * mixed(factor.divided(misses).T)).T


def spread(layers: int, count: int) -> list[int]:
    """The middle of each of `count` equal runs of layers."""
    return sorted({int((i + 0.5) * layers / count) for i in range(count)})


def matrix_layers(pieces: Pieces) -> dict[str, int]:
    """The layer of each piece that is in one."""
    layers = range(len(pieces.trace.stages))
    return {piece.name: layer for layer in layers for group in pieces.groups[layer] for piece in group.pieces}


def probed_menus(pieces: Pieces, menus: Menus) -> Menus:
    """What to run. A layer's matrix gets the probe, and only those codes that the spot layers cannot speak for."""
    layers, steps = len(pieces.trace.stages), matrix_layers(pieces)
    chosen = spread(layers, min(SPOT_LAYERS, -(-layers // 2)))
    spots = {name: menus[name] for name, step in steps.items() if step in chosen}
    reference = _reference(spots)
    known = {kind for menu in spots.values() if reference in menu for kind in menu}
    return {
        **menus,
        **{name: [PROBE, *(kind for kind in menus[name] if name in spots or kind not in known)] for name in steps},
    }


def code_ratios(found: Damages) -> dict[str, float]:
    """Each code's KL over the reference's, and the reference's over the probe's: medians over the spot matrices."""
    probed = {name: kls for name, kls in found.items() if PROBE in kls}
    reference = _reference(probed)
    spots = [kls for kls in probed.values() if kls.get(reference) and kls[PROBE]]
    kinds = dict.fromkeys(kind for kls in spots for kind in kls)
    ratios = {kind: median(kls[kind] / kls[reference] for kls in spots if kind in kls) for kind in kinds}
    return ratios | ({PROBE: median(kls[reference] / kls[PROBE] for kls in spots)} if spots else {})


def predicted(menus: Menus, found: Damages) -> Damages:
    """KL(c) = r_probe·KL(probe)·ρ(c), for each option that was not measured."""
    ratios = code_ratios(found)

    def kl(kls: dict[str, float], kind: str) -> float:
        if kind in kls:
            return kls[kind]
        if kind not in ratios:
            raise InputError("The spot layers do nothing on this text, so they predict nothing. Give --method direct.")
        return ratios[PROBE] * kls[PROBE] * ratios[kind]

    return {name: {kind: kl(found[name], kind) for kind in menu} for name, menu in menus.items()}


def _reference(menus: Mapping[str, Collection[str]]) -> str:
    return max(REFERENCES, key=lambda kind: sum(kind in menu for menu in menus.values()))
