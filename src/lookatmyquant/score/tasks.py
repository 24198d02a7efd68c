"""Tasks through lm-eval, which makes the prompts and marks the answers. Only this file needs it installed."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.evaluator import evaluate
from lm_eval.tasks._yaml_loader import load_yaml

from ..errors import InputError
from ..model.source import Source
from ..progress import track, warn
from ..text.tokens import first_tokens, text_tokens, window_length
from .answers import Answerer, Tokens
from .questions import Questions
from .values import TaskScore

# lm-eval's own definition of each task, and the metric that is usually quoted.
DEFINITIONS = {
    "gsm8k": ("gsm8k/gsm8k.yaml", "exact_match,strict-match"),
    "mmlu": ("mmlu/default/_default_template_yaml", "acc"),
    "arc_challenge": ("arc/arc_challenge.yaml", "acc_norm"),
    "hellaswag": ("hellaswag/hellaswag.yaml", "acc_norm"),
}
# It has a task for each subject, which differ only in this line.
MMLU_OPENING = "The following are multiple choice questions (with answers) about {{subject.replace('_', ' ')}}.\n\n"


@dataclass(frozen=True)
class Marks:
    """One model's on one task."""

    shots: int
    metric: str
    by_metric: dict[str, list[float]]  # 0 or 1 for each question

    def score(self, original: "Marks | None" = None) -> TaskScore:
        marks = self.by_metric[self.metric]
        changes = [a - b for a, b in zip(marks, original.by_metric[self.metric], strict=True)] if original else []
        return TaskScore(
            questions=len(marks),
            shots=self.shots,
            metric=self.metric,
            accuracy=statistics.fmean(marks),
            error=_error(marks),
            metrics={name: statistics.fmean(values) for name, values in self.by_metric.items()},
            change=statistics.fmean(changes) if changes else None,
            change_error=_error(changes),
        )


def _error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def marked(tasks: Mapping[str, Questions], source: Source, answerer: Answerer, who: str) -> dict[str, Marks]:
    found = {}
    for name, questions in tasks.items():
        model, by_metric = _Model(source, answerer, f"{name}, {who}"), defaultdict(list)
        for sample in evaluate(model, {name: _Task(name, questions)}, bootstrap_iters=0)["samples"][name]:
            for metric in sample["metrics"]:
                by_metric[f"{metric},{sample['filter']}".removesuffix(",none")].append(float(sample[metric]))
        if model.cut:
            warn(f"Some prompts of {name} are longer than the model's context, and lose their start.")
        found[name] = Marks(len(questions.examples), DEFINITIONS[name][1], dict(by_metric))
    return found


class _Task(ConfigurableTask):
    """lm-eval's task on questions that are at hand, without its progress bars."""

    def __init__(self, name: str, questions: Questions) -> None:
        config, self._rows = load_yaml(Path(lm_eval.tasks.__file__).parent / DEFINITIONS[name][0]), questions.rows
        config |= {"task": name, "test_split": "test", "fewshot_split": None, "num_fewshot": len(questions.examples)}
        config["fewshot_config"] = {"sampler": "first_n", "samples": questions.examples}
        if name == "mmlu":
            config["description"] = MMLU_OPENING
        if "query" in self._rows[0]:
            config |= {"process_docs": None, "doc_to_choice": "endings"}
        with redirect_stderr(io.StringIO()):
            super().__init__(config=config)

    def download(self, *_: Any, **__: Any) -> None:
        rows = datasets.Dataset.from_list(self._rows)
        self.dataset = {"test": self.config.process_docs(rows) if self.config.process_docs else rows}
        self.config.process_docs = None  # or it would be run again each time that the questions are asked for

    def build_all_requests(self, **options: Any) -> None:
        with redirect_stderr(io.StringIO()):
            super().build_all_requests(**options)


class _Model(TemplateLM):
    """Tokenizes, cuts and stops as lm-eval does for a transformers model."""

    def __init__(self, source: Source, answerer: Answerer, label: str) -> None:
        super().__init__()
        self._source, self._answerer, self._label, self.cut = source, answerer, label, False
        self._first = first_tokens(source.tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self._source.tokenizer.eos_token_id

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self._first + text_tokens(self._source.tokenizer, string)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[tuple[Any, Tokens, Tokens]], **_: Any) -> list[tuple[float, bool]]:
        by_prompt, found = defaultdict(list), dict[int, tuple[float, bool]]()
        for i, (_texts, prompt, choice) in enumerate(requests):
            by_prompt[tuple(self._fitted(prompt, len(choice) - 1))].append(i)
        for prompt, places in track(by_prompt.items(), self._label):
            found.update(zip(places, self._answerer.likelihoods(prompt, [requests[i][2] for i in places]), strict=True))
        return [found[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        raise NotImplementedError("none of the four tasks asks for it")

    def generate_until(self, requests: list[Any]) -> list[str]:
        decode, stops = self._source.tokenizer.backend_tokenizer.decode, requests[0].args[1]["until"]

        def finished(answer: Tokens) -> bool:
            ended = len(answer) == DEFAULT_MAX_GEN_TOKS or answer[-1] in self._source.stop_tokens
            return ended or any(map(decode(answer, skip_special_tokens=False).__contains__, stops))

        prompts = [self._fitted(self.tok_encode(request.args[0]), DEFAULT_MAX_GEN_TOKS) for request in requests]
        texts = [decode(answer) for answer in self._answerer.written(prompts, finished, self._label)]
        return [min((text.split(stop)[0] for stop in stops), key=len) for text in texts]

    def _fitted(self, prompt: Tokens, answer: int) -> Tokens:
        """As much of its end as leaves room for this many tokens."""
        room = window_length(self._source, len(prompt) + answer) - answer
        if room < 1:
            raise InputError(
                f"The context of {self._source.name} is too short for an answer of {answer:,} tokens "
                f"({self._label}). Leave that task out."
            )
        self.cut |= room < len(prompt)
        return prompt[-room:]
