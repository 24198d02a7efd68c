"""A written file's model in memory, with a relative change to each block of its layers and to each norm gain."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..codes.rescaling import SCALE_WORDS, get_scales, set_scales
from ..formats.pieces import Piece
from ..formats.read import read_weights
from ..measuring.subject import Subject
from ..model.stack import Held
from ..planning.layout import BLOCKS

# Matrices are held this much too small and multiplied back. bfloat16 would round a slight change to none at all.
LIFT = 33 / 32

Changes = dict[str, Tensor]  # by GGUF name, in the file's order: one for each block, or for each gain


def adjustable_pieces(subject: Subject, types: Mapping[str, str]) -> list[Piece]:
    """Tables and heads gain too little for their size."""
    groups = (group for step in range(subject.stack.head) for group in subject.pieces.groups[step])
    return [piece for group in groups for piece in group.pieces if types[piece.name] in SCALE_WORDS]


class Adjustable:
    def __init__(self, subject: Subject, types: Mapping[str, str], path: Path, home: torch.device) -> None:
        """The weights wait on `home` between their turns."""
        self._stack, self._types, self._path = subject.stack, types, path
        self.file = read_weights(path, subject.source)
        self._pieces: dict[str, list[Piece]] = {}  # by weight
        self._scales: dict[str, np.ndarray] = {}
        for piece in adjustable_pieces(subject, types):
            self._pieces.setdefault(piece.weight, []).append(piece)
            self._scales[piece.name] = get_scales(types[piece.name], self._bytes(piece.name))
        self._gains = {
            name: (slot, self.file.tensor(name))
            for name, (slot, *others) in self.file.slots.items()
            if slot.name.endswith("norm.weight") and slot.kept_type == "F32" and not others
        }
        self._steps = [self._read(step, home) for step in range(self._stack.head + 1)]

    def unchanged(self) -> Changes:
        sizes = {name: len(scales) for name, scales in self._scales.items()}
        sizes |= {slot.name: gain.numel() for slot, gain in self._gains.values()}
        return {name: torch.zeros(size, device=self._stack.device) for name, size in sizes.items()}

    def names(self, step: int) -> list[str]:
        """Of the changes that a layer or the head depends on."""
        held = self._steps[step]
        pieces = [piece.name for name in held for piece in self._pieces.get(name, ())]
        return pieces + [self._gains[name][0].name for name in held if name in self._gains]

    def held(self, step: int, changes: Changes) -> Held:
        """A layer's weights, or the head's, as differentiable functions of `changes`."""
        held = self._stack.placed(self._steps[step])
        for name, weight in held.items():
            if name in self._gains:
                held[name] = self._gain(name, changes).to(weight.dtype)
            elif name in self._pieces:
                held[name] = self._matrix(weight, self._pieces[name], changes)
        return held

    def write(self, changes: Changes) -> None:
        """Make the file hold these changes, in place of any earlier ones."""
        with self._path.open("r+b") as file:
            for name, scales in self._scales.items():
                factors = 1 + changes[name].cpu().numpy()[:, None]
                set_scales(self._types[name], packed := self._bytes(name), scales * factors)
                file.seek(self.file.file.start(name))
                file.write(packed.data)
            for name, (slot, _) in self._gains.items():
                file.seek(self.file.file.start(slot.name))
                file.write(slot.take(self._gain(name, changes).cpu()).numpy().tobytes())

    def _read(self, step: int, home: torch.device) -> Held:
        held = self._stack.read(self.file, step)
        held = {name: weight / LIFT if name in self._pieces else weight for name, weight in held.items()}
        return {name: weight.to(home) for name, weight in self._stack.placed(held).items()}

    def _bytes(self, name: str) -> np.ndarray:
        return np.fromfile(self._path, np.uint8, self.file.file.entries[name].bytes, offset=self.file.file.start(name))

    def _gain(self, name: str, changes: Changes) -> Tensor:
        slot, gain = self._gains[name]
        change, gain = changes[slot.name].view(gain.shape), gain.to(self._stack.device)
        return gain + (gain + (slot.change.shift if slot.change else 0)) * change

    def _matrix(self, weight: Tensor, pieces: list[Piece], changes: Changes) -> Tensor:
        blocks = {piece: BLOCKS[self._types[piece.name]][0] for piece in pieces}
        run = min(blocks.values()) if pieces[0].columns is None else 1  # neighbouring columns that share a change
        runs = pieces[0].matrix(weight).unflatten(-1, (-1, run))
        spread = torch.zeros(runs.shape[:-1], device=weight.device)
        for piece, block in blocks.items():
            change = changes[piece.name].view(*runs.shape[:-3], len(piece.rows), -1)
            spread[..., piece.rows, :] = piece.unordered(change.repeat_interleave(block // run, -1))
        extra = (LIFT * (1 + spread) - 1).to(weight.dtype)
        return pieces[0].matrix(runs.addcmul(runs, extra[..., None]).flatten(-2))
