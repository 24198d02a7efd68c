"""A model made ready for measuring and building, before any of its weights are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ..formats.containers import Container, GgufFiles, NativeFiles
from ..formats.contents import gguf_contents
from ..formats.native.pieces import native_pieces, ranked
from ..formats.pieces import Pieces, gguf_pieces
from ..machine.resources import Machine
from ..model.source import Source
from ..model.stack import Stack
from ..model.trace import trace
from ..planning import Calibration


@dataclass(frozen=True, eq=False)
class Subject:
    source: Source
    machine: Machine
    stack: Stack
    pieces: Pieces

    @classmethod
    def of(cls, source: Source, machine: Machine, native: bool = False, programs: Sequence[str] = ()) -> Self:
        """For a GGUF file, or a native one whose menu also has a user's `programs`."""
        if not native:
            gguf_contents(source)  # a family that cannot be written is the clearest refusal
        traced = trace(stack := Stack(source.config, machine.dtype, machine.device))
        return cls(
            source, machine, stack, native_pieces(source, traced, programs) if native else gguf_pieces(source, traced)
        )

    @property
    def files(self) -> Container:
        return (NativeFiles if self.pieces.layout.native else GgufFiles)(self.source, self.pieces)

    @property
    def key(self) -> list[object]:
        """All that a cached result depends on here."""
        layout = self.pieces.layout
        pieces = [[tensor.name, *(tensor.native.programs if tensor.native else ())] for tensor in layout.pieces]
        mapping = layout.native or gguf_contents(self.source).mapping.hex()  # another base may order rows otherwise
        rewrite = self.source.rewrite and self.source.rewrite.model_dump()
        return [self.source.fingerprint, rewrite, pieces, mapping, self.stack.device.type, str(self.stack.dtype)]

    def ranked(self, calibration: Calibration | None) -> Self:
        """With each bucket and group holding the rows or experts of its rank. Without text, that is their own order."""
        ranks = {name: torch.from_numpy(x).long() for name, x in calibration.ranks.items()} if calibration else {}
        return replace(self, pieces=ranked(self.pieces, ranks))
