"""The manifest of a native file, which says how its bytes make up each parameter. Reading it does not load torch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, ValidationError, model_validator
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from ..planning.values import Positive, Value
from .inspection import Inspection, StoredTensor, summarised

FORMAT: Final = 1
KEY = "lookatmyquant"  # of the manifest, in safetensors' metadata
MAX_WEIGHTS_A_BYTE = 2**12  # rank 1 of an 8192 × 8192 matrix is half of this

Length = Annotated[int, Field(ge=1, le=2**31)]
FILE_NAME = r'^(additional_chat_templates/)?[^/\\:<>"|?*\x00-\x1f]{1,60}\.(json|jinja|model|txt)$'


class StoredNode(Value):
    """See `grammar.nodes.Link`. Shapes are [columns, rows]."""

    role: Literal["codes", "zero", "scale", "order", "hadamard", "basis"]
    type: Annotated[str, Field(max_length=10_000)]
    shape: tuple[Length, Length]
    axis: Literal[0, 1] = 0
    group: Length = 1

    def around(self, inner: list[int]) -> list[int] | None:
        """The shape once it is joined to `inner`, or None if the two do not fit."""
        if self.role in ("zero", "scale"):
            fits = self.shape[0] in (1, -(-inner[0] // self.group)) and self.shape[1] in (1, inner[1])
            return inner if fits and (self.shape[0] == 1 or self.group <= inner[0]) else None
        if self.role == "basis":
            fits = inner[self.axis] == self.shape[1] <= self.shape[0]
            return [*inner[: self.axis], self.shape[0], *inner[self.axis + 1 :]] if fits else None
        joins = self.role == "hadamard" or (self.role == "order" and self.axis == 0)
        return inner if joins and self.shape == (inner[self.axis], 1) else None


class StoredParameter(Value):
    shape: Annotated[tuple[Length, ...], Field(max_length=4)]  # as transformers has it
    nodes: Annotated[tuple[StoredNode, ...], Field(min_length=1, max_length=1024)]

    @model_validator(mode="after")
    def _nodes_fit(self) -> Self:
        codes, *outer = self.nodes
        shape = list(codes.shape) if codes.role == "codes" else None
        for node in outer:
            shape = shape and node.around(shape)
        if shape != [math.prod(self.shape[1:]), math.prod(self.shape[:1])]:
            raise ValueError("its nodes do not make up its shape")
        return self


class Manifest(Value):
    format: Literal[1]
    checksum: Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
    model: str
    program: str
    original_parameters: Positive
    files: Annotated[tuple[Annotated[str, Field(pattern=FILE_NAME)], ...], Field(max_length=256)]
    parameters: dict[str, StoredParameter]

    @property
    def entries(self) -> list[str]:
        """The names of the file's uint8 arrays, in the order that they are written."""
        nodes = [entry(name, i) for name, parameter in self.parameters.items() for i in range(len(parameter.nodes))]
        return [*map(entry, self.files), *nodes]

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


def entry(name: str, node: int | None = None) -> str:
    return f"file:{name}" if node is None else f"{name}:{node}"


def damaged(path: Path, reason: object) -> InputError:
    return InputError(f"{path} is damaged: {str(reason)[:300]!r}. Download it again, or remake it with `lamq run`.")


@contextmanager
def opened(path: Path) -> Iterator[tuple[Manifest, Any]]:
    """The manifest and the open safetensors file, once they are known to agree."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        with safe_open(path, framework="numpy", backend="pread") as file:
            manifest = _manifest(path, (file.metadata() or {}).get(KEY))
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            flat = all(view.get_dtype() == "U8" and len(view.get_shape()) == 1 for view in views.values())
            if not flat or sorted(views) != sorted(manifest.entries):
                raise damaged(path, "its arrays are not those that its manifest lists")
            weights = sum(math.prod(parameter.shape) for parameter in manifest.parameters.values())
            if weights > MAX_WEIGHTS_A_BYTE * path.stat().st_size:
                raise damaged(path, f"it is far too small to hold {weights} weights")
            yield manifest, file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a native file, or is cut short. Give a file from `lamq run`.") from error


def inspect_native(path: Path) -> Inspection:
    """A parameter's type is that of its codes, and its bytes include all of its nodes."""
    with opened(path) as (manifest, file):
        sizes = {name: file.get_slice(name).get_shape()[0] for name in file.offset_keys()}
    total = path.stat().st_size
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=total - sum(sizes.values())), strict=False))
    tensors = []
    for name, parameter in manifest.parameters.items():
        size, start = sum(sizes[entry(name, i)] for i in range(len(parameter.nodes))), starts[entry(name, 0)]
        type = parameter.nodes[0].type
        tensors.append(StoredTensor(name=name, type=type, shape=parameter.shape, bytes=size, offset=start))
    metadata = manifest.model_dump(mode="json", exclude={"parameters"})
    return summarised(path, total, total - sum(tensor.bytes for tensor in tensors), metadata, tensors)


def _manifest(path: Path, text: str | None) -> Manifest:
    if text is None:
        raise InputError(f"{path} is a plain safetensors file, not a native one. Give a file from `lamq run`.")
    try:
        return Manifest.model_validate_json(text, strict=True)
    except ValidationError as error:
        fault = next((fault for fault in error.errors() if fault["loc"] == ("format",)), error.errors()[0])
    if fault["loc"] == ("format",) and type(version := fault["input"]) is int and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade lookatmyquant.")
    raise damaged(path, f"{' > '.join(map(str, ['manifest', *fault['loc']]))}: {fault['msg']}")
