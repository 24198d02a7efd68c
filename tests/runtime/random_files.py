"""Native files of random codes, made with no encoder and no checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lookatmyquant.codes.packing import packed_size
from lookatmyquant.formats.native.read import stored_shape
from lookatmyquant.formats.native.write import NativeFile
from lookatmyquant.grammar.nodes import IN, OUT, Link, Node, Product, node_of
from lookatmyquant.grammar.types import floats, hadamard
from lookatmyquant.grammar.word import Word
from lookatmyquant.machine.journal import scratch
from lookatmyquant.model.rewritten import Rewritten
from lookatmyquant.model.source import without_weights


@dataclass(frozen=True, eq=False)
class RandomCodes(Node):
    """For a type in which any bits are valid."""

    @property
    def bytes(self) -> int:
        return packed_size(self.shape[0] * self.shape[1], *self.code.widths.values())

    def packed(self) -> np.ndarray:
        return np.frombuffer(bytearray(np.random.default_rng(torch.randint(2**31, ()).item()).bytes(self.bytes)), "u1")


def rotated(type: Word, columns: int, rows: int, axes: tuple[int, ...] = (IN, OUT)) -> Product:
    """Random codes, a scale that keeps the size of a signal, and a Hadamard transform along each of `axes`."""
    scale = node_of(torch.full((1, 1), columns**-0.5), floats("f32"), Link("scale", group=columns))
    signs = {axis: torch.randint(2, ((columns, rows)[axis], 1)) for axis in reversed(axes)}
    turns = (Node(Link("hadamard", axis), hadamard(), (len(s), 1), {"levels": s}) for axis, s in signs.items())
    return Product((RandomCodes(Link("codes"), type, (columns, rows), {}), scale, *turns))


def write_random(folder: Path, path: Path, matrix: Callable[[str, int, int], Product]) -> Path:
    """For the config and tokenizer in `folder`. `matrix` is given each one's name, columns and rows."""
    source = without_weights(folder, "random")
    with scratch() as journal, torch.random.fork_rng([]):
        torch.manual_seed(0)
        file = NativeFile(Rewritten(source, source.shapes, journal), "random codes", journal)
        for name, shape in source.shapes.items():
            if len(shape) == 2:
                file.add(name, matrix(name, *stored_shape(source, name, shape)[::-1]))
            else:
                values = (torch.randn(shape) / 8 + name.endswith("weight")).view(shape[0] if shape else 1, -1).T
                file.add(name, Product((node_of(values, floats("f32"), Link("codes")),)))
        file.write(path)
    return path
