"""Native files: safetensors that hold a model's packed nodes, config and tokenizer, and nothing that is ever run."""

import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..codes.bounds import is_finite
from ..errors import InputError
from ..files import replacing
from ..grammar.nodes import Link, Product, contract
from ..grammar.text import read
from ..grammar.word import Word
from ..model.shortcuts import SHORTCUTS, add_shortcuts, install
from ..model.source import Source, without_weights
from ..model.stack import Stack, empty_stack
from .native_header import FORMAT, KEY, Manifest, StoredNode, StoredParameter, damaged, entry, opened

BLANK = "0" * 8  # the checksum, while it is being worked out


class NativeFile:
    """A file that is yet to be written, whose size is already known."""

    def __init__(self, source: Source, program: str, model: PreTrainedModel, products: Mapping[str, Product]) -> None:
        """`model` gives the shape of each parameter, and `products` its values."""
        self._files, self._nodes = source.files(), [node for product in products.values() for node in product.nodes]
        self._manifest = Manifest(
            format=FORMAT,
            checksum=BLANK,
            model=Path(source.name).name.encode(errors="replace").decode(),
            program=program,
            original_parameters=source.parameters,
            files=tuple(self._files),
            parameters={name: _stored(model.get_parameter(name), product) for name, product in products.items()},
        )
        self._sizes = [*map(len, self._files.values()), *(node.bytes for node in self._nodes)]

    @property
    def bytes(self) -> int:
        return len(self._header(self._manifest)) + sum(self._sizes)

    def write(self, path: Path) -> None:
        checksum = _checksum(self._manifest, [])
        with replacing(path) as partial, partial.open("wb") as file:
            file.write(self._header(self._manifest))
            for data in chain(self._files.values(), (node.packed().tobytes() for node in self._nodes)):
                file.write(data)
                checksum = zlib.crc32(data, checksum)
            file.seek(0)
            file.write(self._header(self._manifest.model_copy(update={"checksum": f"{checksum:08x}"})))

    def _header(self, manifest: Manifest) -> bytearray:
        """Written here because the safetensors package cannot give its length first, nor write an array at a time."""
        header: dict[str, Any] = {"__metadata__": {KEY: manifest.text()}}
        for name, size, end in zip(manifest.entries, self._sizes, accumulate(self._sizes), strict=True):
            header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return bytearray(len(text).to_bytes(8, "little") + text)


def load_native(path: str | os.PathLike[str]) -> PreTrainedModel:
    """The model in float32, with every matrix decoded."""
    path = Path(path)
    with _contents(path) as (manifest, arrays, source):
        shapes = {name: parameter.shape for name, parameter in manifest.parameters.items()}
        weights = ((name, _decoded(path, name, parameter, arrays)) for name, parameter in manifest.parameters.items())
        if any(SHORTCUTS[0] in name for name in shapes):
            model = _with_shortcuts(path, source, shapes, weights)
        elif shapes == source.shapes:
            model = source.load(torch.float32, dict(weights))
        else:
            raise damaged(path, "its parameters are not those that its config describes")
        model.generation_config = source.generation_config() or model.generation_config
    return model


@dataclass(frozen=True)
class NativeWeights:
    state: dict[str, Tensor]

    def tensor(self, name: str, rows: slice | Tensor | None = None) -> Tensor:
        return self.state[name] if rows is None else self.state[name][rows]


def native_weights(path: Path, device: torch.device) -> tuple[NativeWeights, Stack]:
    """A file's weights, and the model that they go into."""
    model = load_native(path)
    state = model.state_dict()
    return NativeWeights(state), empty_stack(model.config, torch.float32, device, any(SHORTCUTS[0] in n for n in state))


def native_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerFast:
    with _contents(Path(path)) as (_, _, source):
        return source.tokenizer


def check_vocabulary(path: Path, source: Source) -> None:
    """Refuse a file whose tokens do not mean what they mean to `source`."""
    with _contents(path) as (_, _, own):
        if own.config.vocab_size != source.config.vocab_size or not (
            own.files() == source.files() or own.tokenizer.get_vocab() == source.tokenizer.get_vocab()
        ):
            raise InputError(f"{path} has another vocabulary than {source.name}. Name the model that it was made from.")


def _stored(parameter: Tensor, product: Product) -> StoredParameter:
    nodes = (StoredNode(type=str(node.type), shape=node.shape, **asdict(node.link)) for node in product.nodes)
    return StoredParameter(shape=tuple(parameter.shape), nodes=tuple(nodes))


def _checksum(manifest: Manifest, arrays: Iterable[np.ndarray]) -> int:
    checksum = zlib.crc32(manifest.model_copy(update={"checksum": BLANK}).text().encode())
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return checksum


@contextmanager
def _contents(path: Path) -> Iterator[tuple[Manifest, dict[str, np.ndarray], Source]]:
    """The manifest, the arrays, and the config and tokenizer, which are read just as a checkpoint's are."""
    with opened(path) as (manifest, file):
        arrays = {name: file.get_tensor(name) for name in manifest.entries}
    if _checksum(manifest, arrays.values()) != int(manifest.checksum, 16):
        raise damaged(path, "its checksum does not match")
    with tempfile.TemporaryDirectory() as scratch:
        for name in manifest.files:
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(arrays[entry(name)].data)
        yield manifest, arrays, without_weights(Path(scratch), str(path))


@lru_cache(maxsize=64)
def _code(text: str) -> Any:
    type = read(text)
    if not isinstance(type, Word) or type.kind != "type":
        raise ValueError(f"{text} is not a type")
    return type.value


def _decoded(path: Path, name: str, parameter: StoredParameter, arrays: dict[str, np.ndarray]) -> Tensor:
    nodes = []
    for i, node in enumerate(parameter.nodes):
        try:
            values = _code(node.type).unpack(arrays.pop(entry(name, i)), *node.shape)
        except (ValueError, IndexError) as error:
            raise damaged(path, f"{name}: {error}") from error
        if values.shape != node.shape:
            raise damaged(path, f"{name} does not have a shape that {node.type} can hold")
        nodes.append((Link(node.role, node.axis, node.group), values))
    dense = contract(nodes[0][1], nodes[1:]).T.reshape(parameter.shape).contiguous()
    if not is_finite(dense):
        raise damaged(path, f"{name} holds NaN or infinity")
    return dense


def _with_shortcuts(
    path: Path, source: Source, shapes: dict[str, tuple[int, ...]], weights: Iterable[tuple[str, Tensor]]
) -> PreTrainedModel:
    """A model whose stream may be narrower than its config says, and differ in width from point to point."""
    model = source.load(torch.float32, {name: torch.zeros(()).expand(shape) for name, shape in source.shapes.items()})
    try:
        add_shortcuts(model)
    except AttributeError as error:
        raise damaged(path, "its config is of a model that cannot have shortcuts") from error
    full, width = {name: tuple(p.shape) for name, p in model.named_parameters()}, source.config.hidden_size
    if shapes.keys() != full.keys() or not all(_narrowed(shapes[name], full[name], width) for name in full):
        raise damaged(path, "its parameters are not those that its config describes")
    install(model, dict(weights))
    try:
        if model(torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits.shape[-1] != source.config.vocab_size:
            raise RuntimeError
    except RuntimeError as error:
        raise damaged(path, "the widths of its stream do not agree") from error
    return model.eval()


def _narrowed(shape: tuple[int, ...], full: tuple[int, ...], width: int) -> bool:
    return len(shape) == len(full) and all(
        n == whole or n < whole == width for n, whole in zip(shape, full, strict=True)
    )
