"""Writing GGUF files, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, Keys, LlamaFileType

from ..codes.bounds import fits_float16
from ..model.source import Source
from ..planning import Layout, Tensor
from ..progress import say, track
from .contents import Contents, gguf_contents
from .header import Entry, aligned, pack_header
from .slot import Slot

FIXED = "F32"  # llama.cpp needs norms and biases in this type
FLOATS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


def gguf_layout(source: Source, pieces: Collection[str]) -> Layout:
    """The file's tensors and the size of its header. `pieces` are the parameters that will be quantized."""
    contents, config = gguf_contents(source), source.config
    entries = _entries(contents, {})
    return Layout(
        header_bytes=len(_header(contents, entries, LlamaFileType.ALL_F32)),
        parameters=source.parameters,
        layers=config.num_hidden_layers,
        query_groups=config.num_attention_heads // config.num_key_value_heads,
        tensors=tuple(
            Tensor(name=s.name, sources=s.sources, shape=s.shape, fixed=None if s.parameter in pieces else FIXED)
            for s in contents.slots
        ),
    )


def write_gguf(
    path: Path,
    source: Source,
    types: Mapping[str, str],
    encoded: Iterable[tuple[str, np.ndarray]],
    file_type: str | None = None,
) -> None:
    """Write straight to `path`, each piece as it arrives.

    `types` gives each piece's ggml type by its GGUF name. `encoded` yields those names in any order, each with its
    next rows as uint8 [rows, bytes per row]. `file_type` is the recipe that the file is labelled as.
    """
    contents = gguf_contents(source)
    entries = {entry.name: entry for entry in _entries(contents, types)}
    label = _commonest_type(entries.values()) if file_type in (None, "COPY") else file_type  # that recipe has no label
    header = _header(contents, list(entries.values()), _file_type(label))
    fixed = ((slot.name, _fixed(source, contents, slot)) for slot in contents.slots if slot.name not in types)
    done = dict.fromkeys(entries, 0)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(aligned(entry.bytes) for entry in entries.values()))
        for name, rows in chain(fixed, encoded):
            entry = entries[name]
            if rows.shape[-1] * math.prod(entry.shape[:-1]) != entry.bytes or done[name] + rows.size > entry.bytes:
                raise ValueError(f"{rows.shape} bytes are not rows of {name}, {entry.shape} in {entry.type.name}")
            file.seek(len(header) + entry.offset + done[name])
            done[name] += file.write(np.ascontiguousarray(rows).data)
    if waiting := [name for name, entry in entries.items() if done[name] < entry.bytes]:
        raise ValueError(f"{waiting[0]} was never encoded")


def convert(source: Source, path: Path) -> None:
    """Write the unquantized 16-bit file straight to `path`."""
    matrices = [slot for slot in gguf_contents(source).slots if len(slot.shape) > 1]
    dtypes = {slot.name: _sixteen_bits(source, slot.sources[0]) for slot in matrices}
    encoded = (
        (slot.name, _bytes(slot.take(source.tensor(slot.sources[0])).to(dtypes[slot.name])))
        for slot in track(matrices, "Writing")
    )
    write_gguf(path, source, {name: FLOATS[dtype] for name, dtype in dtypes.items()}, encoded)


def _fixed(source: Source, contents: Contents, slot: Slot) -> np.ndarray:
    if slot.parameter is None:
        return contents.constants[slot.name].view(np.uint8)
    return _bytes(slot.take(source.tensor(slot.parameter)).float())


def _bytes(values: torch.Tensor) -> np.ndarray:
    return values.contiguous().view(torch.uint8).numpy()


def _sixteen_bits(source: Source, name: str) -> torch.dtype:
    if source.dtype(name) != torch.float32:
        return source.dtype(name)
    if fits_float16(source.tensor(name)):
        return torch.float16
    say(f"{name} has values too large for F16, so it stays in F32.")
    return torch.float32


def _entries(contents: Contents, types: Mapping[str, str]) -> list[Entry]:
    if unknown := types.keys() - {slot.name for slot in contents.slots}:
        raise ValueError(f"{min(unknown)} is not a tensor of the file")
    entries, offset = [], 0
    for slot in contents.slots:
        entry = Entry(slot.name, GGMLQuantizationType[types.get(slot.name, FIXED)], slot.shape, offset)
        entries.append(entry)
        offset += aligned(entry.bytes)
    return entries


def _header(contents: Contents, entries: list[Entry], file_type: LlamaFileType) -> bytes:
    return pack_header({**contents.metadata, Keys.General.FILE_TYPE: int(file_type)}, entries)


def _commonest_type(entries: Iterable[Entry]) -> str:
    weights: Counter[str] = Counter()
    for entry in entries:
        weights[entry.type.name] += math.prod(entry.shape)
    return weights.most_common(1)[0][0]


def _file_type(name: str) -> LlamaFileType:
    """The label for a recipe or a type. Q3_K, Q4_K and Q5_K have no label of their own, and mean the M recipe."""
    labels = {label.name.split("_", 1)[-1]: label for label in LlamaFileType}
    return labels[name] if name in labels else labels[f"{name}_M"]
