"""The weights in anyone's GGUF file of a model, as transformers lays them out."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, Keys, TokenType

from ..errors import InputError
from ..model.source import HEAD, Source
from .contents import EMBEDDING, OUTPUT, Contents, gguf_contents
from .header import Entry, Header, read_header
from .slot import Slot


@dataclass(frozen=True)
class FileWeights:
    path: Path
    header: Header
    slots: dict[str, Slot]  # by parameter

    def tensor(self, name: str, rows: slice | torch.Tensor | None = None) -> torch.Tensor:
        """As `Source.tensor`, in float32. A tied model's file may have a head of its own."""
        slot = self.slots[name]
        values = _decode(self.path, self.header.data_start, self.header.entries[slot.name], slot)
        return values if rows is None else values[rows]


def read_weights(path: Path, source: Source) -> FileWeights:
    """A damaged file, or one made from another model, is refused by this call, before anything is decoded."""
    header, contents = read_header(path), gguf_contents(source)
    slots = {slot.name: slot for slot in contents.slots if slot.parameter}
    if OUTPUT in header.entries:
        slots.setdefault(OUTPUT, Slot(OUTPUT, (HEAD,), slots[EMBEDDING].shape))
    if str(header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, 0)) not in ("0", "1"):
        raise InputError(f"{path} is one part of a split file. Join the parts with `llama-gguf-split --merge`.")
    if reason := _other_tensors(header, contents, slots) or _other_vocabulary(header, contents):
        raise InputError(f"{path} is not a file of {source.name}: {reason}. Name the model that it was made from.")
    for kind in {entry.type for entry in header.entries.values()}:
        try:
            gguf.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise InputError(f"{path} holds {kind.name} tensors, which cannot be decoded. Use another file.") from None
    return FileWeights(path, header, {name: slot for slot in slots.values() for name in slot.sources})


def _other_tensors(header: Header, contents: Contents, slots: dict[str, Slot]) -> str | None:
    heads = Keys.Attention.HEAD_COUNT.format(arch=contents.metadata[Keys.General.ARCHITECTURE])  # sets the row order
    for key in (Keys.General.ARCHITECTURE, heads):
        theirs, ours = str(header.metadata.get(key)), str(contents.metadata[key])
        if theirs != ours:
            return f"its {key} is {theirs[:80]!r}, not {ours!r}"
    for name, slot in slots.items():
        if name not in header.entries:
            return f"it has no {name}"
        if header.entries[name].shape != slot.shape:
            return f"its {name} has shape {header.entries[name].shape}, not {slot.shape}"
    extra = header.entries.keys() - slots.keys() - contents.constants.keys()
    return f"it has an extra tensor, {min(extra)[:80]!r}" if extra else None


def _other_vocabulary(header: Header, contents: Contents) -> str | None:
    theirs, ours = header.metadata.get(Keys.Tokenizer.LIST), contents.metadata[Keys.Tokenizer.LIST]
    assert isinstance(ours, list)
    if not isinstance(theirs, list) or len(theirs) != len(ours):
        return f"it does not have a vocabulary of {len(ours)} tokens"
    # Converters differ in how they spell padding and added tokens.
    for row in np.flatnonzero(contents.metadata[Keys.Tokenizer.TOKEN_TYPE] == TokenType.NORMAL):
        if theirs[row] != ours[row]:
            return f"its token {row} is {theirs[row][:80]!r}, not {ours[row]!r}"
    return None


def _decode(path: Path, data_start: int, entry: Entry, slot: Slot) -> torch.Tensor:
    stored = np.fromfile(path, np.uint8, entry.bytes, offset=data_start + entry.offset)
    with np.errstate(invalid="ignore", over="ignore"):
        values = gguf.dequantize(stored.reshape(*entry.shape[:-1], -1), entry.type)
    if not np.isfinite(values).all():
        raise InputError(f"{entry.name} in {path} holds NaN or infinity. Download or build the file again.")
    return torch.from_numpy(values if slot.rows is None else values[np.argsort(slot.rows)])
