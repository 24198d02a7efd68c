"""A type for every piece, and all else that building needs. Users may edit it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..effort import Effort
from ..errors import InputError
from .calibration import Calibration
from .layout import GGUF_MENU, Layout, check_fits
from .names import known_name, nearest
from .rewrite import Rewrite
from .stock import known_recipe
from .stored import Stored, load
from .values import Count, ModelId, Seed


class Plan(Stored):
    kind: Literal["plan"] = "plan"
    model: ModelId
    budget: str  # as a user would type it
    like: Annotated[str, AfterValidator(known_recipe)] | None
    max_kl: Annotated[float, Field(gt=0)] | None
    pins: tuple[str, ...]  # kept for planning again, if the built file misses max_kl
    max_bytes: Count | None  # the ceiling on the file
    bytes: Count  # this and predicted_kl describe the plan as it was made, before any edit
    predicted_kl: Annotated[float, Field(ge=0)] | None
    effort: Effort
    seed: Seed
    pieces: dict[str, str]  # GGUF name: program
    calibration: Calibration | None
    rewrite: Rewrite | None = None

    @model_validator(mode="after")
    def _max_kl_can_be_checked(self) -> Self:
        if self.max_kl is not None and self.calibration is None:
            raise ValueError("max_kl needs calibration")
        return self

    def types_for(self, layout: Layout) -> dict[str, str]:
        """The ggml type of every piece of `layout`, refusing a plan that cannot be built as it stands."""
        pieces = {piece.name: piece for piece in layout.pieces}
        for name in self.pieces:
            if name not in pieces:
                raise InputError(
                    f"The plan lists {name!r}, which is not a piece of this model."
                    f"{nearest(name, pieces.keys() - self.pieces.keys())} Correct or remove that line."
                )
        types = {}
        for name, piece in pieces.items():
            if name not in self.pieces:
                raise InputError(f'The plan has no type for {name}. Add a line such as "{name}": "F16" under "pieces".')
            types[name] = known_name(self.pieces[name], GGUF_MENU, f"a type that {name} can take")
            check_fits(piece, types[name])
        size = layout.file_bytes(types)
        if self.max_bytes is not None and size > self.max_bytes:
            raise InputError(
                f"The plan's types make a file of {size:,} bytes, over its ceiling of {self.max_bytes:,}. "
                f'Choose smaller types, or set "max_bytes" in the plan to {size} or to null.'
            )
        return types


def load_plan(path: Path | str) -> Plan:
    return load(Plan, Path(path))
