"""A model made ready for measuring and building, before any of its weights are read."""

from dataclasses import dataclass
from typing import Self

from ..formats.contents import gguf_contents
from ..formats.pieces import Pieces, gguf_pieces
from ..machine.resources import Machine
from ..model.source import Source
from ..model.stack import Stack
from ..model.trace import trace


@dataclass(frozen=True, eq=False)
class Subject:
    source: Source
    machine: Machine
    stack: Stack
    pieces: Pieces

    @classmethod
    def of(cls, source: Source, machine: Machine) -> Self:
        gguf_contents(source)  # a family that cannot be written is the clearest refusal
        stack = Stack(source.config, machine.dtype, machine.device)
        return cls(source, machine, stack, gguf_pieces(source, trace(stack)))

    @property
    def key(self) -> list[object]:
        """All that a cached result depends on here."""
        pieces = [tensor.name for tensor in self.pieces.layout.pieces]
        mapping = gguf_contents(self.source).mapping.hex()  # another base may order rows otherwise
        rewrite = self.source.rewrite and self.source.rewrite.model_dump()
        return [self.source.fingerprint, rewrite, pieces, mapping, self.stack.device.type, str(self.stack.dtype)]
