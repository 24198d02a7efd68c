"""Writing a native file, whose finished parts wait on disk until all are known."""

import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ...codes.float_formats import WIDE, Wide
from ...errors import InputError
from ...files import replacing
from ...grammar.nodes import OUT, Link, Product, node_of
from ...grammar.types import floats, integers
from ...machine.journal import Journal
from ...model.network import as_stored, floats_of
from ...model.rewritten import Rewritten
from ...model.source import Source
from ...model.stored import Rows, row_blocks
from ...planning import Tensor as Planned
from ...progress import say
from .decode import decoded
from .header import FILE_NAME, FORMAT, KEY, Manifest, StoredNode, StoredParameter
from .read import BLANK, checksum, stored_shape

NODE_BYTES = 175  # the most that one of the menu's nodes adds to the header, but for its parameter's name
BY_ROW = ("codes", "scale")  # in the menu's codes, the nodes that hold something for each row


class Part(TypedDict):
    """Some rows of a parameter, in a form that a journal can keep."""

    rows: Tensor  # which, counted through all experts
    nodes: list[dict[str, Any]]
    arrays: list[Tensor]
    joins: bool  # whether it is in one of the menu's codes, and so may continue the part before


def part_of(product: Product, rows: Tensor | None = None, joins: bool = False) -> Part:
    return Part(
        rows=torch.arange(0) if rows is None else rows,
        nodes=[{"type": str(node.type), "shape": node.shape, **asdict(node.link)} for node in product.nodes],
        arrays=[torch.from_numpy(node.packed()) for node in product.nodes],
        joins=joins,
    )


def kept_format(source: Source, name: str) -> Wide:
    """Of what a plan does not choose. bfloat16 is too coarse for a norm's gain to be tuned."""
    return "f32" if len(source.shapes[name]) == 1 else floats_of(source, name)


def check_storable(source: Source) -> None:
    """Before any work: refuse what a native file cannot hold, and say what it leaves out."""
    if odd := next((name for name in source.files() if not re.fullmatch(FILE_NAME, name)), None):
        raise InputError(f"A native file cannot hold {odd!r}. Give it a name that is short, and valid on Windows too.")
    if source.mtp:
        say(f"Leaving out the multi-token-prediction tensors of {source.name}, which a native file does not hold.")


def program_header(program: str, name: str) -> int:
    """The most that a user's program adds to the header beyond that."""
    return (program.count("(") + 5) * (NODE_BYTES + len(program) + len(name))


def header_bound(source: Source, tensors: Iterable[Planned]) -> int:
    """The most that a file of these tensors holds besides their data, whatever their types on the menu."""

    def entries(tensor: Planned) -> int:
        coding = tensor.native
        return coding.parts * (3 + coding.table) * (NODE_BYTES + len(tensor.name)) if coding else NODE_BYTES

    files = sum(len(content) + NODE_BYTES + 12 * len(name) for name, content in source.files().items())
    return 4096 + 64 * source.config.num_hidden_layers + files + sum(entries(t) + 2 * len(t.name) + 48 for t in tensors)


@dataclass
class _Added:
    nodes: list[StoredNode] = field(default_factory=list)
    records: list[list[int]] = field(default_factory=list)  # in the journal, for each node
    sizes: list[int] = field(default_factory=list)
    rows: list[Tensor] = field(default_factory=list)
    last: object = None  # all that a part must have in common with the last, to continue it


class NativeFile:
    """`weights`, with more and more of them replaced by finished nodes. The rest are stored as plain floats."""

    def __init__(
        self, weights: Rewritten, program: str, journal: Journal, formats: Mapping[str, Wide] | None = None
    ) -> None:
        """`formats` are for floats that are not to stay as the checkpoint has them."""
        self._weights, self._source, self._program, self._journal = weights, weights.source, program, journal
        self._formats, self._added, self._records = formats or {}, dict[str, _Added](), count()

    def add(self, name: str, product: Product) -> None:
        self.add_part(name, part_of(product))

    def add_part(self, name: str, part: Part, apart: bool = False) -> None:
        """The next rows. Unless they are to stay `apart`, they continue the last part if they can."""
        added, nodes = self._added.setdefault(name, _Added()), [StoredNode(**node) for node in part["nodes"]]
        pairs = list(zip(nodes, part["arrays"], strict=True))
        common = [(node.type, node.role in BY_ROW or array.numpy().tobytes()) for node, array in pairs]
        continues = part["joins"] and not apart and common == added.last
        for place, (node, array) in enumerate(pairs, len(added.nodes) - continues * len(nodes)):
            if not continues:
                added.nodes.append(node)
                added.records.append([])
                added.sizes.append(0)
            elif node.role in BY_ROW:
                shape = node.shape[0], added.nodes[place].shape[OUT] + node.shape[OUT]
                added.nodes[place] = node.model_copy(update={"shape": shape})
            else:
                continue
            self._journal.put("nodes", record := next(self._records), array)
            added.records[place].append(record)
            added.sizes[place] += len(array)
        added.rows.append(part["rows"])
        added.last = common if part["joins"] and math.prod(nodes[0].shape) % 8 == 0 else None

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        """For a parameter that was added in one part."""
        if name not in self._added:
            return self._weights.tensor(name, rows)
        values = as_stored(self._source, name, decoded(self._parameter(name)[0], self._arrays(name))).contiguous()
        return values if rows is None else values[rows]

    def write(self, path: Path, cache: Mapping[str, str] | None = None) -> dict[str, int]:
        """Gives each parameter's bytes."""
        source, files = self._source, self._source.files()
        for name, added in self._added.items():
            if labels := _labels(torch.cat(added.rows)):
                self.add(name, labels)
        parameters = {name: self._parameter(name) for name in self._weights.shapes}
        manifest = Manifest(
            format=FORMAT,
            checksum=BLANK,
            model=Path(source.name).name.encode(errors="replace").decode(),
            program=self._program,
            original_parameters=source.run_parameters,
            files=tuple(files),
            parameters={name: parameter for name, (parameter, _) in parameters.items()},
            cache=dict(cache or {}),
        )
        sizes = [*map(len, files.values()), *(size for _, nodes in parameters.values() for size in nodes)]
        total, arrays = checksum(manifest, []), (array for name in parameters for array in self._arrays(name))
        with replacing(path) as partial, partial.open("wb") as file:
            file.write(header(manifest, sizes))
            for data in chain(map(memoryview, files.values()), (array.data for array in arrays)):
                file.write(data)
                total = zlib.crc32(data, total)
            file.seek(0)
            file.write(header(manifest.model_copy(update={"checksum": f"{total:08x}"}), sizes))
        return {name: sum(nodes) for name, (_, nodes) in parameters.items()}

    def _format(self, name: str) -> Wide:
        return self._formats.get(name) or floats_of(self._source, name)

    def _parameter(self, name: str) -> tuple[StoredParameter, list[int]]:
        """With the bytes of each node."""
        shape = stored_shape(self._source, name, self._weights.shapes[name])
        if added := self._added.get(name):
            return StoredParameter(shape=shape, nodes=tuple(added.nodes)), added.sizes
        format = self._format(name)
        node = StoredNode(role="codes", type=str(floats(format)), shape=(math.prod(shape[1:]), math.prod(shape[:1])))
        return StoredParameter(shape=shape, nodes=(node,)), [math.prod(shape) * WIDE[format].dtype.itemsize]

    def _arrays(self, name: str) -> Iterator[np.ndarray]:
        """A parameter's bytes: record by record, or as floats a block of rows at a time."""
        if name in self._added:
            yield from (self._journal.get("nodes", i).numpy() for i in chain(*self._added[name].records))
            return
        code, shape = WIDE[self._format(name)], self._weights.shapes[name]
        for rows in row_blocks(shape) if shape and name not in self._source.transposed else [None]:
            block = as_stored(self._source, name, self._weights.tensor(name, rows))
            yield code.pack(code.settle(block.reshape(-1, 1).float(), None))


def _labels(stored: Tensor) -> Product | None:
    """For rows that are stored in this order, a node whose stable sort gives it. None if they are in their own."""
    runs = (stored.diff(prepend=stored[:1]) < 0).cumsum(0)
    if not runs.any():
        return None
    bits = int(runs[-1]).bit_length()
    return Product(
        (node_of(runs[stored.argsort()][None].float() - 2 ** (bits - 1), integers(bits), Link("rows", OUT)),)
    )


def header(manifest: Manifest, sizes: list[int]) -> bytes:
    """Written here because the safetensors package cannot write an array at a time."""
    header: dict[str, Any] = {"__metadata__": {KEY: manifest.text()}}
    for name, size, end in zip(manifest.entries, sizes, accumulate(sizes), strict=True):
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
