"""`eval --tasks`: what is asked for, the memory that it takes, and running it on each model in turn."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from ..errors import InputError
from ..estimating.needs import ENCODING_BYTES
from ..machine.heap import release_memory
from ..machine.resources import PROGRAM_BYTES, Machine, gigabytes
from ..model.checkpoint import HEAD
from ..model.loading import brief
from ..model.source import Source
from ..model.stack import Stack, Weights
from ..model.trace import trace
from ..planning.names import nearest
from ..score.answers import answering
from ..score.questions import ON_THE_HUB, Questions, read_questions
from ..score.values import TaskScore
from ..text.writing import CACHE_BYTES
from .arguments import PathLike, Paths, as_count, as_path
from .candidates import Candidate, as_list

MAX_LIMIT = 10**6
LM_EVAL_BYTES = 200 * 2**20  # its libraries
LONGEST = 1280  # tokens: five worked examples, a question and an answer
FEWEST_TOGETHER, MOST_TOGETHER = 5, 32  # a question's choices are always weighed together

Scores = dict[str, TaskScore]


@dataclass(frozen=True)
class Exam:
    tasks: dict[str, Questions]
    source: Source
    machine: Machine
    together: int

    def scores(self, candidates: Sequence[Candidate]) -> tuple[Scores, list[Scores]]:
        """The original's, and each file's. One model is in memory at a time."""
        from ..score.tasks import Marks, marked

        def marks(stack: Stack, weights: Weights, who: str) -> dict[str, Marks]:
            release_memory()
            with answering(stack, weights, self.together) as answerer:
                return marked(self.tasks, self.source, answerer, who)

        device = self.machine.device
        original = marks(Stack(self.source.config, torch.float32, device), self.source, "original")
        files = [marks(each.stack(device), each.weights, f"file {n}") for n, each in enumerate(candidates, 1)]
        changed = [{task: file[task].score(original[task]) for task in self.tasks} for file in files]
        return {task: original[task].score() for task in self.tasks}, changed


def as_questions(tasks: Paths | None, limit: int | None) -> dict[str, Questions]:
    if not (given := as_list(tasks or [])):
        if limit is not None:
            raise InputError("--limit counts the questions of tasks. Give --tasks too, or drop it.")
        return {}
    sources, count = list(map(_source, given)), None if limit is None else as_count(limit, "--limit", 1, MAX_LIMIT)
    try:
        import_module("..score.tasks", __package__)
    except ImportError as error:
        raise InputError(
            f'--tasks needs lm-eval ({brief(error)}). Run `pip install ".[tasks]"` in the project\'s folder.'
        ) from error
    return read_questions(sources, count)


def _source(given: PathLike) -> str | Path:
    name = os.fspath(given).strip().lower().replace("-", "_")
    if isinstance(given, str) and name in ON_THE_HUB:
        return name
    if not os.path.isfile(path := as_path(given)):  # noqa: PTH113 (pathlib raises on names that are too long)
        raise InputError(
            f"{path} is neither a task nor a file.{nearest(name, ON_THE_HUB)} "
            f"Give JSON Lines files, or names from {', '.join(ON_THE_HUB)}, with spaces between them."
        )
    return path


def exam_of(tasks: dict[str, Questions], source: Source, machine: Machine) -> Exam:
    """Refuses a model that does not fit in memory whole."""
    traced = trace(Stack(source.config, torch.float32))
    cache = sum(each.bytes_as("F32", LONGEST) for each in traced.caches) + traced.state_bytes
    written = len(tasks["gsm8k"].rows) if "gsm8k" in tasks else 0
    together = max(FEWEST_TOGETHER, min(MOST_TOGETHER, written, CACHE_BYTES // max(1, cache)))
    weights = 4 * sum(map(math.prod, (source.shapes | {HEAD: source.shape(HEAD)}).values()))
    try:
        machine.check_memory(PROGRAM_BYTES + LM_EVAL_BYTES + ENCODING_BYTES + weights + (together + 1) * cache)
    except InputError as error:
        raise type(error)(f"Tasks hold the whole model in float32, which is {gigabytes(weights)}. {error}") from None
    return Exam(tasks, source, machine, together)
