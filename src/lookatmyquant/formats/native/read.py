"""Native files: safetensors that hold a model's packed nodes, config and tokenizer, and nothing that is ever run."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...codes.bounds import is_finite
from ...errors import InputError
from ...files import temporary_folder
from ...model.checkpoint import HEAD
from ...model.network import as_stored
from ...model.shortcuts import Shortcut, add_shortcuts, install, is_shortcut
from ...model.source import Source, without_weights
from ...model.stack import Stack, intercepted
from ...model.stored import Rows, Stored, indices, list_tensors
from ...model.trace import trace
from .decode import bytes_of, code_of, decoded_rows
from .header import Manifest, StoredParameter, damaged, entry, opened

BLANK = "0" * 8  # the checksum, while it is being worked out
OTHER_PARAMETERS = "its parameters are not those that its config describes"


@dataclass(frozen=True)
class NativeWeights:
    """A file whose checksum is right. Each parameter is decoded when it is asked for."""

    path: Path
    parameters: dict[str, StoredParameter]
    arrays: dict[str, Stored]
    source: Source  # its own config and tokenizer
    cache: dict[str, str]  # the type of each layer's keys and values, where they are quantized

    @property
    def shortcuts(self) -> bool:
        return any(map(is_shortcut, self.parameters))

    def nodes(self, name: str) -> list[Stored]:
        """The arrays of a parameter."""
        return [self.arrays[entry(name, i)] for i in range(len(self.parameters[name].nodes))]

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        """As `Source.tensor`, in float32."""
        name = name if name in self.parameters or name != HEAD else next(iter(self.source.shapes))
        shape = self.parameters[name].shape
        late = name in self.source.transposed and len(shape) == 2  # its first axis is then the columns
        chosen = torch.from_numpy(indices(shape[0] if shape else 1, None if late else rows))
        try:
            values = decoded_rows(self.parameters[name], self.nodes(name), chosen)
        except (ValueError, IndexError) as error:
            raise damaged(self.path, f"{name}: {error}") from error
        if values.numel() and not is_finite(values):
            raise damaged(self.path, f"{name} holds NaN or infinity")
        values = as_stored(self.source, name, values.reshape(shape and (len(chosen), *shape[1:]))).contiguous()
        return values[rows] if late and rows is not None else values


def stack_of(source: Source, device: torch.device, shortcuts: bool, cache: Mapping[str, str]) -> Stack:
    """The float32 model that a file's weights go into."""
    stack = Stack(source.config, torch.float32, device, shortcuts, cache)
    if not shortcuts:
        trace(stack)
    return stack


def model_of(weights: NativeWeights, but: Collection[str] = ()) -> PreTrainedModel:
    """In float32, with an exact cache. The parameters in `but` are left as zeros that take no memory."""
    source = weights.source
    state = _zeros({name: stored_shape(source, name, weights.parameters[name].shape) for name in but})
    state |= {name: weights.tensor(name) for name in weights.parameters if name not in but}
    model = source.load(torch.float32, _zeros(source.shapes) if weights.shortcuts else state)
    if weights.shortcuts:
        add_shortcuts(model)
        install(model, state)
    model.generation_config = source.generation_config() or model.generation_config
    return model.eval()


def check_vocabulary(weights: NativeWeights, source: Source) -> None:
    """Refuse a file whose tokens do not mean what they mean to `source`. It must still be open."""
    own = weights.source
    if own.config.vocab_size != source.config.vocab_size or not (
        own.files() == source.files() or own.tokenizer.get_vocab() == source.tokenizer.get_vocab()
    ):
        raise InputError(f"{weights.path} has another vocabulary than {source.name}. Name the model that it came from.")


def checksum(manifest: Manifest, chunks: Iterable[memoryview]) -> int:
    total = zlib.crc32(manifest.model_copy(update={"checksum": BLANK}).text().encode())
    for chunk in chunks:
        total = zlib.crc32(chunk, total)
    return total


def stored_shape(source: Source, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(as_stored(source, name, torch.empty(shape, device="meta")).shape)


@contextmanager
def contents(path: Path) -> Iterator[NativeWeights]:
    """The config and tokenizer are read just as a checkpoint's are, from a folder that lasts as long as the block."""
    with opened(path) as (manifest, _):
        arrays = list_tensors(path)
    chunks = (chunk for name in manifest.entries for chunk in arrays[name].chunks())
    if checksum(manifest, chunks) != int(manifest.checksum, 16):
        raise damaged(path, "its checksum does not match")
    with temporary_folder() as scratch:
        for name in manifest.files:
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_bytes(bytes_of(arrays[entry(name)]).data)
        weights = NativeWeights(path, manifest.parameters, arrays, without_weights(scratch, str(path)), manifest.cache)
        _check_parameters(weights)
        yield weights


def _check_parameters(weights: NativeWeights) -> None:
    """All that can be known without decoding."""
    source, shapes = weights.source, {name: parameter.shape for name, parameter in weights.parameters.items()}
    for name, parameter in weights.parameters.items():
        try:
            for node in parameter.nodes:
                code_of(node.type)
        except ValueError as error:
            raise damaged(weights.path, f"{name}: {error}") from error
    if weights.shortcuts:
        _check_stream(weights.path, source.config, shapes)
    elif shapes != {name: stored_shape(source, name, shape) for name, shape in source.shapes.items()}:
        raise damaged(weights.path, OTHER_PARAMETERS)


def _check_stream(path: Path, config: Any, shapes: dict[str, tuple[int, ...]]) -> None:
    """It may be narrower than the config says, and differ in width from point to point."""
    try:
        stack = Stack(config, torch.float32, shortcuts=True)
    except AttributeError as error:
        raise damaged(path, "its config is of a model that cannot have shortcuts") from error
    full = {name: tuple(tensor.shape) for name, tensor in stack.model.state_dict().items()}
    if shapes.keys() != full.keys() or not all(_narrowed(shapes[n], full[n], config.hidden_size) for n in full):
        raise damaged(path, OTHER_PARAMETERS)

    def shape_alone(module: Any, _: object, x: Tensor) -> Tensor:
        return (x @ module.weight[0])[..., None] + module.weight[:, 0] + (0 if module.bias is None else module.bias)

    products: list[nn.Module] = [module for module in stack.model.modules() if isinstance(module, nn.Linear | Shortcut)]
    try:
        with stack.substituted(_zeros(shapes)), intercepted({m: partial(shape_alone, m) for m in products}):
            if stack.model(torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits.shape[-1] != config.vocab_size:
                raise RuntimeError
    except RuntimeError as error:
        raise damaged(path, "the widths of its stream do not agree") from error


def _zeros(shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """They take no memory."""
    return {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}


def _narrowed(shape: tuple[int, ...], full: tuple[int, ...], width: int) -> bool:
    return len(shape) == len(full) and all(
        n == whole or n < whole == width for n, whole in zip(shape, full, strict=True)
    )
