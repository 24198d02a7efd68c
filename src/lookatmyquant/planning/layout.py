"""A GGUF file's tensors before their types are chosen, and what each choice weighs."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Self

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT
from pydantic import Field, model_validator

from ..errors import InputError
from .values import Count, Positive, Sparing, Value

GGUF_MENU = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4"),
    *("Q2_K", "Q3_K", "IQ4_XS", "Q4_0", "IQ4_NL", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"),
    *("BF16", "F16", "F32"),
)

# ggml type name: (weights, bytes) in one block
BLOCKS = {kind.name: sizes for kind, sizes in GGML_QUANT_SIZES.items()}


def padded(size: int) -> int:
    """The room that `size` bytes of tensor data take in a file."""
    return size + -size % GGUF_DEFAULT_ALIGNMENT


class Tensor(Value):
    name: str  # in GGUF
    sources: tuple[str, ...]  # in transformers; a tied table lists the embedding, then the head
    shape: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=4)]  # torch order: the row is last
    fixed: str | None = None  # the ggml type of a tensor that is not a piece

    def fits(self, type_name: str) -> bool:
        return self.shape[-1] % BLOCKS[type_name][0] == 0

    def bytes_as(self, type_name: str) -> int:
        """Without padding."""
        weights, size = BLOCKS[type_name]
        return math.prod(self.shape) // weights * size

    @model_validator(mode="after")
    def _is_storable(self) -> Self:
        if math.prod(self.shape) > 2**40:
            raise ValueError(f"{self.name} has more than the limit of 2^40 weights")
        if self.fixed is not None and not (self.fixed in BLOCKS and self.fits(self.fixed)):
            raise ValueError(f"{self.name} cannot be stored as {self.fixed!r}")
        return self


def fitting_types(tensor: Tensor) -> list[str]:
    """The menu's types whose block divides the tensor's row."""
    return [name for name in GGUF_MENU if tensor.fits(name)]


def check_fits(tensor: Tensor, type_name: str) -> None:
    if not tensor.fits(type_name):
        raise InputError(
            f"{type_name} does not fit {tensor.name}: its blocks of {BLOCKS[type_name][0]} weights do not divide "
            f"rows of {tensor.shape[-1]}. Choose from {', '.join(fitting_types(tensor))}."
        )


class Layout(Sparing):
    optional = ("extra_bytes", "original")

    header_bytes: Count  # everything before the first tensor's data
    extra_bytes: Count = 0  # the part of that which llama.cpp's own files do not have
    parameters: Positive  # of the original model
    architecture: str = "llama"  # llama.cpp's name for it
    layers: Positive  # with any for multi-token prediction
    query_groups: Positive  # heads for each key-value head, in the first layer
    tensors: tuple[Tensor, ...]
    original: "Layout | None" = None  # of a model that has been rewritten; llama.cpp's own files have that one

    @property
    def pieces(self) -> tuple[Tensor, ...]:
        """The tensors whose type a plan chooses."""
        return tuple(tensor for tensor in self.tensors if tensor.fixed is None)

    @property
    def fixed_bytes(self) -> int:
        """The part of the file that no plan changes."""
        return self.header_bytes + sum(padded(t.bytes_as(t.fixed)) for t in self.tensors if t.fixed)

    def with_extra(self, size: int) -> Self:
        return self.model_copy(update={key: getattr(self, key) + size for key in ("header_bytes", "extra_bytes")})

    def file_bytes(self, types: Mapping[str, str]) -> int:
        """The file's size. `types` names every piece; a fixed tensor that it leaves out keeps its own type."""
        types = {**{t.name: t.fixed for t in self.tensors if t.fixed}, **types}
        return self.header_bytes + sum(padded(t.bytes_as(types[t.name])) for t in self.tensors)

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        for name, count in Counter(tensor.name for tensor in self.tensors).items():
            if count > 1:
                raise ValueError(f"{name} is listed {count} times")
        return self
