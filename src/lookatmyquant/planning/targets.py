"""Devices, as prices: cost = stored bits / batch + decode operations · c / batch + context · cache bits."""

import os
import tomllib
from pathlib import Path
from statistics import median
from typing import Annotated

from pydantic import Field, ValidationError, field_validator

from ..errors import InputError
from ..files import read_text
from .layout import Layout, Tensor, padded
from .menus import EXACT_CACHE, FLOATS, decode_ops, known_type
from .names import nearest
from .stored import first_fault
from .values import Value

MAX_FILE_BYTES = 2**20
MAX_CONTEXT = 2**24

Rate = Annotated[float, Field(ge=0, le=10_000)]


class Target(Value):
    batch: Annotated[int, Field(ge=1, le=2**16)] = 1  # sequences that share one read of the weights
    context: Annotated[int, Field(ge=0, le=MAX_CONTEXT)] = 0  # tokens in each one's cache
    bits_per_operation: Rate = 0
    operations: dict[str, Rate] = Field(default_factory=dict)  # for each weight, by type, in place of the assumed ones
    timed: bool = False  # the operations were measured, so no other type can be weighed against them

    @field_validator("operations")
    @classmethod
    def _are_types(cls, operations: dict[str, float]) -> dict[str, float]:
        known = {known_type(name, "a type"): count for name, count in operations.items()}
        if len(known) < len(operations):
            raise ValueError("a type is listed twice")
        return known

    def knows(self, kind: str) -> bool:
        return not self.timed or kind in self.operations

    def work(self, tensor: Tensor, kind: str) -> float:
        """The price of decoding for one token, in bits."""
        operations = self.operations.get(kind, decode_ops(kind))
        return self.bits_per_operation * operations * tensor.weights * (1 - tensor.idle)

    def price(self, tensor: Tensor, kind: str) -> int:
        """In bits, for one step of the whole batch."""
        return 8 * padded(tensor.bytes_as(kind)) + round(self.work(tensor, kind))

    def time(self, tensor: Tensor, kind: str) -> int:
        """Likewise, but only of the weights that a token reads."""
        return round(8 * tensor.bytes_as(kind) * (1 - tensor.idle) + self.work(tensor, kind))

    def fixed_price(self, layout: Layout) -> int:
        """Of all that no plan changes."""
        state = 8 * self.batch * layout.state_bytes * bool(self.context)
        return state + sum(self.price(tensor, tensor.fixed) for tensor in layout.tensors if tensor.fixed)

    def uniform_price(self, layout: Layout, bits: float) -> int:
        """Of a model whose weights all take `bits` in a scalar code, with a 16-bit cache."""
        usual = median([count for kind, count in self.operations.items() if kind not in FLOATS] or [decode_ops("LM4")])
        work = sum(self.bits_per_operation * usual * piece.weights * (1 - piece.idle) for piece in layout.pieces)
        cache = sum(8 * self.batch * cache.bytes_as(EXACT_CACHE, self.context) for cache in layout.caches)
        stored = 8 * (layout.fixed_bytes - layout.header_bytes)  # already among the bits
        return int(bits * layout.parameters + work) + cache + self.fixed_price(layout) - stored


DISK = Target()
TARGETS = {
    "disk": DISK,
    "laptop": Target(context=2048),
    "server": Target(batch=32, context=16384),
    "compute": Target(context=2048, bits_per_operation=2),
}


def target_file(value: str | os.PathLike[str]) -> Path | None:
    """None for a built-in name."""
    return None if str(value).strip().lower() in TARGETS else Path(os.path.expanduser(value))  # noqa: PTH111


def read_target(value: str | os.PathLike[str]) -> Target:
    """A built-in name, or a TOML file."""
    if not (path := target_file(value)):
        return TARGETS[str(value).strip().lower()]
    if not path.suffix and not os.path.exists(path):  # noqa: PTH110 (pathlib raises on names that are too long)
        hint = nearest(str(value).lower(), TARGETS)
        raise InputError(f"{str(value)!r} is not a target.{hint} Choose from {', '.join(TARGETS)}, or a TOML file.")
    text = read_text(path, MAX_FILE_BYTES)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from error
    fields = {key.lower(): value for key, value in document.items()}
    way_out = f"A target sets some of {', '.join(Target.model_fields)}."
    if not fields or len(fields) < len(document):
        raise InputError(f"{path} {'gives a key twice' if fields else 'is empty'}. {way_out}")
    try:
        return Target.model_validate(fields, strict=True)
    except ValidationError as error:
        raise InputError(f"{path} is not a valid target: {first_fault(error)}. {way_out}") from error
