"""Which of a checkpoint's tensors make each of the model's. transformers' own tables give the names."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ..codes.bounds import is_finite
from ..errors import InputError
from ..progress import warn
from .config import Description, skeleton
from .loading import incomplete
from .narrow import Scaled, with_scales
from .stored import Rows, Stored, Weight, indices, list_tensors, row_blocks

HEAD = "lm_head.weight"
MTP = "mtp."  # starts the names of Qwen3.5's multi-token-prediction tensors
BUFFERS = (".inv_freq", ".attn.bias", ".attn.masked_bias")  # saved by old versions of transformers, and never read
TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")  # in a multimodal checkpoint
STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]  # transformers' steps, and their axes
ADVICE = "Use the config.json that was saved with these weights."


@dataclass(frozen=True)
class Stacked:
    """Experts that are stored one by one. Each is one matrix, or several one above the other, such as gate and up."""

    experts: tuple[tuple[Weight, ...], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.experts[0]
        return len(self.experts), sum(matrix.shape[0] for matrix in first), *first[0].shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        dtypes = {matrix.dtype for expert in self.experts for matrix in expert}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    @property
    def parts(self) -> tuple[Stored, ...]:
        return tuple(part for expert in self.experts for matrix in expert for part in matrix.parts)

    def read(self, rows: Rows = None) -> torch.Tensor:
        chosen = indices(len(self.experts), rows)
        values = torch.empty(len(chosen), *self.shape[1:], dtype=self.dtype)
        for place, expert in zip(values, chosen, strict=True):
            torch.cat([matrix.read() for matrix in self.experts[expert]], out=place)
        return values


@dataclass(frozen=True)
class _Like:
    weight: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.weight.parts


@dataclass(frozen=True)
class Turned(_Like):
    """MXFP4 experts are stored [experts, out, in] even where the model holds them [experts, in, out]."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape[0], *self.weight.shape[:0:-1]

    def read(self, rows: Rows = None) -> torch.Tensor:
        return self.weight.read(rows).mT.contiguous()


@dataclass(frozen=True)
class Tied(_Like):
    """A table that is stored again as the head. Only the rows that are read are compared."""

    head: Weight
    model: str

    def read(self, rows: Rows = None) -> torch.Tensor:
        values = self.weight.read(rows)
        chosen = torch.from_numpy(indices(self.shape[0], rows))
        same = (torch.equal(values[part], self.head.read(chosen[part])) for part in row_blocks(values.shape))
        if self.head.shape != self.shape or (not all(same) and is_finite(values)):  # NaN has its own refusal
            raise InputError(
                f"{self.model} says that its head is tied to its embedding, but the two differ. "
                "Set tie_word_embeddings to false in config.json."
            )
        return values


def match_weights(files: list[Path], described: Description, model: str) -> dict[str, Weight]:
    """Each tensor of `described.shapes`, then any for multi-token prediction. Reads little but the headers."""
    stored = {key: tensor for path in files for key, tensor in list_tensors(path).items() if not key.endswith(BUFFERS)}
    if described.towers:
        stored = {key: tensor for key, tensor in stored.items() if _is_text(key, described)}
    empty, shapes = skeleton(described.config), described.shapes
    found = _renamed(with_scales(stored, described.block, model), empty, model)
    if HEAD in found and HEAD not in shapes:  # a tied table may be stored under either name, or under both
        table, head = next(iter(shapes)), found.pop(HEAD)
        found[table] = Tied(found[table], head, model) if table in found else head
        if isinstance(found[table], Tied) and len(head.shape) == 2:  # a few rows show nearly any difference, early
            found[table].read(torch.arange(found[table].shape[0])[:: found[table].shape[0] // 16 + 1])
    weights = {}
    for name, shape in shapes.items():
        if (weight := found.pop(name, None)) is None:
            raise incomplete(model, name)
        if name in described.transposed and isinstance(weight, Scaled) and weight.is_mxfp4 and len(shape) == 3:
            weight = Turned(weight)
        if weight.shape != shape:
            raise InputError(f"{name} in {model} has shape {weight.shape}, not {shape}. {ADVICE}")
        weights[name] = weight
    if mtp_layers(described.config):
        weights |= {name: found.pop(name) for name in list(found) if name.startswith(MTP)}
    _leave_out(list(found), empty, model)
    return weights


def mtp_layers(config: Any) -> int:
    """As the config has it. Fine-tuning often drops the tensors and leaves this."""
    return getattr(config, "mtp_num_hidden_layers", None) or 0


def _is_text(key: str, described: Description) -> bool:
    return bool(TEXT_MODEL.match(key)) or key in described.shapes or key.startswith((MTP, "lm_head.", "model.layers."))


def _renamed(weights: dict[str, Weight], empty: PreTrainedModel, model: str) -> dict[str, Weight]:
    """By the model's names, with experts stacked."""
    steps, names = get_model_conversion_mapping(empty), empty.state_dict()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Weight] = {}
    stacks: dict[str, dict[str, list[Weight]]] = defaultdict(dict)
    for stored in sorted(weights, key=dot_natural_key):
        key = TEXT_MODEL.sub("", stored)
        name, pattern = rename_source_key(key, renamings, converters, empty.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None:
            if found.setdefault(name, weights[stored]) is not weights[stored]:
                raise InputError(f"{model} holds {name} twice, once as {stored}. Download or save the model again.")
            continue
        converter = by_pattern[pattern]
        operations = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if operations not in (STACKING[:1], STACKING):
            raise InputError(
                f"{stored} in {model} is laid out in a way that cannot be read in parts. Load the model in "
                "transformers and call save_pretrained with save_original_format=False."
            )
        stacks[name] = stacks[name] or {pattern: [] for pattern in converter.source_patterns}
        stacks[name][pattern].append(weights[stored])
    for name, columns in stacks.items():
        if len({len(c) for c in columns.values()}) > 1 or len({w.shape for c in columns.values() for w in c}) > 1:
            raise incomplete(model, f"part of an expert in {name}")
        found[name] = Stacked(tuple(zip(*columns.values(), strict=True)))
    return found


def _leave_out(names: list[str], empty: PreTrainedModel, model: str) -> None:
    """Allow only what transformers would not read either, and DeepSeek's layers for multi-token prediction."""
    last, more = empty.config.num_hidden_layers, getattr(empty.config, "num_nextn_predict_layers", None) or 0
    unread = [
        *(empty._keys_to_ignore_on_load_unexpected or ()),
        *(rf"layers\.{last + i}\." for i in range(min(more, last))),
    ]
    if extra := [name for name in names if not any(re.search(pattern, name) for pattern in unread)]:
        raise InputError(f"{model} holds {min(extra)}, which its config has no place for. {ADVICE}")
    if names:
        warn(f"Leaving out {len(names)} tensors of {model} that the model never reads, such as {min(names)}.")
