"""The weights in anyone's GGUF file of a model, as transformers lays them out."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, Keys, TokenType

from ..codes.bounds import is_finite
from ..errors import InputError
from ..model.checkpoint import mtp_layers
from ..model.source import HEAD, Source
from ..model.stored import FLOATS, Rows, Stored, indices, row_blocks
from .contents import EMBEDDING, OUTPUT, Contents, gguf_contents
from .header import Entry, Header, read_header
from .slot import FUSED, HALVES, Slot, halves
from .vocabulary import SPACE

TABLES = (EMBEDDING, OUTPUT, "per_layer_token_embd.weight")
RUN = 2**17  # weights decoded by one call: few enough to stay in the cache, whatever the length of a row


@dataclass(frozen=True)
class FileWeights:
    path: Path
    header: Header
    source: Source
    slots: dict[str, list[Slot]]  # by parameter

    def tensor(self, name: str, rows: Rows = None) -> torch.Tensor:
        """As `Source.tensor`, in float32. A tied model's file may have a head of its own."""
        slots = self.slots[name]
        shape = self.source.shapes.get(name) or next(iter(self.source.shapes.values()))
        if not all(slot.keeps_first_axis for slot in slots):
            values = torch.empty(shape)
            for slot in slots:
                slot.put(self._decode(slot, None), values)
            return values if rows is None else values[rows]
        chosen = torch.from_numpy(indices(shape[0], rows))
        values = torch.empty(len(chosen), *shape[1:])
        for slot in slots:
            for part in row_blocks(values.shape):
                slot.put(self._decode(slot, chosen[part].clamp(max=slot.shape[0] - 1)), values[part])
        if (padding := chosen >= slots[0].shape[0]).any():  # rows that the file leaves out are taken as unchanged
            values[padding] = self.source.tensor(name, chosen[padding]).float()
        return values

    def _decode(self, slot: Slot, rows: Rows) -> torch.Tensor:
        entry = self.header.entries[slot.name]
        count = slot.shape[0] if len(slot.shape) > 1 else 1
        stored = Stored(self.path, self.header.data_start + entry.offset, "U8", (count, entry.bytes // count))
        values = _dequantize(stored.read(rows), entry)
        if not is_finite(values):
            raise InputError(f"{entry.name} in {self.path} holds NaN or infinity. Download or build the file again.")
        return values.reshape(-1, *slot.shape[1:])


def read_weights(path: Path, source: Source) -> FileWeights:
    """A damaged file, or one made from another model, is refused by this call, before anything is decoded."""
    header, contents = read_header(path), gguf_contents(source)
    if str(header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, 0)) not in ("0", "1"):
        raise InputError(f"{path} is one part of a split file. Join the parts with `llama-gguf-split --merge`.")
    slots = _as_in_file([slot for slot in contents.slots if slot.parameter in source.shapes], header)
    if reason := _other_tensors(header, contents, slots, source) or _other_vocabulary(header, contents):
        raise InputError(f"{path} is not a file of {source.name}: {reason}. Name the model that it was made from.")
    for kind in {header.entries[name].type for name in slots}:
        try:
            gguf.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise InputError(f"{path} holds {kind.name} tensors, which cannot be decoded. Use another file.") from None
    by_parameter: dict[str, list[Slot]] = {HEAD: [slots.get(OUTPUT, slots[EMBEDDING])]}
    for slot in slots.values():
        if slot.name != OUTPUT:
            by_parameter.setdefault(slot.sources[0], []).append(slot)
    return FileWeights(path, header, source, by_parameter)


def _as_in_file(ours: list[Slot], header: Header) -> dict[str, Slot]:
    """Others' files may fuse or split experts, repeat a tied table as the head, and cut a table's padding off."""
    slots: dict[str, Slot] = {}
    for slot in ours:
        fused = re.sub("|".join(HALVES), FUSED, slot.name)
        if fused != slot.name and fused in header.entries:
            count, rows, width = slot.shape
            slot = replace(slot, name=fused, shape=(count, 2 * rows, width), rows=None)
        split = FUSED in slot.name and slot.name not in header.entries
        slots |= {each.name: each for each in (halves(slot) if split else [slot])}
    if OUTPUT in header.entries:
        slots.setdefault(OUTPUT, Slot(OUTPUT, (HEAD,), slots[EMBEDDING].shape))
    if isinstance(tokens := header.metadata.get(Keys.Tokenizer.LIST), list):
        for name in slots.keys() & TABLES:
            slots[name] = replace(slots[name], shape=(min(len(tokens), slots[name].shape[0]), slots[name].shape[1]))
    return slots


def _other_tensors(header: Header, contents: Contents, slots: dict[str, Slot], source: Source) -> str | None:
    heads = Keys.Attention.HEAD_COUNT.format(arch=contents.metadata[Keys.General.ARCHITECTURE])  # sets the row order
    for key in (Keys.General.ARCHITECTURE, heads):
        theirs, ours = str(header.metadata.get(key)), str(contents.metadata[key])
        if theirs != ours:
            return f"its {key} is {theirs[:80]!r}, not {ours!r}"
    for name, slot in slots.items():
        if name not in header.entries:
            return f"it has no {name}"
        if [n for n in header.entries[name].shape if n != 1] != [n for n in slot.shape if n != 1]:
            return f"its {name} has shape {header.entries[name].shape}, not {slot.shape}"
    drafting = f"blk.{source.config.num_hidden_layers}." if mtp_layers(source.config) else ()
    known = {*slots, *(slot.name for slot in contents.slots), *contents.unread, "rope_freqs.weight"}
    extra = [name for name in header.entries if name not in known and not name.startswith(drafting)]
    return f"it has an extra tensor, {min(extra)[:80]!r}" if extra else None


def _other_vocabulary(header: Header, contents: Contents) -> str | None:
    theirs, ours = header.metadata.get(Keys.Tokenizer.LIST), contents.metadata[Keys.Tokenizer.LIST]
    assert isinstance(ours, list)
    # Converters differ in how they spell padding, added tokens and runs of spaces.
    words = np.flatnonzero(contents.metadata[Keys.Tokenizer.TOKEN_TYPE] == TokenType.NORMAL)
    if not isinstance(theirs, list) or not words.max(initial=0) < len(theirs) <= len(ours):
        return f"it does not have a vocabulary of {len(ours)} tokens"
    for row in words:
        if theirs[row] != ours[row] and theirs[row] != ours[row].replace(SPACE, " "):
            return f"its token {row} is {theirs[row][:80]!r}, not {ours[row]!r}"
    return None


def _dequantize(stored: torch.Tensor, entry: Entry) -> torch.Tensor:
    if entry.type.name in FLOATS:
        return stored.view(FLOATS[entry.type.name]).float()
    weights, size = GGML_QUANT_SIZES[entry.type]
    blocks, step = stored.numpy().reshape(-1, size), RUN // weights
    values = np.empty((len(blocks), weights), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(blocks), step):
            run = gguf.dequantize(blocks[start : start + step].ravel(), entry.type)
            values[start : start + step] = run.reshape(-1, weights)
    return torch.from_numpy(values)
