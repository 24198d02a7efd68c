"""A file's tensors before their types are chosen, and what each choice weighs."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Self

from gguf import GGUF_DEFAULT_ALIGNMENT
from pydantic import Field, model_validator

from ..errors import InputError
from .caches import Cache
from .menus import BAND, BLOCKS, FLOATS, GGUF_MENU, NATIVE_CODES, NATIVE_MENU, STRIDE, TRELLISES
from .values import Count, Positive, Sparing


def padded(size: int) -> int:
    """The room that `size` bytes of tensor data take in a file."""
    return size + -size % GGUF_DEFAULT_ALIGNMENT


def layer_of(name: str) -> int | None:
    """Of a GGUF tensor."""
    return int(found[1]) if (found := re.match(r"blk\.([0-9]{1,9})\.", name)) else None


class Coding(Sparing):
    """How a native file stores a piece."""

    optional = ("table", "programs")

    parts: Positive  # each has a Hadamard transform of its own
    table: bool = False  # each part's mean row is then stored too
    programs: dict[str, Count] = Field(default_factory=dict)  # the bytes that users' own programs take


class Tensor(Sparing):
    optional = ("idle", "native")

    name: str  # in GGUF; or in transformers, with "#" and a number if it is a bucket of rows or a group of experts
    sources: tuple[str, ...]  # in transformers; a tied table lists the embedding, then the head
    shape: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=4)]  # torch order: the row is last
    fixed: str | None = None  # the ggml type of a tensor that is not a piece
    idle: Annotated[float, Field(ge=0, le=1)] = 0  # the share of its weights that one token is not multiplied by
    native: Coding | None = None

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    def fits(self, type_name: str) -> bool:
        if not self.native:
            return type_name in BLOCKS and self.shape[-1] % BLOCKS[type_name][0] == 0
        if type_name in TRELLISES:  # at one bit, a token that calibration never saw would be lost
            tiled = self.shape[-1] % STRIDE == 0 and math.prod(self.shape[-2:-1]) % BAND == 0
            return tiled and not (self.native.table and TRELLISES[type_name] == 1)
        return type_name in NATIVE_MENU or type_name in self.native.programs

    def bytes_as(self, type_name: str) -> int:
        """Without padding."""
        if not self.native or type_name in FLOATS:
            weights, size = BLOCKS[type_name]
            return self.weights // weights * size
        if type_name not in NATIVE_CODES:
            return self.native.programs[type_name]
        width = self.shape[-1]
        shared = -(-width // 8) + 2 * width * self.native.table + (width % 8 > 0)  # the last may end within a byte
        return self.weights * NATIVE_CODES[type_name] // 8 + 2 * self.weights // width + self.native.parts * shared

    @model_validator(mode="after")
    def _is_storable(self) -> Self:
        if self.weights > 2**40:
            raise ValueError(f"{self.name} has more than the limit of 2^40 weights")
        if self.fixed is not None and not self.fits(self.fixed):
            raise ValueError(f"{self.name} cannot be stored as {self.fixed!r}")
        return self


def fitting_types(tensor: Tensor) -> list[str]:
    """The menu's types that suit the tensor's shape."""
    menu = (*NATIVE_MENU, *tensor.native.programs) if tensor.native else GGUF_MENU
    return [name for name in menu if tensor.fits(name)]


def check_fits(tensor: Tensor, type_name: str) -> None:
    if tensor.fits(type_name):
        return
    if not tensor.native and type_name in GGUF_MENU:
        reason = f"its blocks of {BLOCKS[type_name][0]} weights do not divide rows of {tensor.shape[-1]}"
    elif tensor.native and type_name in TRELLISES:
        reason = f"a trellis needs a multiple of {BAND} rows and of {STRIDE} columns, and a table needs two bits"
        reason += " (a later pin such as '*#0=LM4' can set the first bucket apart)" * tensor.native.table
    else:
        reason = f"it is not on its menu in a {'native' if tensor.native else 'GGUF'} file"
    raise InputError(
        f"{type_name} does not fit {tensor.name}: {reason}. Choose from {', '.join(fitting_types(tensor))}."
    )


class Layout(Sparing):
    optional = ("extra_bytes", "original", "native", "caches", "state_bytes", "context")

    header_bytes: Count  # everything before the first tensor's data; for a native file, the most that it can be
    extra_bytes: Count = 0  # the part of that which llama.cpp's own files do not have
    parameters: Positive  # of the original model
    architecture: str = "llama"  # llama.cpp's name for it; for a native file, transformers'
    layers: Annotated[int, Field(ge=1, le=2**16)]  # with any for multi-token prediction
    query_groups: Positive  # heads for each key-value head, in the first layer
    tensors: tuple[Tensor, ...]
    native: bool = False
    caches: tuple[Cache, ...] = ()
    state_bytes: Count = 0  # of recurrent layers, for one sequence
    context: Count = 0  # the most tokens that it was trained for, if that is known
    original: "Layout | None" = None  # of llama.cpp's own files, if this one is native or has been rewritten

    @property
    def pieces(self) -> tuple[Tensor, ...]:
        """The tensors whose type a plan chooses."""
        return tuple(tensor for tensor in self.tensors if tensor.fixed is None)

    @property
    def fixed_bytes(self) -> int:
        """The part of the file that no plan changes."""
        return self.header_bytes + sum(padded(t.bytes_as(t.fixed)) for t in self.tensors if t.fixed)

    @property
    def stock(self) -> "Layout":
        """That of llama.cpp's own files of this model."""
        if self.native and not self.original:
            raise InputError(f"llama.cpp's files of a {self.architecture} model are not known. Give --size or --bpw.")
        return self.original or self

    def with_extra(self, size: int) -> Self:
        return self.model_copy(update={key: getattr(self, key) + size for key in ("header_bytes", "extra_bytes")})

    def file_bytes(self, types: Mapping[str, str]) -> int:
        """The file's size. `types` names every piece; a fixed tensor that it leaves out keeps its own type."""
        types = {**{t.name: t.fixed for t in self.tensors if t.fixed}, **types}
        return self.header_bytes + sum(padded(t.bytes_as(types[t.name])) for t in self.tensors)

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        for name, count in Counter(each.name for each in (*self.tensors, *self.caches)).items():  # type: ignore[attr-defined]
            if count > 1:
                raise ValueError(f"{name} is listed {count} times")
        return self
