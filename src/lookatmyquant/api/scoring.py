"""`eval`."""

from pathlib import Path

import torch

from ..errors import InputError
from ..formats.native import check_vocabulary, native_weights
from ..formats.read import FileWeights, read_weights
from ..machine.resources import Machine, open_machine
from ..model.source import Source, open_source
from ..model.stack import Stack, Weights
from ..score.kl import scoring, summary
from ..text.choice import scoring_text
from ..text.scoring import WINDOW, scoring_windows
from ..text.tokens import window_length
from .arguments import PathLike, Paths, as_base, as_count, as_paths, as_resources, as_seed, is_native
from .devices import or_on_the_cpu
from .needs import scoring_needs
from .results import Evaluation, FileScore

MAX_WINDOWS = 100_000


@or_on_the_cpu
@torch.no_grad()
def eval(
    model: PathLike,
    files: Paths,
    *,
    base: PathLike | None = None,
    text: Paths | None = None,
    windows: int = 16,
    seed: int = 0,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Evaluation:
    """Compare `files` with `model` on the first `windows` of each `text`, or on text that the model writes."""
    paths, count, seed = as_paths(files), as_count(windows, "--windows", 1, MAX_WINDOWS), as_seed(seed)
    if not paths:
        raise InputError("No file to score was given. Name at least one.")
    resources, source = as_resources(device, max_memory, ray), open_source(model, base=as_base(base)[0])
    length = window_length(source, WINDOW)
    texts = {str(path): scoring_windows(path, source.tokenizer, count, length) for path in as_paths(text or [])}
    with open_machine(*resources) as machine:
        opened, scores = [_opened(path, source, machine) for path in paths], []
        tokens = sum(part.numel() for part in texts.values()) or count * length
        scoring_needs(source, Stack(source.config, torch.float32), tokens, length).check(source, machine)
        with scoring(source, texts or scoring_text(source, count, length, seed, machine), machine) as scorer:
            for path, (weights, stack) in zip(paths, opened, strict=True):
                results = scorer.compare(weights, stack)
                overall = summary([window for result in results.values() for window in result])
                by_text = {name: summary(result) for name, result in results.items()}
                size = weights.file.size if isinstance(weights, FileWeights) else path.stat().st_size
                scores.append(FileScore(**dict(overall), path=str(path), bytes=size, texts=by_text))
    return Evaluation(model=source.name, files=scores)


def _opened(path: Path, source: Source, machine: Machine) -> tuple[Weights, Stack | None]:
    """Checks the file, and decodes nothing yet."""
    if not is_native(path):
        return read_weights(path, source), None
    check_vocabulary(path, source)
    return native_weights(path, machine.device)
