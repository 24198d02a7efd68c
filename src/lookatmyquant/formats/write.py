"""Writing GGUF files, one tensor at a time."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, Keys, LlamaFileType

from ..codes.bounds import FLOAT16, largest
from ..errors import InputError
from ..model.source import Source
from ..model.stored import FLOATS, row_blocks
from ..planning import Layout, Tensor
from ..planning.recipes import stock
from ..progress import say, track, warn
from .contents import Contents, gguf_contents, written_metadata
from .header import Entry, aligned, pack_header
from .slot import Slot, listed
from .tensors import read_blocks
from .vocabulary import say_lost_stops

# The largest value of each type that a tensor may have with no plan. BF16 reaches as far as the checkpoint does.
REACH = {"F32": torch.finfo().max, "F16": FLOAT16.max, "Q8_0": 127 * FLOAT16.max}


def gguf_layout(source: Source, pieces: Collection[str]) -> Layout:
    """The file's tensors and the size of its header. `pieces` are the parameters that can be measured."""
    contents, pieces = gguf_contents(source), set(pieces)
    heads = contents.setting(Keys.Attention.HEAD_COUNT, 0)
    groups = _first(heads) // _first(contents.setting(Keys.Attention.HEAD_COUNT_KV, heads))
    entries, label = _entries(contents, {}), LlamaFileType.ALL_F32
    header, usual = (len(pack_header(_metadata(contents, label, mapped), entries)) for mapped in (True, False))
    return Layout(
        header_bytes=header,
        extra_bytes=header - usual,
        parameters=source.parameters,
        architecture=contents.setting(Keys.General.ARCHITECTURE),
        layers=contents.setting(Keys.LLM.BLOCK_COUNT),
        query_groups=max(1, groups),
        context=contents.setting(Keys.LLM.CONTEXT_LENGTH, 0),
        tensors=tuple(
            Tensor(
                name=s.name,
                sources=s.sources,
                shape=s.stored_shape,
                fixed=s.fixed if s.parameter in pieces else s.kept_type,
            )
            for s in contents.slots
        ),
        original=gguf_layout(source.original, pieces) if source.rewrite else None,
    )


def _first(counts: Any) -> int:
    """The first layer's, or 1 if it has none: a base may be of a model without attention."""
    first = np.ravel(counts)[:1]
    return int(first.clip(1).prod()) if first.dtype.kind in "iu" else 1


def planned(source: Source, types: Mapping[str, str]) -> tuple[dict[str, Any], list[Entry]]:
    """Metadata of the size that `write_gguf` will write, and the tensors."""
    contents = gguf_contents(source)
    return _metadata(contents, LlamaFileType.ALL_F32), _entries(contents, types)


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
    label = stock.file_type(file_type, ((entry.type.name, math.prod(entry.shape)) for entry in entries.values()))
    header = pack_header(_metadata(contents, label), entries.values())
    kept = [slot for slot in contents.slots if slot.name not in types]
    _say_unmeasured(source, kept)
    with suppress(InputError):  # with a base, `convert` needs no tokenizer
        say_lost_stops(source, contents.metadata | contents.corrections)
    fixed = ((slot.name, rows) for slot in kept for rows in _rounded(source, slot, slot.kept_type))
    done = dict.fromkeys(entries, 0)
    # Padding is left as zero bytes, which every type decodes as zeros.
    due = {slot.name: entries[slot.name].bytes * slot.shape[0] // slot.stored_shape[0] for slot in contents.slots}
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(aligned(entry.bytes) for entry in entries.values()))
        for name, rows in chain(fixed, encoded):
            entry = entries[name]
            if rows.shape[-1] * math.prod(entry.shape[:-1]) != entry.bytes or done[name] + rows.size > due[name]:
                raise ValueError(f"{rows.shape} bytes are not rows of {name}, {entry.shape} in {entry.type.name}")
            file.seek(len(header) + entry.offset + done[name])
            done[name] += file.write(np.ascontiguousarray(rows).data)
    if waiting := [name for name in entries if done[name] < due[name]]:
        raise ValueError(f"{waiting[0]} was never encoded")


def convert(source: Source, path: Path) -> None:
    """Write the unquantized 16-bit file straight to `path`."""
    types = converted_types(source)
    matrices = [slot for slot in gguf_contents(source).slots if slot.name in types]
    encoded = ((s.name, rows) for s in track(matrices, "Writing") for rows in _rounded(source, s, types[s.name]))
    write_gguf(path, source, types, encoded)


@lru_cache(maxsize=1)  # a float32 model is read to find them
def converted_types(source: Source) -> dict[str, str]:
    """Of the matrices in the 16-bit file."""
    return {slot.name: _converted_type(source, slot) for slot in gguf_contents(source).slots if len(slot.shape) > 1}


def _values(source: Source, slot: Slot) -> Iterator[torch.Tensor]:
    """The file's values in order, a block at a time if the tensor is a table or a stack of experts."""
    if slot.parameter is None:
        contents = gguf_contents(source)
        yield from (
            read_blocks(contents.base, slot.name)
            if contents.base
            else [torch.from_numpy(contents.constants[slot.name])]
        )
    else:
        for rows in row_blocks(slot.shape) if slot.keeps_first_axis else [slice(None)]:
            yield slot.take(source.tensor(slot.parameter, rows))


def _rounded(source: Source, slot: Slot, kind: str) -> Iterator[np.ndarray]:
    for values in _values(source, slot):
        if kind in REACH and not largest(values) <= REACH[kind]:
            raise InputError(
                f"{slot.parameter or slot.name} in {source.name} is too large for {kind}. Use an undamaged model."
            )
        if kind in FLOATS:
            yield values.to(FLOATS[kind]).contiguous().view(torch.uint8).numpy()
        else:
            yield gguf.quantize(values.float().contiguous().numpy(), GGMLQuantizationType[kind])


def _converted_type(source: Source, slot: Slot) -> str:
    base = gguf_contents(source).base
    if base and ((own := base.entries[slot.name].type.name) != "F32" or not slot.sources):
        return own
    if slot.fixed in ("F16", "F32"):  # what must be a float in a quantized file, llama.cpp's converter leaves in F32
        return "F32"
    if source.dtype(slot.sources[0]) == torch.bfloat16:
        return "BF16"
    if source.dtype(slot.sources[0]) == torch.float16:
        return "F16"
    if not (size := max(map(largest, _values(source, slot)))) or FLOAT16.tiny <= size <= FLOAT16.max:
        return "F16"
    warn(f"{slot.parameter} has values too {'large' if size > 1 else 'small'} for F16, so it stays in F32.")
    return "F32"


def _say_unmeasured(source: Source, kept: list[Slot]) -> None:
    if drafting := {slot.kept_type for slot in kept if slot.parameter in source.mtp} - {"F32"}:
        say(f"Calibration never runs the multi-token-prediction matrices, so they are {' or '.join(sorted(drafting))}.")
    if unused := [f"{s.name} ({s.kept_type})" for s in kept if s.fixed is None and s.kept_type != "F32"]:
        warn(f"These were never run as matrices, so they have a safe type: {listed(unused)}.")


def _entries(contents: Contents, types: Mapping[str, str]) -> list[Entry]:
    if unknown := types.keys() - {slot.name for slot in contents.slots}:
        raise ValueError(f"{min(unknown)} is not a tensor of the file")
    entries, offset = [], 0
    for slot in contents.slots:
        entry = Entry(slot.name, GGMLQuantizationType[types.get(slot.name, slot.kept_type)], slot.stored_shape, offset)
        entries.append(entry)
        offset += aligned(entry.bytes)
    return entries


def _metadata(contents: Contents, file_type: LlamaFileType, mapped: bool = True) -> dict[str, Any]:
    return {**written_metadata(contents, mapped), Keys.General.FILE_TYPE: int(file_type)}
