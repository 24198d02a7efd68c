"""What the verbs that write or score model files return. `--json` prints these."""

from collections.abc import Iterator

from pydantic import BaseModel, Field

from ..formats.inspection import Total
from ..score.values import Score, TaskScore
from .summaries import Grid


class Written(BaseModel):
    path: str  # the first part, if it is split
    parts: list[str] = []  # if it is split
    bytes: int  # of all parts
    bits_per_weight: float  # of all stored tensors, over the original's parameter count
    types: dict[str, Total]


class Built(Written):
    predicted_kl: float | None  # none without calibration
    guessed: bool = False  # whether that comes from a prior or another model's profile
    measured_kl: float  # of the file as read back, on held-out windows
    measured_kl_error: float | None
    cache: dict[str, int] = {}  # how many layers' keys or values have each type, if the plan chose them
    memory: dict[str, int] = {}  # bytes by place, if the plan is for a machine
    command: list[str]  # runs the file


class Ran(Written):
    program: str
    matrix_bits_per_weight: float  # of the layers' matrices alone
    steps: list[str]  # the first layer's network after each step, if it was asked for


class Imatrix(BaseModel):
    path: str
    tokens: int


class FileScore(Score):
    """Over all texts together."""

    path: str  # or its name on the hub
    bytes: int
    texts: dict[str, Score]
    cache: dict[str, int] = Field(default_factory=dict)  # how many layers read keys or values of each quantized type
    tasks: dict[str, TaskScore] = Field(default_factory=dict)


class Evaluation(BaseModel):
    model: str
    context: int  # tokens in a whole window
    files: list[FileScore]
    tasks: dict[str, TaskScore] = {}  # the original's

    def summary(self) -> Iterator[str | Grid]:
        rows = [
            (
                *(file.path, name, f"{file.bytes:,}", s.windows, with_error(s.kl, s.kl_error), f"{s.kl_99:.4f}"),
                *(f"{s.perplexity:.3f}", f"{s.original_perplexity:.3f}", f"{s.top1:.1%}"),
            )
            for file in self.files
            for name, s in [*file.texts.items(), *([("all", file)] if len(file.texts) > 1 else [])]
        ]
        yield Grid(["File", "Text", "Bytes", "Windows", "KL", "KL 99%", "Perplexity", "Original", "Top-1"], rows, 2)
        for file in self.files:
            if file.cache:
                yield f"Cache of {file.path}: " + ", ".join(f"{kind} ({n})" for kind, n in sorted(file.cache.items()))
        if self.tasks:
            yield ""
            yield Grid(["Task", "File", "Questions", "Shots", "Accuracy", "Change"], list(self._task_rows()), 2)

    def _task_rows(self) -> Iterator[tuple[object, ...]]:
        for task, original in self.tasks.items():
            for name, s in [("original", original), *((file.path, file.tasks[task]) for file in self.files)]:
                change = "" if s.change is None else "+" * (s.change > 0) + with_error(s.change, s.change_error, ".1%")
                yield task, name, s.questions, s.shots, with_error(s.accuracy, s.error, ".1%"), change


def with_error(value: float, error: float | None, form: str = ".5f") -> str:
    return f"{value:{form}}" if error is None else f"{value:{form}} ± {error:{form}}"
