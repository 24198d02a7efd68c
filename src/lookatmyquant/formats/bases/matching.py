"""Which parameter each tensor of a base was made from, and how. Names only say what to try first.

The model is read once, a layer at a time. Tables and stacks of experts are matched on a sample and then compared in
blocks, so that only a layer's other matrices are ever held.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import gguf
import numpy as np
import torch
from gguf import Keys
from torch import Tensor

from ...model.checkpoint import HEAD
from ...model.source import Source
from ...model.stored import row_blocks
from ...planning.recipes.stock import left_alone
from ...progress import track, warn
from ..slot import EMBEDDING, OUTPUT, Change, Slot, listed, safe_type
from ..split import Gguf
from ..tensors import read_blocks, read_tensor
from .base import not_of, setting
from .orders import Likeness, Order, by_columns, by_neighbours, by_rows, compared, equal, plain, spaced

OUTSIDE = -1  # the layer of what is in none
CHANGES = (None, Change(shift=1), Change(shift=-1), Change(scale=-1, exponential=True), Change(exponential=True))
SAMPLED_EXPERTS = 2


def layer_of(name: str) -> int:
    """Of a tensor or a parameter."""
    number = re.search(r"\.([0-9]{1,9})\.", name)
    return int(number[1]) if number else OUTSIDE


def match(base: Gguf, source: Source) -> list[Slot]:
    """A slot for each tensor of the base, in its order. One with no sources is copied from the base."""
    layers, blocks = source.config.num_hidden_layers, setting(base, Keys.LLM.BLOCK_COUNT)
    if layers not in (blocks, blocks - setting(base, Keys.LLM.NEXTN_PREDICT_LAYERS)):
        raise not_of(base, source.name, f"it has {blocks} layers, not {layers}")
    groups, hints = {layer: _Layer(base, source) for layer in range(OUTSIDE, layers)}, _hints(base, source)
    for name, shape in source.shapes.items():
        groups.get(layer_of(name), groups[OUTSIDE]).shapes[name] = shape
    for name in sorted(base.entries):
        if layer_of(name) >= blocks:
            raise not_of(base, source.name, f"its {name[:80]!r} is beyond the last layer")
        if layer_of(name) < layers:
            groups[layer_of(name)].names.append(name)
    found: dict[str, Slot] = {}
    seen = matched = 0
    for layer in track(groups, "Matching the base"):
        found |= (slots := groups[layer].match(hints))
        seen += sum(map(math.prod, groups[layer].shapes.values()))
        matched += sum(math.prod(slot.shape) for slot in slots.values())
        if (layer == 0 and matched < seen / 100) or (layer == layers - 1 and matched < seen / 2):
            raise not_of(base, source.name, "most of its weights are not this model's")
    for group in groups.values():
        group.check_complete()
    if absent := [name for group in groups.values() for name in group.unused()]:
        warn(f"No tensor of the base was found to hold these parameters: {listed(absent)}.")
    return [_typed(found.get(name) or Slot(name, (), e.shape), base, source) for name, e in base.entries.items()]


def _hints(base: Gguf, source: Source) -> set[tuple[str, str]]:
    """The pairs of tensor and parameter that llama.cpp's names suggest."""
    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items() if key in gguf.MODEL_TENSORS}
    architecture = architectures.get(str(base.metadata[Keys.General.ARCHITECTURE]), gguf.MODEL_ARCH.LLAMA)
    known = gguf.get_tensor_name_map(architecture, source.config.num_hidden_layers)
    names = ((known.get_name(name, (".weight", ".bias")), name) for name in source.shapes)
    return {(EMBEDDING, source.table)} | {(f"{a}{end}", b) for a, b in names if a for end in ("", ".weight")}


def _typed(slot: Slot, base: Gguf, source: Source) -> Slot:
    """Only the outputs of a matrix, over all of its inputs, can be a piece."""
    own = base.entries[slot.name].type.name
    if left_alone(slot.name, slot.shape) or _is_vector(slot):
        return replace(slot, fixed=own if len(slot.shape) > 1 else "F32")
    if slot.parameter is None:  # unless it is never run, it stays exact: no check could see what rounding it costs
        never_run = layer_of(slot.name) >= source.config.num_hidden_layers
        return replace(slot, fixed=safe_type(slot.shape) if never_run else own)
    if slot.turned or slot.transposed != (slot.parameter in source.transposed):
        return replace(slot, fixed=slot.kept_type)
    return slot


def _is_vector(slot: Slot) -> bool:
    return slot.seen_as is not None and slot.seen_as[1] == 1


@dataclass
class _Layer:
    base: Gguf
    source: Source
    names: list[str] = field(default_factory=list)  # of the base's tensors
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the parameters
    slots: dict[str, Slot] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._taken: dict[str, list[Slot]] = defaultdict(list)
        self._close: list[tuple[str, str]] = []
        self._held: dict[str, Tensor] = {}  # of the model
        self._samples: dict[tuple[str, bool], Tensor] = {}  # of the base

    def match(self, hints: set[tuple[str, str]]) -> dict[str, Slot]:
        pairs = sorted(product(self.names, self.shapes), key=lambda pair: pair not in hints)
        if {EMBEDDING, OUTPUT} <= set(self.names) and HEAD not in self.shapes:  # a tied table, stored twice
            pairs = [(OUTPUT, HEAD), *(pair for pair in pairs if pair[0] != OUTPUT)]
        for propose in (plain, by_rows, by_neighbours, by_columns):  # the cheap ways leave little for the rest
            for name, parameter in pairs:
                forms = () if name in self.slots else self._forms(name, parameter)
                if slot := next((slot for form in forms for slot in self._found(form, propose)), None):
                    self.slots[name] = slot
                    self._taken[parameter].append(slot)
                    self._samples = {key: kept for key, kept in self._samples.items() if key[0] != name}
        self._held.clear()
        self._samples.clear()
        for name, parameter in self._close:
            if name not in self.slots and self._left(parameter):
                raise self._differs(name, parameter)
        for parameter in self.shapes:
            self._compare_in_blocks(parameter)
        return self.slots

    def unused(self) -> list[str]:
        """A table may leave out its last rows."""
        return [p for p in self.shapes if not self._taken[p] or (self._left(p) and not self._is_table(p))]

    def check_complete(self) -> None:
        """A matrix may be there in a form that we do not know, but not if every tensor is accounted for."""
        if not any(len(self.base.entries[name].shape) > 1 for name in self.names if name not in self.slots):
            for parameter in self.unused():
                if len(_squeezed(self.shapes[parameter])) > 1:
                    raise not_of(self.base, self.source.name, f"it has no tensor for {parameter}")

    def _is_table(self, parameter: str) -> bool:
        named = parameter in (self.source.table, HEAD) or "embed_tokens" in parameter
        return named and len(self.source.shape(parameter)) == 2

    def _left(self, parameter: str) -> int:
        """Its weights that no tensor holds yet."""
        return math.prod(self.source.shape(parameter)) - sum(math.prod(slot.shape) for slot in self._taken[parameter])

    def _forms(self, name: str, parameter: str) -> Iterator[Slot]:
        """The ways that their shapes allow, with no order of rows or columns yet."""
        theirs, ours, taken = self.base.entries[name].shape, self.source.shape(parameter), self._taken[parameter]
        slot, size = Slot(name, (parameter,), theirs), math.prod(theirs)
        if self._is_table(parameter):
            if not taken and theirs[1:] == ours[1:] and ours[0] / 2 < theirs[0] < 2 * ours[0]:
                tied = parameter == self.source.table and HEAD not in self.shapes and OUTPUT not in self.slots
                shape = min(ours[0], theirs[0]), ours[1]
                yield Slot(name, (parameter, HEAD)[: 1 + tied], shape, padding=theirs[0] - shape[0])
            return
        ways, forms = (natural := parameter in self.source.transposed, not natural), []
        if len(ours) == len(_squeezed(ours)) == 3:
            stacked = len(theirs) == 3 and theirs[0] == ours[0]
            forms = [replace(slot, transposed=way) for way in ways if stacked and theirs[2] == ours[2 - way]]
        elif len(_squeezed(ours)) < 2 or (len(_squeezed(theirs)) < 2 and size == math.prod(ours)):
            forms = [replace(slot, seen_as=(math.prod(ours), 1))]
        elif len(_squeezed(theirs)) > 1:
            seen_as = math.prod(_squeezed(ours)[:-1]), _squeezed(ours)[-1]
            turns = (False, True) if len(theirs) > 2 or size < math.prod(ours) else (False,)
            fitting = [(way, turned) for turned in turns for way in ways if theirs[-1 - turned] == seen_as[1 - way]]
            forms = [replace(slot, seen_as=seen_as, transposed=way, turned=turned) for way, turned in fitting]
        changes = CHANGES if left_alone(name, theirs) else (None,)
        for form, change in product(forms if size <= self._left(parameter) else (), changes):
            if all((other.seen_as, other.transposed) == (form.seen_as, form.transposed) for other in taken):
                yield replace(form, change=change)

    def _found(self, form: Slot, propose: Callable[..., Iterator[Order]]) -> Iterator[Slot]:
        parameter = form.sources[0]
        if self._is_table(parameter) and propose is not plain:  # the rows of a table are its tokens
            return
        ours, theirs = self._sampled(form)
        free = np.ones(ours.shape[1], bool)
        for other in self._taken[parameter]:
            free[other.rows] = False
        known = [torch.from_numpy(slot.rows) for slot in self.slots.values() if slot.rows is not None]
        for rows, columns in propose(ours, theirs, torch.from_numpy(np.flatnonzero(free)), known):
            likeness = compared(ours, theirs, (rows, columns))
            if likeness is Likeness.CLOSE:
                self._close.append((form.name, parameter))
            elif likeness is Likeness.EQUAL and not self._has_filled_padding(form):
                yield replace(form, rows=_moved(rows, ours.shape[1]), columns=_moved(columns, ours.shape[2]))

    def _sampled(self, form: Slot) -> tuple[Tensor, Tensor]:
        """The parameter and the tensor, as [experts, rows, columns]."""
        parameter = form.sources[0]
        if self._is_table(parameter):
            rows = spaced(form.shape[0])
            ours, theirs = self.source.tensor(parameter, rows), read_tensor(self.base, form.name, rows)
        else:
            experts = None if form.seen_as else spaced(form.shape[0], SAMPLED_EXPERTS)
            if parameter not in self._held:
                whole = self.source.scan(parameter, [slice(None)])
                [self._held[parameter]] = whole if experts is None else [self.source.tensor(parameter, experts)]
            if (key := (form.name, experts is None)) not in self._samples:
                self._samples[key] = read_tensor(self.base, form.name, experts)
            ours, theirs = form.matrix(self._held[parameter]), self._samples[key]
        ours, theirs = form.change.apply(ours) if form.change else ours, theirs.mT if form.turned else theirs
        ours = ours.reshape(-1, *ours.shape[-2:])
        return ours, theirs.reshape(len(ours), -1, ours.shape[2])

    def _has_filled_padding(self, form: Slot) -> bool:
        return bool(form.padding) and any(rows.any() for rows in read_blocks(self.base, form.name, form.shape[0]))

    def _compare_in_blocks(self, parameter: str) -> None:
        """Every value of a table or a stack, of which only a sample has been seen."""
        twice = self._taken[HEAD] if parameter == self.source.table and HEAD not in self.shapes else []
        if slots := [slot for slot in self._taken[parameter] + twice if slot.seen_as is None]:
            blocks = row_blocks(self.shapes[parameter])
            for rows, ours in zip(blocks, self.source.scan(parameter, blocks), strict=True):
                for slot in (slot for slot in slots if rows.start < slot.shape[0]):
                    theirs = read_tensor(self.base, slot.name, slice(rows.start, min(rows.stop, slot.shape[0])))
                    if not equal(slot.take(ours[: len(theirs)]), theirs):
                        raise self._differs(slot.name, parameter)

    def _differs(self, name: str, parameter: str) -> Exception:
        reason = f"its {name[:80]} is like {parameter} but not equal, as in another fine-tune or a damaged file"
        return not_of(self.base, self.source.name, reason)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _moved(order: Tensor | None, count: int) -> np.ndarray | None:
    return None if order is None or torch.equal(order, torch.arange(count)) else order.numpy()
