"""Search around a plan: build it roughly, see what each class of pieces really costs, and plan again with that."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..effort import SETTINGS, Effort
from ..machine.journal import scratch
from ..measuring.repair import unrepaired
from ..measuring.subject import Subject
from ..model.source import Source
from ..model.stack import Weights
from ..model.stored import Rows
from ..planning import Calibration, Plan, Profile
from ..planning import Tensor as Stored
from ..progress import say
from ..score.kl import summary
from .adjustable import adjustable_pieces
from .files import check_file, checking
from .layers import Builder

FIT_TOKENS, CHECK_TOKENS = 8192, 4096  # of a rough build and its score
TRUST = 0.7  # the power of a class's surprise that is believed: the rest is noise


@dataclass(frozen=True)
class Partly:
    """The original model with some of a file's weights."""

    source: Source
    file: Weights
    names: Collection[str]

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        return (self.file if name in self.names else self.source).tensor(name, rows)


def searched(subject: Subject, profile: Profile, make_plan: Callable[[Profile], Plan], path: Path) -> Plan:
    """The better of two plans, by their rough builds, which are written to `path`."""
    assert profile.calibration
    plan, calibration, source = make_plan(profile), _thinned(profile.calibration), subject.source
    subject = subject.ranked(calibration)
    classes: dict[str, list[Stored]] = {}  # pieces that are cut from one parameter go together
    for piece in profile.layout.pieces:
        classes.setdefault(re.sub(r"\.\d+\.", ".", piece.sources[0]), []).append(piece)

    def untuned(plan: Plan) -> dict[str, float]:
        """The damages that a rough build should show."""
        damages, repair = _damages(profile, plan), SETTINGS[profile.effort].repair
        for piece in adjustable_pieces(subject, plan.pieces):
            damages[piece.name] /= unrepaired(plan.pieces[piece.name], repair)
        return damages

    def built(plan: Plan) -> float:
        """Its KL, less what tuning would take off."""
        with scratch() as journal:
            builder = Builder(subject, plan.pieces, calibration, SETTINGS[Effort.fast], journal)
            subject.files.write(path, plan, builder.encoded())
        left = sum(_damages(profile, plan).values()) / (sum(untuned(plan).values()) or 1)
        return left * check_file(scorer, subject, plan, path).kl

    with checking(source, subject.machine, calibration) as scorer:
        first, expected, surprises = built(plan), untuned(plan), dict.fromkeys(plan.pieces, 1.0)
        file = subject.files.read(path)
        for pieces in classes.values():
            partly = Partly(source, file, {name for piece in pieces for name in piece.sources})
            real, predicted = summary(scorer.compare(partly)["check"]).kl, sum(expected[p.name] for p in pieces)
            if real > 0 and predicted > 0:
                surprises |= {piece.name: real / predicted for piece in pieces}
        other = make_plan(_corrected(profile, plan, surprises))
        second = first if other.pieces == plan.pieces else built(other)
    say(f"Rough builds give KL {first:.4g} for the plan, and {second:.4g} for the corrected plan.")
    return other if second < first else plan


def _damages(profile: Profile, plan: Plan) -> dict[str, float]:
    return {n: next(o.damage for o in profile.options[n] if o.program == kind) for n, kind in plan.pieces.items()}


def _corrected(profile: Profile, plan: Plan, surprises: dict[str, float]) -> Profile:
    """Classes are weighed against each other. The plan's total stays: a rough build is worse than the final one."""
    factors, damages = {name: surprise**TRUST for name, surprise in surprises.items()}, _damages(profile, plan)
    usual = sum(factors[name] * damage for name, damage in damages.items()) / (sum(damages.values()) or 1) or 1
    options = {
        name: tuple(option.model_copy(update={"damage": option.damage * factors[name] / usual}) for option in menu)
        for name, menu in profile.options.items()
    }
    return profile.model_copy(update={"options": options})


def _thinned(calibration: Calibration) -> Calibration:
    fit, check = -(-calibration.fit.size // FIT_TOKENS), -(-calibration.check.size // CHECK_TOKENS)
    emphasis = {kind: values[::fit].copy() for kind, values in calibration.emphasis.items()}
    windows = {"fit": calibration.fit[::fit].copy(), "check": calibration.check[::check].copy(), "extra": None}
    return calibration.model_copy(update=windows | {"emphasis": emphasis})
