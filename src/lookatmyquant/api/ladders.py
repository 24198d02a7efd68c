"""`ladder`. A mistyped argument is refused before torch is imported."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from ..errors import InputError
from ..planning.recipes.tiers import TIERS, known_tier
from ..reporting.ladder import Rung, Verdict
from .arguments import (
    MAX_WINDOWS,
    Method,
    PathLike,
    Paths,
    as_base,
    as_count,
    as_method,
    as_path,
    as_paths,
    as_resources,
    as_size,
    method_inputs,
)
from .devices import or_on_the_cpu
from .publishing.folders import Folder
from .summaries import Grid

FEWEST_WINDOWS = 2  # the canary's noise is found across windows


class Order(NamedTuple):
    """A ladder to make."""

    folder: Folder
    rungs: list[str]
    base: Path | None
    split_size: int | None
    method: Method
    texts: list[Path]
    windows: int

    def commands(self, model: str, rungs: Sequence[Rung]) -> tuple[list[str], list[str]]:
        """That make the files, and that score them. A local file is given by its name alone."""

        def local(*paths: Path | bool | None) -> list[str]:
            return [f"./{path.name}" for path in paths if isinstance(path, Path)]

        def flags(options: Mapping[str, Sequence[str]]) -> list[str]:
            return [word for flag, values in options.items() if values for word in (flag, *values)]

        method = self.method
        scoring = {"--base": local(self.base), "--text": local(*self.texts), "--windows": [str(self.windows)]}
        making = {
            "--rungs": self.rungs if len(self.rungs) < len(TIERS) else [],
            "--split-size": [f"{self.split_size}B"] if self.split_size else [],
            "--calibration": ["none"] if method.files is None else local(*method.files),
            "--prior-file": local(method.prior),
            "--profile": local(method.profile),
            "--effort": [method.effort.value],
        }
        common = [*flags(scoring), "--seed", str(method.seed)]
        return (
            ["lamq", "ladder", model, "-o", "files", *flags(making), *["--prior"] * (method.prior is True), *common],
            ["lamq", "eval", model, *(rung.files[0] for rung in rungs), *common],
        )


class Ladder(BaseModel):
    path: str  # of the folder
    card: str
    rungs: list[Rung]  # by rising size and falling KL
    left_out: dict[str, str]  # why, by rung
    canary: Verdict
    notes: list[str]  # to see to before uploading

    def summary(self) -> Iterable[str | Grid]:
        yield f"Wrote {len(self.rungs)} rung{'s' * (len(self.rungs) > 1)} and a model card to {self.path}"
        rows = [(r.files[0], f"{r.bytes:,}", f"{r.bits_per_weight:.2f}", f"{r.kl:.5f}") for r in self.rungs]
        yield Grid(["File", "Bytes", "Bits", "KL"], rows)
        yield from (f"Left out {name}: {reason}" for name, reason in self.left_out.items())
        canary = self.canary
        outcome = "passed" if canary.passed else "lost, so these files have the stock layout"
        yield f"The canary{', remembered from an earlier run,' * canary.remembered} against {canary.rival}: {outcome}."
        rows = [(t.name, f"{t.kl:.5f}", f"{t.stock_kl:.5f}", "lost" if t.lost else "passed") for t in canary.trials]
        yield Grid(["Ours", "KL", "Stock curve", "Result"], rows)
        yield from self.notes


@or_on_the_cpu
def ladder(
    model: PathLike,
    output: PathLike,
    *,
    rungs: str | Iterable[str] | None = None,
    base: PathLike | None = None,
    split_size: str | int | None = None,
    calibration: Paths | None = None,
    effort: str = "default",
    seed: int = 0,
    prior: bool | PathLike = False,
    profile: PathLike | None = None,
    text: Paths | None = None,
    windows: int = 16,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Ladder:
    """From one profile, a GGUF file for each of `rungs` in the folder `output`, scored on `text`, and a model card."""
    method, (base, inputs) = as_method(calibration, effort, seed, prior=prior, profile=profile), as_base(base)
    texts, count = as_paths(text or []), as_count(windows, "--windows", FEWEST_WINDOWS, MAX_WINDOWS)
    names, limit, resources = as_rungs(rungs), as_size(split_size), as_resources(device, max_memory, ray)
    if (path := as_path(output)).resolve() == as_path(model).resolve():
        raise InputError(f"{path} is the model's own folder, and the card would stand in for its own. Name another.")
    with Folder(path, [*inputs, *method_inputs(method), *texts]) as folder:
        from .publishing import job

        return job.ladder(model, Order(folder, names, base, limit, method, texts, count), resources)


def as_rungs(value: str | Iterable[str] | None) -> list[str]:
    """In the order of `TIERS`. Names may also be parted by commas."""
    given = TIERS if value is None else [value] if isinstance(value, str) else value
    names = {known_tier(name) for words in given for name in str(words).replace(",", " ").split()}
    if not names:
        raise InputError("The list of rungs is empty. Name some, such as Q4_K_M, or leave out --rungs for all.")
    return [name for name in TIERS if name in names]
