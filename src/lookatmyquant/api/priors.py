"""`prior`, which needs neither a model nor torch."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from ..errors import InputError
from ..planning import Layout, Profile, load_profile
from ..planning.priors.fit import fit_prior
from ..planning.priors.prior import Prior
from ..progress import say
from .arguments import PathLike, as_output, as_path
from .summaries import Grid


class Fitted(BaseModel):
    path: str
    models: tuple[str, ...]
    classes: dict[str, float]  # the sensitivity of each, as a share of all the layers' together

    def summary(self) -> Iterable[str | Grid]:
        yield f"Wrote {self.path}: a prior from {', '.join(self.models)}"
        yield Grid(["Class", "Sensitivity"], [(name, f"{share:.3f}") for name, share in self.classes.items()])
        yield "Give it to --prior-file."


def prior(profiles: Profile | PathLike | Iterable[Profile | PathLike], output: PathLike) -> Fitted:
    """Fit a prior to measured profiles, of either menu."""
    given = list(profiles) if isinstance(profiles, Iterable) and not isinstance(profiles, str | Profile) else [profiles]
    if not given:
        raise InputError("No profile was given. Name at least one file from `lamq measure`.")
    path = as_output(output, None, [as_path(each) for each in given if not isinstance(each, Profile)])
    fitted = fit_prior([_measured(each) for each in given])
    fitted.save(path)
    classes = {name: fmean(curve[1:-1]) for name, curve in fitted.classes.items()} | fitted.tables
    return Fitted(path=str(path), models=fitted.models, classes=classes)


def check_guessable(layout: Layout) -> None:
    if any(piece.native and piece.native.programs for piece in layout.pieces):
        raise InputError("A prior cannot guess what a program of your own costs. Drop --prior, or the program.")


def announced(prior: Prior, given: bool | Path, layout: Layout) -> str:
    """What to call it, once the user has been told how far to trust it."""
    check_guessable(layout)
    name = f"the prior {given.name}" if isinstance(given, Path) else "the shipped prior"
    name = name.encode(errors="replace").decode()  # a file's name need not be Unicode
    say(f"Planning from {name}, so any predicted KL is a guess.")
    if unseen := prior.unseen(layout):
        say(f"It was not fitted to {', '.join(unseen)}, so it goes by the classes most like them.")
    return name


def _measured(given: Profile | PathLike) -> Profile:
    profile = given if isinstance(given, Profile) else load_profile(as_path(given))
    if profile.guessed or not profile.calibration:
        name = f"The profile of {profile.model.name}" if isinstance(given, Profile) else given
        made = f"comes from {profile.guessed}" if profile.guessed else "was made with --calibration none"
        raise InputError(f"{name} {made}, so it holds no measured KL. Leave it out, or measure that model on text.")
    return profile
