"""A written file's model in memory, with a relative change to each scale of its layers and to each norm gain."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..formats.pieces import Piece
from ..measuring.repair import is_tunable
from ..measuring.subject import Subject
from ..model.stack import Held

# Matrices are held this much too small and multiplied back. bfloat16 would round a slight change to none at all.
LIFT = 33 / 32

Changes = dict[str, Tensor]  # by piece, one for each scale in the file's order; or by gain


def adjustable_pieces(subject: Subject, types: Mapping[str, str]) -> list[Piece]:
    """Tables and heads gain too little for their size."""
    groups = (group for step in range(subject.stack.head) for group in subject.pieces.groups[step])
    return [piece for group in groups for piece in group.pieces if is_tunable(types[piece.name])]


class Adjustable:
    def __init__(self, subject: Subject, types: Mapping[str, str], path: Path, home: torch.device) -> None:
        """The weights wait on `home` between their turns."""
        self._stack, pieces = subject.stack, adjustable_pieces(subject, types)
        self._scales = subject.files.scales(path, {piece: types[piece.name] for piece in pieces})
        self.file, weights = self._scales.file, {tensor.name: tensor.weights for tensor in subject.pieces.layout.pieces}
        self._gains = {name: self.file.tensor(name) for name in self._scales.shifts}
        self._sizes = {piece.name: weights[piece.name] // block for piece, block in self._scales.blocks.items()}
        self._sizes |= {name: gain.numel() for name, gain in self._gains.items()}
        self._pieces: dict[str, list[Piece]] = {}  # by weight
        for piece in pieces:
            self._pieces.setdefault(piece.weight, []).append(piece)
        self._steps = [self._read(step, home) for step in range(self._stack.head + 1)]

    def unchanged(self) -> Changes:
        return {name: torch.zeros(size, device=self._stack.device) for name, size in self._sizes.items()}

    def names(self, step: int) -> list[str]:
        """Of the changes that a layer or the head depends on."""
        held = self._steps[step]
        pieces = [piece.name for name in held for piece in self._pieces.get(name, ())]
        return pieces + [name for name in held if name in self._gains]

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
        factors = {piece.name: 1 + changes[piece.name].cpu() for piece in self._scales.blocks}
        self._scales.write(factors, {name: self._gain(name, changes).cpu() for name in self._gains})

    def _read(self, step: int, home: torch.device) -> Held:
        held = self._stack.read(self.file, step)
        held = {name: weight / LIFT if name in self._pieces else weight for name, weight in held.items()}
        return {name: weight.to(home) for name, weight in self._stack.placed(held).items()}

    def _gain(self, name: str, changes: Changes) -> Tensor:
        gain = self._gains[name].to(self._stack.device)
        return gain + (gain + self._scales.shifts[name]) * changes[name].view(gain.shape)

    def _matrix(self, weight: Tensor, pieces: list[Piece], changes: Changes) -> Tensor:
        blocks = {piece: self._scales.blocks[piece] for piece in pieces}
        run = min(blocks.values()) if pieces[0].columns is None else 1  # neighbouring columns that share a change
        runs = pieces[0].matrix(weight).unflatten(-1, (-1, run))
        spread = torch.zeros(runs.shape[:-1], device=weight.device)
        for piece, block in blocks.items():
            change = changes[piece.name].view(-1, len(piece.rows), piece.width // block)
            index = (..., piece.rows, slice(None)) if piece.experts is None else piece.experts
            spread[index] = piece.unordered(change.repeat_interleave(block // run, -1)).view(spread[index].shape)
        extra = (LIFT * (1 + spread) - 1).to(weight.dtype)
        return pieces[0].matrix(runs.addcmul(runs, extra[..., None]).flatten(-2))
