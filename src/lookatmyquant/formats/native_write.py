"""Writing a native file, whose finished parameters wait on disk until all are known."""

import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..codes.float_formats import WIDE
from ..files import replacing
from ..grammar.nodes import Product
from ..grammar.types import floats
from ..machine.journal import Journal
from ..model.network import as_stored, floats_of
from ..model.rewritten import Rewritten
from ..model.stored import Rows, row_blocks
from .native import BLANK, checksum, decoded, stored_shape
from .native_header import FORMAT, KEY, Manifest, StoredNode, StoredParameter


class NativeFile:
    """`weights`, with more and more of them replaced by finished nodes. The rest are stored as plain floats."""

    def __init__(self, weights: Rewritten, program: str, journal: Journal) -> None:
        self._weights, self._source, self._program, self._journal = weights, weights.source, program, journal
        self._added: dict[str, tuple[StoredParameter, list[int]]] = {}  # with the bytes of each node

    def add(self, name: str, product: Product) -> None:
        for i, node in enumerate(product.nodes):
            self._journal.put(name, i, torch.from_numpy(node.packed()))
        nodes = tuple(StoredNode(type=str(node.type), shape=node.shape, **asdict(node.link)) for node in product.nodes)
        self._added[name] = StoredParameter(shape=self._shape(name), nodes=nodes), [n.bytes for n in product.nodes]

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        if name not in self._added:
            return self._weights.tensor(name, rows)
        values = as_stored(self._source, name, decoded(self._added[name][0], self._arrays(name))).contiguous()
        return values if rows is None else values[rows]

    def write(self, path: Path) -> dict[str, int]:
        """Gives each parameter's bytes."""
        source, files = self._source, self._source.files()
        parameters = {name: self._added.get(name) or self._as_floats(name) for name in self._weights.shapes}
        manifest = Manifest(
            format=FORMAT,
            checksum=BLANK,
            model=Path(source.name).name.encode(errors="replace").decode(),
            program=self._program,
            original_parameters=sum(map(math.prod, source.shapes.values())),
            files=tuple(files),
            parameters={name: parameter for name, (parameter, _) in parameters.items()},
        )
        sizes = [*map(len, files.values()), *(size for _, nodes in parameters.values() for size in nodes)]
        total, arrays = checksum(manifest, []), (array for name in parameters for array in self._arrays(name))
        with replacing(path) as partial, partial.open("wb") as file:
            file.write(_header(manifest, sizes))
            for data in chain(map(memoryview, files.values()), (array.data for array in arrays)):
                file.write(data)
                total = zlib.crc32(data, total)
            file.seek(0)
            file.write(_header(manifest.model_copy(update={"checksum": f"{total:08x}"}), sizes))
        return {name: sum(nodes) for name, (_, nodes) in parameters.items()}

    def _shape(self, name: str) -> tuple[int, ...]:
        return stored_shape(self._source, name, self._weights.shapes[name])

    def _as_floats(self, name: str) -> tuple[StoredParameter, list[int]]:
        shape, format = self._shape(name), floats_of(self._source, name)
        node = StoredNode(role="codes", type=str(floats(format)), shape=(math.prod(shape[1:]), math.prod(shape[:1])))
        return StoredParameter(shape=shape, nodes=(node,)), [math.prod(shape) * WIDE[format].dtype.itemsize]

    def _arrays(self, name: str) -> Iterator[np.ndarray]:
        """A parameter's bytes: node by node, or as floats a block of rows at a time."""
        if name in self._added:
            yield from (self._journal.get(name, i).numpy() for i in range(len(self._added[name][1])))
            return
        code, shape = WIDE[floats_of(self._source, name)], self._weights.shapes[name]
        for rows in row_blocks(shape) if shape and name not in self._source.transposed else [None]:
            block = as_stored(self._source, name, self._weights.tensor(name, rows))
            yield code.pack(code.settle(block.reshape(-1, 1), None))


def _header(manifest: Manifest, sizes: list[int]) -> bytes:
    """Written here because the safetensors package cannot write an array at a time."""
    header: dict[str, Any] = {"__metadata__": {KEY: manifest.text()}}
    for name, size, end in zip(manifest.entries, sizes, accumulate(sizes), strict=True):
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
