"""`eval`."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import InputError
from ..estimating.needs import scoring_needs
from ..formats.native.read import NativeWeights
from ..machine.resources import Machine, open_machine
from ..model.source import Source, open_source
from ..model.stack import Stack
from ..progress import say, warn
from ..score.kl import Scorer, scoring, summary
from ..text.choice import scoring_text
from ..text.scoring import WINDOW, scoring_windows
from ..text.tokens import window_length
from .arguments import MAX_WINDOWS, PathLike, Paths, as_base, as_count, as_paths, as_resources, as_seed
from .candidates import Candidate, as_places, as_sides, cache_types, open_candidate
from .devices import or_on_the_cpu
from .results import Evaluation, FileScore
from .tasks import as_questions, exam_of

WINDOWS = 16
MAX_CONTEXT = 32_768


@or_on_the_cpu
@torch.no_grad()
def eval(
    model: PathLike,
    files: Paths,
    *,
    base: PathLike | None = None,
    text: Paths | None = None,
    windows: int | None = None,
    context: int | None = None,
    cache: str | Iterable[str] | None = None,
    tasks: Paths | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str = "auto",
    max_memory: str | int | None = None,
    ray: str | None = None,
) -> Evaluation:
    """Compare `files` with `model` on the first `windows` of each `text`, or on text that the model writes."""
    count, seed = as_count(WINDOWS if windows is None else windows, "--windows", 1, MAX_WINDOWS), as_seed(seed)
    wanted = as_count(WINDOW if context is None else context, "--context", 2, MAX_CONTEXT)
    sides, resources = None if cache is None else as_sides(cache), as_resources(device, max_memory, ray)
    places, questions = as_places(files), as_questions(tasks, limit)
    source = open_source(model, base=as_base(base)[0])
    if (length := window_length(source, wanted)) < wanted and context is not None:
        raise InputError(f"{source.name} has a context of {length:,} tokens. Give a --context of at most {length}.")
    if sides:
        cache_types(source, sides)  # a type that does not suit it is refused before any download
    texts = _texts(text, source, count, length)
    if not texts and windows is None:  # writing is slow, so longer windows are fewer
        count = max(2, min(count, WINDOWS * WINDOW // length))
    with open_machine(*resources) as machine:
        exam = exam_of(questions, source, machine) if questions else None
        tokens = sum(part.numel() for part in texts.values()) or count * length
        longest = max((part.shape[1] for part in texts.values()), default=length)
        scoring_needs(source, Stack(source.config, torch.float32), tokens, longest).check(source, machine)
        candidates = [open_candidate(place, source, sides) for place in places]
        with scoring(source, texts or scoring_text(source, count, length, seed, machine), machine) as scorer:
            scores = [_score(scorer, candidate, machine) for candidate in candidates]
        result = Evaluation(model=source.name, context=length, files=scores)
        if exam:
            result.tasks, by_file = exam.scores(candidates)
            for file, marks in zip(result.files, by_file, strict=True):
                file.tasks = marks
    return result


def _texts(paths: Paths | None, source: Source, count: int, length: int) -> dict[str, Tensor]:
    texts = {str(path): scoring_windows(path, source.tokenizer, count, length) for path in as_paths(paths or [])}
    for name, windows in texts.items():
        if windows.shape[1] < length:
            warn(
                f"{name} is shorter than a window of {length:,} tokens, so it is scored as one of {windows.shape[1]:,}."
            )
    return texts


def _score(scorer: Scorer, candidate: Candidate, machine: Machine) -> FileScore:
    if isinstance(candidate.weights, NativeWeights):  # it describes its own model
        results = scorer.compare(candidate.weights, candidate.stack(machine.device))
    else:
        results = scorer.compare(candidate.weights, cache=candidate.cache)
    whole = summary([window for result in results.values() for window in result])
    say(f"{candidate.name} has KL {whole.kl:.4g}.")  # a later file may fail, hours from now
    return FileScore(
        **dict(whole),
        path=candidate.name,
        bytes=candidate.size,
        texts={name: summary(result) for name, result in results.items()},
        cache=Counter(candidate.cache.values()),
    )
