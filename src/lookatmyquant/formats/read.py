"""The weights in anyone's GGUF file of a model, as transformers lays them out."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, Keys, TokenType

from ..errors import InputError
from ..model.checkpoint import HEAD, mtp_layers
from ..model.equivalent import REWRITABLE, possible_widths, resized
from ..model.source import Source
from ..model.stored import Rows, indices, row_blocks
from .bases import mapping
from .contents import REWRITES, Contents, gguf_contents
from .slot import EMBEDDING, FUSED, HALVES, OUTPUT, Slot, halves
from .split import Gguf, open_gguf
from .tensors import checksum, read_tensor
from .vocabulary import SPACE

TABLES = (EMBEDDING, OUTPUT, "per_layer_token_embd.weight")


@dataclass(frozen=True)
class FileWeights:
    file: Gguf
    source: Source
    slots: dict[str, list[Slot]]  # by parameter

    def tensor(self, name: str, rows: Rows = None) -> torch.Tensor:
        """As `Source.tensor`, in float32. A tied model's file may have a head of its own.

        What no slot holds is taken as unchanged: the rows that a file cuts off a table, and what is copied from a base.
        """
        slots, shape = self.slots.get(name, []), self.source.shape(name)
        if not slots:
            return self.source.tensor(name, rows).float()
        if not all(slot.keeps_first_axis for slot in slots):
            whole = sum(math.prod(slot.shape) for slot in slots) == math.prod(shape)
            values = torch.empty(shape) if whole else self.source.tensor(name).float()
            for slot in slots:
                slot.put(self._decode(slot, None), values)
            return values if rows is None else values[rows]
        chosen = torch.from_numpy(indices(shape[0], rows))
        whole = sum(math.prod(slot.shape[1:]) for slot in slots) == math.prod(shape[1:])
        values = torch.empty(len(chosen), *shape[1:]) if whole else self.source.tensor(name, chosen).float()
        for slot in slots:
            for part in row_blocks(values.shape):
                slot.put(self._decode(slot, chosen[part].clamp(max=slot.shape[0] - 1)), values[part])
        if (cut := chosen >= slots[0].shape[0]).any():
            values[cut] = self.source.tensor(name, chosen[cut]).float()
        return values

    def _decode(self, slot: Slot, rows: Rows) -> torch.Tensor:
        if self.file.entries[slot.name].shape == slot.stored_shape:
            return read_tensor(self.file, slot.name, rows).float()
        values = read_tensor(self.file, slot.name).float().reshape(slot.stored_shape)  # it has other axes of length 1
        return values if rows is None else values[rows]


def read_weights(path: Path, source: Source) -> FileWeights:
    """A damaged file, or one made from another model, is refused by this call, before any matrix is decoded."""
    file = open_gguf(path)
    source = _padded_like(file, source)
    if mapping.KEY in file.metadata and not source.base:
        recorded, copied = mapping.unpack_mapping(file, source)
        contents = Contents(file.metadata, tuple(recorded), {}, base=file, copied=copied)
    else:
        contents = gguf_contents(source)
    if contents.base:
        slots = {slot.name: slot for slot in contents.slots if slot.sources or slot.name in contents.copied}
    else:
        slots = _as_in_file([slot for slot in contents.slots if slot.parameter in source.shapes], file)
    if reason := _other_tensors(file, contents, slots, source) or _other_vocabulary(file, contents):
        raise InputError(f"{path} is not a file of {source.name}: {reason}. Name the model that it was made from.")
    for kind in {file.entries[name].type for name in slots}:
        try:
            gguf.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise InputError(f"{path} holds {kind.name} tensors, which cannot be decoded. Use another file.") from None
    for name, total in contents.copied.items():
        if checksum(file, name) != total:
            raise InputError(
                f"{name} in {path} differs from the base's and matches no parameter of {source.name}, so a score would "
                "leave it out. Score this file with `llama-perplexity --kl-divergence`."
            )
    by_parameter: dict[str, list[Slot]] = {}
    for slot in slots.values():
        for parameter in slot.sources[: 1 if OUTPUT in slots and slot.name == EMBEDDING else None]:
            by_parameter.setdefault(parameter, []).append(slot)
    return FileWeights(file, source, by_parameter)


def _padded_like(file: Gguf, source: Source) -> Source:
    """A file that was rewritten to wider shapes holds all its weights, and runs in a model of those shapes."""
    if REWRITES not in file.metadata or source.config.model_type not in REWRITABLE or source.base:
        return source
    keys = Keys.LLM.EMBEDDING_LENGTH, Keys.LLM.FEED_FORWARD_LENGTH
    found = [str(file.metadata.get(key.format(arch=file.metadata.get(Keys.General.ARCHITECTURE)))) for key in keys]
    wider = (widths for widths in possible_widths(source.config)[1:] if list(map(str, widths)) == found)
    return next((resized(source, *widths) for widths in wider), source)


def _as_in_file(ours: list[Slot], file: Gguf) -> dict[str, Slot]:
    """Others' files may fuse or split experts, repeat a tied table as the head, and cut a table's padding off."""
    slots: dict[str, Slot] = {}
    for slot in ours:
        fused = re.sub("|".join(HALVES), FUSED, slot.name)
        if fused != slot.name and fused in file.entries:
            count, rows, width = slot.shape
            slot = replace(slot, name=fused, shape=(count, 2 * rows, width), rows=None)
        split = FUSED in slot.name and slot.name not in file.entries
        slots |= {each.name: each for each in (halves(slot) if split else [slot])}
    if OUTPUT in file.entries:
        slots.setdefault(OUTPUT, Slot(OUTPUT, (HEAD,), slots[EMBEDDING].shape))
    if isinstance(tokens := file.metadata.get(Keys.Tokenizer.LIST), list):
        for name in slots.keys() & TABLES:
            slots[name] = replace(slots[name], shape=(min(len(tokens), slots[name].shape[0]), slots[name].shape[1]))
    return slots


def _other_tensors(file: Gguf, contents: Contents, slots: dict[str, Slot], source: Source) -> str | None:
    architecture = contents.metadata.get(Keys.General.ARCHITECTURE)
    for key in (Keys.General.ARCHITECTURE, Keys.Attention.HEAD_COUNT.format(arch=architecture)):  # heads set row order
        theirs, ours = str(file.metadata.get(key)), str(contents.metadata.get(key))
        if theirs != ours:
            return f"its {key} is {theirs[:80]!r}, not {ours!r}"
    for name, slot in slots.items():
        if name not in file.entries:
            return f"it has no {name}"
        if [n for n in file.entries[name].shape if n != 1] != [n for n in slot.stored_shape if n != 1]:
            return f"its {name} has shape {file.entries[name].shape}, not {slot.stored_shape}"
    drafting = f"blk.{source.config.num_hidden_layers}." if mtp_layers(source.config) else ()
    known = {*slots, *(slot.name for slot in contents.slots), *contents.unread, "rope_freqs.weight"}
    extra = [name for name in file.entries if name not in known and not name.startswith(drafting)]
    return f"it has an extra tensor, {min(extra)[:80]!r}" if extra else None


def _other_vocabulary(file: Gguf, contents: Contents) -> str | None:
    theirs, ours = file.metadata.get(Keys.Tokenizer.LIST), contents.metadata.get(Keys.Tokenizer.LIST)
    if contents.base:
        same = file.packed.get(Keys.Tokenizer.LIST) == contents.base.packed.get(Keys.Tokenizer.LIST)
        return None if same else "its tokens are not those of the base"
    assert isinstance(ours, list)
    # Converters differ in how they spell padding, added tokens and runs of spaces.
    words = np.flatnonzero(contents.metadata[Keys.Tokenizer.TOKEN_TYPE] == TokenType.NORMAL)
    if not isinstance(theirs, list) or not words.max(initial=0) < len(theirs) <= len(ours):
        return f"it does not have a vocabulary of {len(ours)} tokens"
    for row in words:
        if theirs[row] != ours[row] and theirs[row] != ours[row].replace(SPACE, " "):
            return f"its token {row} is {theirs[row][:80]!r}, not {ours[row]!r}"
    return None
