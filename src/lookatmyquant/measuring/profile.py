"""From a model and some text to a Profile, through the cache."""

import math

from ..effort import SETTINGS, Effort
from ..errors import InputError
from ..grammar.curvature import OVERFLOW
from ..machine.cache import cache_path, keep, recall
from ..machine.journal import resumable
from ..model.source import Source
from ..planning import Calibration, ModelId, Option, Profile
from ..planning.menus import decode_ops
from ..progress import say
from ..text.calibration import Windows
from .curvature import Measurer
from .direct import by_passes
from .subject import Subject
from .trials import Damages
from .weights import by_weights

MOST_DAMAGE = 1e30  # that a profile holds; a program's least step can dwarf weights that are vanishingly small


def measure_profile(
    subject: Subject, text: Windows | None, effort: Effort, seed: int, method: str = "curvature"
) -> Profile:
    source, layout, settings = subject.source, subject.pieces.layout, SETTINGS[effort]
    model = model_id(source)
    key = subject.key, text and text.key, effort, seed, method
    with resumable(source.name, "measure", key) as journal:
        if kept := recall(path := cache_path(".profile", key)):
            say("Using the cached profile.")
            cached = Profile.model_validate_json(kept, strict=True)
            return cached.model_copy(update={"model": model, "layout": layout})  # the name and header are not content
        if text is None:
            damages, calibration = by_weights(subject, settings), None
        elif method == "curvature":
            damages, calibration = Measurer(subject, text, settings, seed, journal).run()
        else:
            damages, calibration = by_passes(subject, text, settings, seed, journal, method == "probe")
        profile = profile_from(subject, damages, calibration, effort, seed)
        keep(path, profile.model_dump_json().encode())
    return profile


def profile_from(
    subject: Subject, damages: Damages, calibration: Calibration | None, effort: Effort, seed: int
) -> Profile:
    """`damages` are by piece and, if they are known, by cache."""
    source, layout = subject.source, subject.pieces.layout
    if not all(math.isfinite(damage) for menu in damages.values() for damage in menu.values()):
        raise InputError(OVERFLOW)
    damages = {
        name: {kind: min(damage, MOST_DAMAGE) for kind, damage in menu.items()} for name, menu in damages.items()
    }
    options = {
        piece.name: tuple(
            Option(program=kind, bytes=piece.bytes_as(kind), damage=damage, decode_ops=decode_ops(kind))
            for kind, damage in damages[piece.name].items()
        )
        for piece in layout.pieces
    }
    return Profile(
        model=model_id(source),
        layout=layout,
        effort=effort,
        seed=seed,
        options=options,
        caches={cache.name: damages[cache.name] for cache in layout.caches if cache.name in damages},
        calibration=calibration,
        rewrite=source.rewrite,
    )


def model_id(source: Source) -> ModelId:
    return ModelId(name=source.name, revision=source.revision, fingerprint=source.fingerprint)
