"""Running one program on a model, a layer at a time: first along the residual stream if it asks, then on matrices."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError
from ..formats.native.write import NativeFile
from ..grammar.control import check_names
from ..grammar.encode import checked, needs_data, unclipped
from ..grammar.network import Network
from ..grammar.rounding import finished
from ..grammar.word import Word
from ..machine.journal import scratch
from ..model.network import Nouns, holding
from ..model.rewritten import Rewritten
from ..model.shortcuts import is_shortcut
from ..model.source import Source
from ..model.stack import batched
from ..progress import track
from .passes import Passes
from .points import Stream, Walk
from .steps import Show, rewritten, two_passes


@dataclass(frozen=True)
class Bits:
    """For each of the original's weights, leaving out those that a native file does not hold."""

    whole: float  # of all stored weights
    matrices: float  # of the layers' matrices, with any shortcuts


class Job:
    """A program and a model. Making one reads no weights, and refuses whatever their shapes already rule out."""

    def __init__(self, source: Source, program: Word) -> None:
        self.source, self.program, self.nouns = source, program, Nouns(source)
        self.along_stream, self.by_layer = two_passes(program)
        for step in self.by_layer:
            check_names(step, self.nouns.matrices)
        self.stream = Stream(self.nouns) if self.along_stream else None
        for step in chain(*self.along_stream):
            check_names(step, self.stream.names if self.stream else [])
        self.stack = self.stream.stack if self.stream else self.nouns.stack
        self.shapes = self.stream.shapes if self.stream else source.shapes  # of what is stored, before any slicing

    def windows(self, tokens: Tensor | None) -> Tensor:
        """The calibration tokens, checked. With none, it is empty."""
        if tokens is None:
            if needs_data(self.program):
                raise InputError(
                    f"{self.program} is fitted to data. Give calibration text, or use a method such as rtn."
                )
            return torch.empty(0, 0, dtype=torch.long)
        tokens, vocabulary = torch.as_tensor(tokens), self.source.config.vocab_size
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
            raise InputError(f"Calibration tokens must be whole numbers, [windows, length], not {list(tokens.shape)}.")
        if not 0 <= tokens.long().min() <= tokens.long().max() < vocabulary:
            raise InputError(f"Calibration tokens must be from 0 to {vocabulary - 1}. Use the model's own tokenizer.")
        return tokens

    @torch.no_grad()
    def run(self, tokens: Tensor | None, path: Path, show: Show | None = None) -> Bits:
        """`tokens` is [windows, length], or None for no data. `show` is given the first layer at each step."""
        batches = batched(windows) if len(windows := self.windows(tokens)) else []
        self.source.check_finite()
        with scratch() as journal:
            weights = Rewritten(self.source, self.shapes, journal)
            if self.stream:
                self.stream.check(weights)
                for steps in self.along_stream:
                    Walk(self.stream, steps, weights, batches, journal).run(show)
            _ = self.nouns.neighbours  # finding them runs layers, which is best done while none is held
            file = NativeFile(weights, str(self.program), journal)
            passes = Passes(self.nouns, self.stack, {"original": weights, "changed": file}, batches, journal)
            for layer in track(range(self.stack.head), "Running the program"):
                self._layer(layer, weights, passes, file, show if layer == 0 else None)
                passes.leave(layer)
            return self._bits(file.write(path))

    def _layer(self, layer: int, weights: Rewritten, passes: Passes, file: NativeFile, show: Show | None) -> None:
        focus = tuple(name for stage in self.nouns.trace.stages[layer] for name in stage.linears)
        with holding(self.stack, weights, layer) as held:
            network = Network(self.nouns.layer(held, layer, passes.seen(layer)), focus, partial(passes.judge, layer))
            network = rewritten(self.by_layer, network, show)
        for name, matrix in network.matrices.items():
            file.add(name, product := unclipped(finished(matrix), name))
            checked(product.dense(), name)

    def _bits(self, sizes: dict[str, int]) -> Bits:
        counts, matrices = {name: math.prod(shape) for name, shape in self.source.shapes.items()}, self.nouns.matrices
        in_matrices = sum(sizes[name] for name in [*matrices, *filter(is_shortcut, sizes)])
        return Bits(8 * sum(sizes.values()) / sum(counts.values()), 8 * in_matrices / sum(counts[n] for n in matrices))
