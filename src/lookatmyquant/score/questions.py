"""A task's questions, from the hub or from a JSON Lines file with the same fields."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from ..errors import InputError
from ..model.loading import brief
from ..progress import say
from ..text.records import read_records

MAX_BYTES = 256 * 2**20  # the largest of these tasks takes 12 MB
SHOTS = 5  # worked examples before each GSM8K question, as in lm-eval
EXAMPLES = re.compile(r"(?<![a-z])train", re.IGNORECASE)  # in the name of a file of them

Row = dict[str, Any]
Text = Annotated[str, Field(pattern=r"\S")]
OneOfFour = Annotated[int, Field(ge=0, le=3)]


class Gsm8k(BaseModel):
    question: Text
    answer: Annotated[str, Field(pattern="#### ")]


class Mmlu(BaseModel):
    question: Text
    subject: str
    choices: tuple[str, str, str, str]
    answer: OneOfFour


class ArcChoices(BaseModel):
    text: list[Text]
    label: list[str]


class Arc(BaseModel):
    question: Text
    choices: ArcChoices
    answerKey: str

    @model_validator(mode="after")
    def _has_its_answer(self) -> Self:
        if self.answerKey not in self.choices.label or len(self.choices.label) != len(self.choices.text):
            raise ValueError("answerKey must be one of the labels, and each label needs a text")
        return self


class HellaSwag(BaseModel):
    activity_label: str
    ctx_a: str
    ctx_b: str
    endings: tuple[Text, Text, Text, Text]
    label: OneOfFour


class PreparedHellaSwag(BaseModel):
    """With its prompts made and its tags removed already."""

    query: Text
    endings: tuple[Text, Text, Text, Text]
    label: OneOfFour


# A file is of the first form whose fields it has.
FORMS: dict[type[BaseModel], str] = {
    Arc: "arc_challenge",
    Mmlu: "mmlu",
    HellaSwag: "hellaswag",
    PreparedHellaSwag: "hellaswag",
    Gsm8k: "gsm8k",
}
ON_THE_HUB = {
    "gsm8k": ("openai/gsm8k", "main", "test"),
    "mmlu": ("cais/mmlu", "all", "test"),
    "arc_challenge": ("allenai/ai2_arc", "ARC-Challenge", "test"),
    "hellaswag": ("Rowan/hellaswag", None, "validation"),
}


@dataclass(frozen=True)
class Questions:
    rows: list[Row]
    examples: list[Row]


def read_questions(given: Sequence[str | Path], limit: int | None) -> dict[str, Questions]:
    """The first `limit` of each task. A string is one of ON_THE_HUB, and is fetched once all files have been read."""
    sources: dict[str, str | Path] = {}
    files = {each: _from_file(each) for each in given if isinstance(each, Path)}
    examples = [path for path, (task, _) in files.items() if task == "gsm8k" and EXAMPLES.search(path.name)]
    for each in (each for each in given if each not in examples):
        task = files[each][0] if isinstance(each, Path) else each
        if sources.setdefault(task, each) != each:
            raise InputError(f"{sources[task]} and {each} are both {task}. Give one of them, or join the files.")
    if examples and "gsm8k" not in sources:
        raise InputError(f"{examples[0]} is named as GSM8K's worked examples. Give its test questions as well.")
    found = {}
    for task, each in sources.items():
        rows, worked = files[each][1] if isinstance(each, Path) else _from_hub(*ON_THE_HUB[task]), []
        if each == "mmlu":  # it is in order of subject, so its first questions are all algebra
            random.Random(0).shuffle(rows)
        if task == "gsm8k" and examples:
            worked = [row for path in examples for row in files[path][1]][:SHOTS]
        elif each == "gsm8k":
            worked = _from_hub(*ON_THE_HUB[task][:2], "train")[:SHOTS]
        elif task == "gsm8k":
            kept = len(rows) - min(SHOTS, len(rows) // 2)
            rows, worked = rows[:kept], rows[kept:]
            say(
                f"The last {len(worked)} problems of {each} are the worked examples, and are not scored. "
                'To use others, add a file of them with "train" in its name.'
            )
        found[task] = Questions(rows[:limit], worked)
    return found


def _from_file(path: Path) -> tuple[str, list[Row]]:
    form, rows = None, []
    for record, where in read_records(path, MAX_BYTES):
        if not isinstance(record, dict):
            raise InputError(f"{where} is not a JSON object. Write one question a line.")
        form = form or next((each for each in FORMS if record.keys() >= set(map(str.lower, each.model_fields))), None)
        if form is None:
            wanted = "; ".join(f"{task} has {', '.join(each.model_fields)}" for each, task in FORMS.items())
            raise InputError(f"The fields of {path} are not those of any task. Rename them: {wanted}.")
        try:
            rows.append(form(**{name: record.get(name.lower()) for name in form.model_fields}).model_dump(mode="json"))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
            raise InputError(f"{where} is not a {FORMS[form]} question ({cause}). Correct it.") from error
    if form is None:
        raise InputError(f"{path} holds no questions. Give a JSON Lines file with one on each line.")
    return FORMS[form], rows


def _from_hub(repository: str, subset: str | None, split: str) -> list[Row]:
    import datasets  # from version 4 on, it runs no dataset's own code

    try:
        return datasets.load_dataset(repository, subset, split=split).to_list()
    except Exception as error:  # it passes on the errors of its HTTP and storage libraries
        raise InputError(
            f"The dataset {repository} is not cached, and cannot be downloaded ({brief(error)}). "
            "Check the connection, or give its questions as a JSON Lines file."
        ) from error
