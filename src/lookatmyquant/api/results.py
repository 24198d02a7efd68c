"""What the verbs return. `--json` prints these."""

from pydantic import BaseModel

from ..formats.inspection import Total
from ..score.values import Score


class Written(BaseModel):
    path: str  # the first part, if it is split
    parts: list[str] = []  # if it is split
    bytes: int  # of all parts
    bits_per_weight: float  # of all stored tensors, over the original's parameter count
    types: dict[str, Total]


class Built(Written):
    predicted_kl: float | None  # none without calibration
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

    path: str
    bytes: int
    texts: dict[str, Score]


class Evaluation(BaseModel):
    model: str
    files: list[FileScore]
