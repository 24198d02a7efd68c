"""The manifest of a native file, which says how its bytes make up each parameter. Reading it does not load torch."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator
from safetensors import SafetensorError, safe_open

from ...errors import InputError
from ...planning.menus import NATIVE_CACHES
from ...planning.values import Positive, Value
from ..inspection import Inspection, StoredTensor, summarised

FORMAT: Final = 2
KEY = "lookatmyquant"  # of the manifest, in safetensors' metadata
MAX_WEIGHTS_A_BYTE = 2**12  # rank 1 of an 8192 × 8192 matrix is half of this

Length = Annotated[int, Field(ge=1, le=2**31)]
CacheName = Annotated[str, Field(pattern=r"^cache\.[0-9]{1,4}\.(keys|values)$")]
CacheType = Annotated[str, Field(pattern=f"^({'|'.join(NATIVE_CACHES)})$")]
FILE_NAME = r'^(additional_chat_templates/)?[^/\\:<>"|?*\x00-\x1f]{1,60}\.(json|jinja|model|txt)$'


class StoredNode(Value):
    """See `grammar.nodes.Link`. Shapes are [columns, rows]."""

    role: Literal["codes", "zero", "scale", "order", "hadamard", "basis", "rows"]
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


class Span(NamedTuple):
    """One part of a parameter: codes, and the nodes around them."""

    nodes: slice
    columns: int
    rows: int


class StoredParameter(Value):
    shape: Annotated[tuple[Length, ...], Field(max_length=4)]  # as transformers has it
    nodes: Annotated[tuple[StoredNode, ...], Field(min_length=1, max_length=2**16)]

    @cached_property
    def parts(self) -> list[Span]:
        """Each holds the next rows. A last node may say in which order."""
        end, parts = len(self.nodes) - (self.nodes[-1].role == "rows"), []
        for start, stop in pairwise([*(i for i, node in enumerate(self.nodes) if node.role == "codes"), end]):
            shape: Any = list(self.nodes[start].shape)
            for node in self.nodes[start + 1 : stop]:
                shape = shape and node.around(shape)
            parts.append(Span(slice(start, stop), *shape or (0, 0)))
        return parts

    @model_validator(mode="after")
    def _nodes_fit(self) -> Self:
        widths, rows, last = {part.columns for part in self.parts}, sum(p.rows for p in self.parts), self.nodes[-1]
        views = [(math.prod(self.shape[split:]), math.prod(self.shape[:split])) for split in (1, -1)]
        whole = (
            self.nodes[0].role == "codes" and len(widths) == 1 and (min(widths), rows) in views[: len(self.shape) or 1]
        )
        if not whole or (last.role == "rows" and last.shape != (1, rows)):
            raise ValueError("its nodes do not make up its shape")
        return self


class Manifest(Value):
    format: Literal[1, 2]  # 2 adds parts and the cache
    checksum: Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
    model: str
    program: str
    original_parameters: Positive
    files: Annotated[tuple[Annotated[str, Field(pattern=FILE_NAME)], ...], Field(max_length=256)]
    parameters: dict[str, StoredParameter]
    cache: dict[CacheName, CacheType] = Field(default={})  # any that is not named is exact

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
    return InputError(f"{path} is damaged: {str(reason)[:300]!r}. Download it again, or make it again.")


@contextmanager
def opened(path: Path) -> Iterator[tuple[Manifest, dict[str, int]]]:
    """The manifest, and the bytes of each array in the file's order, once they are known to agree."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        with safe_open(path, framework="numpy", backend="pread") as file:
            manifest = _manifest(path, (file.metadata() or {}).get(KEY))
            names, entries = file.offset_keys(), manifest.entries
            views = zip(names, map(file.get_slice, names), strict=True)
            sizes = {n: shape[0] for n, x in views if x.get_dtype() == "U8" and len(shape := x.get_shape()) == 1}
            if not len(names) == len(entries) == len(sizes) or sizes.keys() != set(entries):
                raise damaged(path, "its arrays are not those that its manifest lists")
            weights = sum(math.prod(parameter.shape) for parameter in manifest.parameters.values())
            if weights > MAX_WEIGHTS_A_BYTE * path.stat().st_size:
                raise damaged(path, f"it is far too small to hold {weights} weights")
            yield manifest, sizes
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a native file, or is cut short. Give a file from `lamq compile` or `lamq run`."
        ) from error


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A large model's experts have 100,000 nodes and no cycles, and looking for some would add half to the time."""
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        resume()


@_without_collecting()
def inspect_native(path: Path) -> Inspection:
    """A parameter is listed once for each type of its codes, with the bytes of all their nodes."""
    with opened(path) as (manifest, sizes):
        total = path.stat().st_size
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=total - sum(sizes.values())), strict=False))
    tensors = []
    for name, parameter in manifest.parameters.items():
        by_type: dict[str, list[Span]] = {}
        for part in parameter.parts:
            by_type.setdefault(parameter.nodes[part.nodes][0].type, []).append(part)
        ends = [0, *accumulate(sizes[entry(name, i)] for i in range(len(parameter.nodes)))]
        labels = ends[-1] - ends[parameter.parts[-1].nodes.stop]
        for i, (type, parts) in enumerate(by_type.items()):
            size = sum(ends[part.nodes.stop] - ends[part.nodes.start] for part in parts) + labels * (i == 0)
            shape = (sum(part.rows for part in parts), parts[0].columns) if len(by_type) > 1 else parameter.shape
            start = starts[entry(name, parts[0].nodes.start)]
            tensors.append(StoredTensor(name=name, type=type, shape=shape, bytes=size, offset=start))
    metadata = manifest.model_dump(mode="json", exclude={"parameters", "cache"}) | manifest.cache
    return summarised(path, total, total - sum(tensor.bytes for tensor in tensors), metadata, tensors)


def _manifest(path: Path, text: str | None) -> Manifest:
    if text is None:
        raise InputError(
            f"{path} is a plain safetensors file, not a native one. Give a file from `lamq compile` or `lamq run`."
        )
    try:
        return Manifest.model_validate_json(text, strict=True)
    except ValidationError as error:
        fault = next((fault for fault in error.errors() if fault["loc"] == ("format",)), error.errors()[0])
    if fault["loc"] == ("format",) and type(version := fault["input"]) is int and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade lookatmyquant.")
    raise damaged(path, f"{' > '.join(map(str, ['manifest', *fault['loc']]))}: {fault['msg']}")
