"""The scales and norm gains inside a written file, which tuning changes in place."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..codes.rescaling import get_scales, scaled, set_scales
from ..errors import InputError
from ..model.source import Source
from ..model.stack import Weights
from ..planning.menus import BLOCKS
from .contents import gguf_contents
from .native.decode import bytes_of, row_places
from .native.header import entry, opened
from .native.read import checksum, contents
from .native.write import header
from .pieces import Piece
from .read import read_weights


class Scales(Protocol):
    """Made from a file as it was built. Each `write` takes the place of any earlier one."""

    @property
    def file(self) -> Weights: ...

    @property
    def blocks(self) -> Mapping[Piece, int]:
        """How many weights share a scale."""

    @property
    def shifts(self) -> Mapping[str, float]:
        """By gain: what the model adds to it before it multiplies."""

    def write(self, factors: Mapping[str, Tensor], gains: Mapping[str, Tensor]) -> None:
        """`factors` are by piece, one for each scale in the order of its rows."""


class GgufScales:
    def __init__(self, path: Path, source: Source, pieces: Mapping[Piece, str]) -> None:
        self._path, self.file = path, read_weights(path, source)
        self.blocks = {piece: BLOCKS[kind][0] for piece, kind in pieces.items()}
        self._scales = {p.name: (kind, get_scales(kind, self._bytes(p.name))) for p, kind in pieces.items()}
        self.shifts = {
            name: slot.change.shift if slot.change else 0
            for name, (slot, *others) in self.file.slots.items()
            if slot.name.endswith("norm.weight") and slot.kept_type == "F32" and not others
        }

    def write(self, factors: Mapping[str, Tensor], gains: Mapping[str, Tensor]) -> None:
        with self._path.open("r+b") as file:
            for name, (kind, scales) in self._scales.items():
                set_scales(kind, packed := self._bytes(name), scales * factors[name].numpy()[:, None])
                file.seek(self.file.file.start(name))
                file.write(packed.data)
            for name, gain in gains.items():
                [slot] = self.file.slots[name]
                file.seek(self.file.file.start(slot.name))
                file.write(slot.take(gain).numpy().tobytes())

    def _bytes(self, name: str) -> np.ndarray:
        return np.fromfile(self._path, np.uint8, self.file.file.entries[name].bytes, offset=self.file.file.start(name))


class NativeScales:
    def __init__(self, path: Path, source: Source, pieces: Mapping[Piece, str]) -> None:
        with contents(path) as self.file:
            self._path, self.blocks = path, {piece: piece.width for piece in pieces}
        parameters = self.file.parameters
        gains = (n for n, p in parameters.items() if len(p.shape) == 1 and "norm" in n and n.endswith("weight"))
        shifts = {}
        with suppress(InputError):  # of another family, a shifted gain only takes smaller steps
            shifts = {slot.parameter: slot.change.shift for slot in gguf_contents(source).slots if slot.change}
        self.shifts = {name: shifts.get(name, 0.0) for name in gains}
        self._scales: list[tuple[Piece, str, Tensor, np.ndarray]] = []  # an array, its rows in the piece, its values
        for piece in pieces:
            parameter, arrays = parameters[piece.parameter], self.file.nodes(piece.parameter)
            places = row_places(parameter, arrays)
            own = torch.full_like(places, -1)
            own[places[piece.stacked_rows]] = torch.arange(len(piece.stacked_rows))
            for part, rows in zip(parameter.parts, own.split([part.rows for part in parameter.parts]), strict=True):
                if rows[0] >= 0:
                    scales = bytes_of(arrays[part.nodes][1]).view(np.float16)
                    self._scales.append((piece, entry(piece.parameter, part.nodes.start + 1), rows, scales))

    def write(self, factors: Mapping[str, Tensor], gains: Mapping[str, Tensor]) -> None:
        arrays = self.file.arrays
        changed = {name: scaled(x * factors[piece.name][rows].numpy()) for piece, name, rows, x in self._scales}
        changed |= {entry(name, 0): gain.numpy() for name, gain in gains.items()}
        with opened(self._path) as (manifest, _), self._path.open("r+b", buffering=0) as file:
            for name, values in changed.items():
                file.seek(arrays[name].offset)
                file.write(values.tobytes())
            total = checksum(manifest, (chunk for name in manifest.entries for chunk in arrays[name].chunks()))
            sizes = [arrays[name].shape[0] for name in manifest.entries]
            file.seek(0)
            file.write(header(manifest.model_copy(update={"checksum": f"{total:08x}"}), sizes))
