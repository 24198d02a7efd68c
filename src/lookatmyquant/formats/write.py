"""Writing GGUF files, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, Keys, LlamaFileType

from ..codes.bounds import fits_float16
from ..model.source import Source
from ..planning import Layout, Tensor
from ..progress import say, track
from .contents import Contents, Slot, gguf_contents
from .header import Entry, aligned, pack_header

FIXED = "F32"  # llama.cpp needs norms and biases in this type
FLOATS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


def gguf_layout(source: Source, pieces: Collection[str]) -> Layout:
    """The file's tensors and the size of its header. `pieces` are the parameters that will be quantized."""
    contents, config = gguf_contents(source), source.config
    entries = _entries(contents, dict.fromkeys(pieces, FIXED))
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

    `types` gives each piece's ggml type by its transformers name. `encoded` yields those names in any order, each with
    uint8 [rows, bytes per row] in transformers' row order. `file_type` is the recipe that the file is labelled as.
    """
    contents = gguf_contents(source)
    entries = _entries(contents, types)
    label = _commonest_type(entries) if file_type in (None, "COPY") else file_type  # that recipe has no label
    header = _header(contents, entries, _file_type(label))
    places = {slot.parameter: (slot, entry) for slot, entry in zip(contents.slots, entries, strict=True)}
    with path.open("wb") as file:

        def put(slot: Slot, entry: Entry, rows: np.ndarray) -> None:
            if rows.nbytes != entry.bytes or len(rows) != entry.shape[0]:
                raise ValueError(f"{rows.dtype} {rows.shape} is not {entry.name} {entry.shape} in {entry.type.name}")
            file.seek(len(header) + entry.offset)
            file.write(np.ascontiguousarray(rows if slot.row_order is None else rows[slot.row_order]).data)
            file.write(bytes(aligned(entry.bytes) - entry.bytes))

        file.write(header)
        for slot, entry in zip(contents.slots, entries, strict=True):
            if slot.parameter is None:
                put(slot, entry, contents.constants[slot.name])
            elif slot.parameter not in types:
                put(slot, entry, source.tensor(slot.parameter).float().numpy())
        waiting = set(types)
        for name, rows in encoded:
            waiting.remove(name)
            put(*places[name], rows)
        if waiting:
            raise ValueError(f"{min(waiting)} was never encoded")


def convert(source: Source, path: Path) -> None:
    """Write the unquantized 16-bit file straight to `path`."""
    gguf_contents(source)  # refuse an unsupported model before fetching its weights
    dtypes = {name: _sixteen_bits(source, name) for name, shape in source.shapes.items() if len(shape) > 1}
    encoded = (
        (name, source.tensor(name).to(dtypes[name]).view(torch.uint8).numpy()) for name in track(dtypes, "Writing")
    )
    write_gguf(path, source, {name: FLOATS[dtype] for name, dtype in dtypes.items()}, encoded)


def _sixteen_bits(source: Source, name: str) -> torch.dtype:
    if source.dtype(name) != torch.float32:
        return source.dtype(name)
    if fits_float16(source.tensor(name)):
        return torch.float16
    say(f"{name} has values too large for F16, so it stays in F32.")
    return torch.float32


def _entries(contents: Contents, types: Mapping[str, str]) -> list[Entry]:
    if unknown := types.keys() - {slot.parameter for slot in contents.slots}:
        raise ValueError(f"{min(unknown)} is not a parameter of the model")
    entries, offset = [], 0
    for slot in contents.slots:
        entry = Entry(slot.name, GGMLQuantizationType[types.get(slot.parameter or "", FIXED)], slot.shape, offset)
        entries.append(entry)
        offset += aligned(entry.bytes)
    return entries


def _header(contents: Contents, entries: list[Entry], file_type: LlamaFileType) -> bytes:
    return pack_header({**contents.metadata, Keys.General.FILE_TYPE: int(file_type)}, entries)


def _commonest_type(entries: list[Entry]) -> str:
    weights: Counter[str] = Counter()
    for entry in entries:
        weights[entry.type.name] += math.prod(entry.shape)
    return weights.most_common(1)[0][0]


def _file_type(name: str) -> LlamaFileType:
    """The label for a recipe or a type. Q3_K, Q4_K and Q5_K have no label of their own, and mean the M recipe."""
    labels = {label.name.split("_", 1)[-1]: label for label in LlamaFileType}
    return labels[name] if name in labels else labels[f"{name}_M"]
