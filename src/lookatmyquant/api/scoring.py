"""`eval`."""

from collections.abc import Callable
from pathlib import Path

import torch

from ..errors import InputError
from ..formats.native import check_vocabulary, load_native
from ..formats.read import read_weights
from ..model.source import Source, open_source
from ..model.stack import Stack
from ..score.kl import Scorer, summary, with_weights
from ..text.scoring import WINDOW, scoring_windows
from ..text.writing import write_windows
from .arguments import PathLike, Paths, as_count, as_paths, as_seed, is_native
from .results import Evaluation, FileScore

MAX_WINDOWS = 100_000
OWN_TEXT = "written by the model"


@torch.no_grad()
def eval(model: PathLike, files: Paths, *, text: Paths | None = None, windows: int = 16, seed: int = 0) -> Evaluation:
    """Compare `files` with `model` on the first `windows` of each `text`, or on text that the model writes."""
    paths, count, seed = as_paths(files), as_count(windows, "--windows", 1, MAX_WINDOWS), as_seed(seed)
    if not paths:
        raise InputError("No file to score was given. Name at least one.")
    source = open_source(model)
    loaders = [_loader(path, source) for path in paths]
    texts = {str(path): scoring_windows(path, source.tokenizer, count) for path in as_paths(text or [])}
    if not texts:
        # Seeds stop below 2³¹, so this text is never any file's calibration text.
        texts[OWN_TEXT] = write_windows(source, count, WINDOW, seed + 2**31)
    scorer, scores = Scorer(source, texts), []
    for path, load in zip(paths, loaders, strict=True):
        results = scorer.compare(load())
        overall = summary([window for result in results.values() for window in result])
        by_text = {name: summary(result) for name, result in results.items()}
        scores.append(FileScore(**dict(overall), path=str(path), bytes=path.stat().st_size, texts=by_text))
    return Evaluation(model=source.name, files=scores)


def _loader(path: Path, source: Source) -> Callable[[], Stack]:
    """Checks the file now, and decodes it when called."""
    if is_native(path):
        check_vocabulary(path, source)
        return lambda: Stack(load_native(path))
    weights = read_weights(path, source)
    return lambda: with_weights(source, weights)
