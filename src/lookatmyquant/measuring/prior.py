"""A profile with no measuring: from a prior, or from the profile of a model with the same shapes."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from ..effort import Effort
from ..errors import InputError
from ..grammar.curvature import DAMPINGS
from ..model.stored import row_blocks
from ..model.trace import Stage
from ..planning import Calibration, Profile
from ..planning.priors.places import places
from ..planning.priors.prior import Prior, Weighing, by_position, by_rank, stretched
from ..progress import say, track
from ..text.calibration import Windows
from .menus import largest_inputs, menu_of
from .profile import profile_from
from .subject import Subject
from .usage import token_ranks

EVEN = Weighing(damping=2, emphasis=(0, 0))  # for a sort of stage that a prior never saw

# From a stage and its first piece's name to its damping and its emphasis by position.
Weigh = Callable[[Stage, str], tuple[float, Iterable[float]]]


def prior_profile(subject: Subject, text: Windows | None, prior: Prior, effort: Effort, seed: int) -> Profile:
    layout = subject.pieces.layout
    found, widths = places(layout), {piece.name: piece.shape[-1] for piece in layout.pieces}

    def weigh(stage: Stage, piece: str) -> tuple[float, Iterable[float]]:
        assert text
        usual = prior.weighings.get(found[piece].reader, EVEN)
        return usual.damping * (widths[piece] / text.fit.numel()) ** 0.5, usual.emphasis

    calibration = _calibration(subject, text, weigh, prior.lookup, {}) if text else None
    return profile_from(subject, prior.damages(layout, _menus(subject), bool(text)), calibration, effort, seed)


def reused_profile(subject: Subject, text: Windows | None, profile: Profile, effort: Effort, seed: int) -> Profile:
    """The other model's damages, with this one's own text, since their tokenizers and their styles may differ."""
    measured, menus = profile.damages, _menus(subject)
    damages = {name: {k: d for k, d in measured[name].items() if k in menu} for name, menu in menus.items()}
    calibration = _carried_over(subject, text, profile.calibration) if text and profile.calibration else None
    reused = profile_from(subject, damages | profile.caches, calibration, effort, seed)
    own = profile.model.fingerprint == subject.source.fingerprint
    guessed = profile.guessed or (None if own else f"the profile of {profile.model.name}")
    if guessed:
        say(f"Planning from {guessed}, so any predicted KL is a guess.")
    return reused.model_copy(update={"guessed": guessed})


def _carried_over(subject: Subject, text: Windows, known: Calibration) -> Calibration:
    def weigh(stage: Stage, piece: str) -> tuple[float, Iterable[float]]:
        if stage.name not in known.damping or stage.kind not in known.emphasis:
            raise InputError(f"The profile does not say how to weigh {piece}. Measure again, or give --prior.")
        damping = known.damping[stage.name] * (known.fit.size / text.fit.numel()) ** 0.5
        return damping, by_position(known.emphasis[stage.kind])

    calibration = _calibration(subject, text, weigh, known.lookup, known.ranks)
    if np.array_equal(known.fit, calibration.fit):  # then what was found for each token still holds
        return calibration.model_copy(update={key: getattr(known, key) for key in ("emphasis", "damping", "ranks")})
    return calibration


def _calibration(
    subject: Subject, text: Windows, weigh: Weigh, lookup: float, known: Mapping[str, np.ndarray]
) -> Calibration:
    """`known` ranks are another model's."""
    source, pieces, damping, emphasis = subject.source, subject.pieces, {}, {}
    for group in (group for step in pieces.groups.values() for group in step):
        amount, curve = weigh(group.stage, group.pieces[0].name)
        damping[group.stage.name] = min(max(amount, DAMPINGS[-1]), DAMPINGS[0])
        emphasis[group.stage.kind] = np.tile(stretched(curve, text.fit.shape[1]), (len(text.fit), 1)).astype(np.float16)
    ranks = dict(known)
    for table in dict.fromkeys(piece.parameter for piece in pieces.all if piece.bucket):
        # A short text counts few tokens. The rest go by their known rank or their number: tokenizers learn the
        # commonest first.
        rows = source.shapes[table][0]
        likely = torch.from_numpy(by_rank(known[table].argsort() if table in known else np.arange(rows))).float()
        ranks[table] = token_ranks(source, rows, text.fit, likely).int().numpy()
    return Calibration(
        origin=text.origin,
        fit=text.fit.int().numpy(),
        check=text.check.int().numpy(),
        extra=None if text.extra is None else text.extra.int().numpy(),
        emphasis=emphasis,
        damping=damping,
        lookup=lookup * pieces.trace.tied,
        ranks=ranks,
    )


def _menus(subject: Subject) -> dict[str, list[str]]:
    """Every weight is read once, to see that float16 scales can reach it."""
    source, pieces, bounds = subject.source, subject.pieces, {}
    for name in track(dict.fromkeys(piece.parameter for piece in pieces.all), "Checking the weights' range"):
        bounds[name] = [torch.stack(source.tensor(name, rows).aminmax()) for rows in row_blocks(source.shape(name))]
    inputs = largest_inputs(subject)
    return {p.name: menu_of(p, pieces.layout, bounds[p.parameter], inputs.get(p.name, 0)) for p in pieces.all}
