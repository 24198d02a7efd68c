"""The canary: a few of our rungs against the stock curve, before a ladder of our layouts is trusted."""

import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from ...errors import InputError, SetbackError
from ...formats.write import convert
from ...machine.cache import cache_key, cache_path, keep, recall
from ...machine.journal import Journal
from ...measuring.importance import write_imatrix
from ...measuring.subject import Subject
from ...planning import Calibration, Layout
from ...planning.priors.reuse import shape_key
from ...progress import say, warn
from ...reporting.curve import Point, blend
from ...reporting.ladder import StockFile, Trial, Verdict
from ...score.kl import Scorer, summary
from ...score.values import Score
from ..arguments import Method, method_inputs
from .folders import digest
from .stock import QUANTIZER, llama_quantize

USUAL = ("Q3_K_M", "Q4_K_M")  # the smallest rung is tried too
ERRORS = 2  # standard errors above the curve, beyond which a file has lost
FALL = 4  # of KL with each bit per weight, as for any uniform code. It extends the curve below its smallest file.
REACH = 0.25  # bits per weight, that it is extended by. A file that leaves more of its budget unspent gains no more.
LEAST_KL = 1e-12  # so that it has a logarithm


class Scored(BaseModel):
    bytes: int
    score: Score
    windows: list[float]  # each one's share of the KL


class Judge:
    """Scores files on one text, and keeps the scores for a run that carries on."""

    def __init__(self, subject: Subject, scorer: Scorer, texts: Mapping[str, Tensor], journal: Journal) -> None:
        self.subject, self._scorer, self._journal = subject, scorer, journal
        self._key = cache_key(subject.key, [text.tolist() for text in texts.values()])

    def score(self, path: Path) -> Scored:
        return self._once(digest(path), lambda: path)

    def by_llama_quantize(self, recipes: Iterable[str], text: Calibration, folder: Path) -> dict[str, Scored] | None:
        """The scores of its files, or none if it fails. Nothing is left in `folder`."""
        paths = original, imatrix, path = [folder / f"{name}.gguf" for name in ("original", "imatrix", "stock")]
        windows = torch.cat([torch.from_numpy(text.fit), torch.from_numpy(text.check)])

        @cache
        def prepare() -> None:
            convert(self.subject.source, original)
            write_imatrix(self.subject, windows, ["calibration"], imatrix)

        def made(recipe: str) -> Path:
            prepare()
            say(f"Making the stock {recipe} with {QUANTIZER}")
            llama_quantize(original, imatrix, recipe, path)
            return path

        try:
            return {name: self._once([name, windows.tolist()], partial(made, name)) for name in recipes}
        except SetbackError:
            raise
        except InputError as error:
            warn(f"{error} The canary uses the stock layout built by our encoder instead.")
            return None
        finally:
            for each in paths:
                each.unlink(missing_ok=True)

    def _once(self, content: object, make: Callable[[], Path]) -> Scored:
        if not self._journal.finished(key := cache_key(self._key, content)):
            results = self._scorer.compare(self.subject.files.read(path := make()))
            windows = [window for result in results.values() for window in result]
            tokens = sum(len(window.kl) for window in windows)
            shares = [max(LEAST_KL, window.kl.sum().item() / tokens) for window in windows]
            scored = Scored(bytes=path.stat().st_size, score=summary(windows), windows=shares)
            self._journal.put(key, 0, scored.model_dump_json())
            self._journal.finish(key)
        return Scored.model_validate_json(self._journal.get(key, 0))


def has_quantizer(method: Method) -> bool:
    """Without text there is no importance matrix for it."""
    return method.files is not None and shutil.which(QUANTIZER) is not None


def judged(ours: Mapping[str, Scored], stock: Mapping[str, Scored], parameters: int, theirs: bool) -> Verdict:
    """`theirs` says that llama-quantize made the `stock` files."""
    points = sorted(Point(file.bytes, sum(file.windows), name) for name, file in stock.items())

    def trial(name: str, file: Scored) -> Trial:
        weights, kl, below = blend(points, file.bytes), sum(file.windows), 0.0
        if not weights:
            end = points[0] if file.bytes < points[0].bytes else min(points, key=lambda point: point.kl)
            weights, below = {end: 1.0}, min(REACH, 8 * max(0, end.bytes - file.bytes) / parameters)
        curve = FALL**below * math.prod(point.kl**weight for point, weight in weights.items())
        # To first order, what each window adds to the log of the ratio. A window that is hard for all adds nothing.
        parts = np.array(file.windows) / kl - sum(
            w * np.array(stock[p.label].windows) / p.kl for p, w in weights.items()
        )
        error = float(parts.std(ddof=1) * math.sqrt(len(parts)))
        lost = math.log(kl / curve) > ERRORS * error
        return Trial(name=name, bytes=file.bytes, kl=kl, stock_kl=curve, error=error, lost=lost)

    trials = [trial(name, file) for name, file in ours.items()]
    return Verdict(
        passed=not any(each.lost for each in trials),
        by_llama_quantize=theirs,
        windows=len(next(iter(ours.values())).windows),
        trials=trials,
        stock=[StockFile(name=point.label, bytes=point.bytes, kl=point.kl) for point in points],
    )


def verdict_path(layout: Layout, method: Method, rungs: Iterable[str], windows: int, split_size: int) -> Path:
    """A verdict holds for any model of these shapes, but only if it is planned and judged in the same way."""
    planning = (
        method.effort,
        method.files is None,
        bool(method.prior),
        split_size,
        [*map(digest, method_inputs(method))],
    )
    return cache_path(".canary", shape_key(layout), planning, sorted(rungs), windows, has_quantizer(method))


def recalled(path: Path) -> Verdict | None:
    return Verdict.model_validate_json(kept).model_copy(update={"remembered": True}) if (kept := recall(path)) else None


def remember(verdict: Verdict, path: Path) -> None:
    keep(path, verdict.model_dump_json().encode())
