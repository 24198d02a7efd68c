"""What measuring found: all that planning needs, without the model."""

import base64
import zlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from ..effort import Effort
from ..errors import InputError
from .calibration import Calibration
from .layout import Layout, Tensor, fitting_types
from .rewrite import Rewrite
from .stored import MAX_FILE_BYTES, Stored, load
from .values import Count, ModelId, Seed, Value

Damage = Annotated[float, Field(ge=0, le=1e30)]  # KL, with every other piece exact


class Option(Value):
    """One way to store one piece."""

    program: str
    bytes: Count  # without padding
    damage: Damage
    decode_ops: Count


class Profile(Stored):
    kind: Literal["profile"] = "profile"
    model: ModelId
    layout: Layout
    effort: Effort
    seed: Seed
    options: dict[str, tuple[Option, ...]]  # by piece
    caches: dict[str, dict[str, Damage]] = Field(default_factory=dict)  # by cache, then by type
    calibration: Calibration | None  # without it, damages are only relative
    rewrite: Rewrite | None = None
    guessed: str | None = None  # what its damages come from, if they were not measured on this model
    version: str | None = None  # of the package that made it

    @property
    def damages(self) -> dict[str, dict[str, float]]:
        """By piece, then by type."""
        return {name: {option.program: option.damage for option in menu} for name, menu in self.options.items()}

    def packed(self) -> str:
        """All that a plan does not hold otherwise, as one line."""
        text = self.model_dump_json(include={"layout", "options", "caches", "guessed", "version"})
        return base64.b64encode(zlib.compress(text.encode(), 3)).decode()

    @classmethod
    def unpacked(cls, packed: str, **rest: object) -> Self:
        try:
            text = zlib.decompressobj().decompress(base64.b64decode(packed, validate=True), MAX_FILE_BYTES // 4)
            return cls.model_validate({**from_json(text), **rest})
        except (ValueError, TypeError, zlib.error) as error:
            raise InputError('The plan\'s "measured" is damaged. Make a new plan with `lamq plan`.') from error

    @model_validator(mode="after")
    def _options_match_layout(self) -> Self:
        if strays := self.options.keys() - {piece.name for piece in self.layout.pieces}:
            raise ValueError(f"{min(strays)!r} has options but is not a piece")
        for piece in self.layout.pieces:
            _check_options(piece, self.options.get(piece.name, ()))
        known = {cache.name: set(cache.types(self.layout.native)) for cache in self.layout.caches}
        if self.caches and {name: set(menu) for name, menu in self.caches.items()} != known:
            raise ValueError("the caches that were measured are not those of the layout")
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
