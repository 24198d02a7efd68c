"""What measuring found: all that planning needs, without the model."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..effort import Effort
from .calibration import Calibration
from .layout import Layout, Tensor, fitting_types
from .rewrite import Rewrite
from .stored import Stored, load
from .values import Count, ModelId, Seed, Value


class Option(Value):
    """One way to store one piece."""

    program: str
    bytes: Count  # without padding
    damage: Annotated[float, Field(ge=0, le=1e30)]  # KL, with every other piece exact
    decode_ops: Count


class Profile(Stored):
    kind: Literal["profile"] = "profile"
    model: ModelId
    layout: Layout
    effort: Effort
    seed: Seed
    options: dict[str, tuple[Option, ...]]  # by GGUF name
    calibration: Calibration | None  # without it, damages are only relative
    rewrite: Rewrite | None = None

    @model_validator(mode="after")
    def _options_match_layout(self) -> Self:
        if strays := self.options.keys() - {piece.name for piece in self.layout.pieces}:
            raise ValueError(f"{min(strays)!r} has options but is not a piece")
        for piece in self.layout.pieces:
            _check_options(piece, self.options.get(piece.name, ()))
        return self


def _check_options(piece: Tensor, options: tuple[Option, ...]) -> None:
    if not options:
        raise ValueError(f"{piece.name} has no options")
    if len({option.program for option in options}) < len(options):
        raise ValueError(f"{piece.name} lists an option twice")
    sizes = {name: piece.bytes_as(name) for name in fitting_types(piece)}
    for option in options:
        if option.program not in sizes:
            raise ValueError(f"{piece.name} cannot be stored as {option.program!r}")
        if option.bytes != sizes[option.program]:
            raise ValueError(
                f"{piece.name} takes {sizes[option.program]} bytes as {option.program}, not {option.bytes}"
            )


def load_profile(path: Path | str) -> Profile:
    return load(Profile, Path(path))
