"""Running one program on a whole model: first along the residual stream if it asks, then layer by layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import InputError
from ..grammar.control import check_names
from ..grammar.encode import checked, needs_data
from ..grammar.network import Network
from ..grammar.nodes import Product
from ..grammar.rounding import finished
from ..grammar.show import describe
from ..grammar.text import parse
from ..grammar.word import Word
from ..model.network import Nouns
from ..model.shortcuts import install
from ..model.source import Source
from ..model.stack import empty_stack
from ..model.trace import trace
from ..progress import track
from .passes import Passes
from .points import Walk

Show = Callable[[str], None]


@dataclass(frozen=True)
class Quantized:
    program: Word
    parameters: dict[str, Product]  # all of the model's, as they are stored
    model: PreTrainedModel  # in float32, holding their decoded values
    bits_per_weight: float  # of all stored weights, over the original's parameter count
    matrix_bits_per_weight: float  # the same for the layers' matrices, with any shortcuts


@torch.no_grad()
def run_program(source: Source, program: str | Word, tokens: Tensor | None, show: Show | None = None) -> Quantized:
    """`tokens` is [windows, length], or None if the program needs no data. `show` gets the first layer at each step."""
    program = parse(program)
    tokens = _calibration(tokens, program, source)
    along_stream, by_layer = _two_passes(program)
    nouns = Nouns(source)
    for step in by_layer:
        check_names(step, nouns.matrices)
    if along_stream:
        walk = Walk(nouns, tokens)
        for step in chain(*along_stream):
            check_names(step, walk.names)
        for steps in along_stream:
            walk.run(partial(_rewritten, steps, show))

    passes = Passes(nouns, tokens)
    for layer, stages in enumerate(track(nouns.trace.stages, "Running the program")):
        focus = tuple(name for stage in stages for name in stage.linears)
        network = Network(nouns.layer(layer, passes.seen(layer)), focus, partial(passes.judge, layer))
        network = _rewritten(by_layer, show, network, layer == 0)
        passes.finished.append({name: finished(matrix) for name, matrix in network.matrices.items()})
        for name, product in passes.finished[-1].items():
            checked(product.dense(), name)

    done = {name: product for layer in passes.finished for name, product in layer.items()}
    parameters = {name: done.get(name) or finished(nouns.matrix(name)) for name, _ in nouns.model.named_parameters()}
    for name, product in parameters.items():
        install(nouns.model, {name: nouns.shaped(name, product.dense())})
    return Quantized(program, parameters, nouns.model, *_bits_per_weight(nouns, parameters))


def check_program(source: Source, program: Word) -> None:
    """Refuse a misspelled matrix name from the model's shapes alone, before any calibration text is written."""
    pieces = trace(empty_stack(source.config, torch.float32)).pieces
    for step in _two_passes(program)[1]:
        check_names(step, pieces)


def _two_passes(program: Word) -> tuple[list[list[Word]], list[Word]]:
    """The steps of each leading each("point", ...), and the steps after them. A fit_to carries on into both."""
    along_stream: list[list[Word]] = []
    data: list[Word] = []
    for place, step in enumerate(program.steps):
        if step.name == "fit_to":
            data = [step]
        elif step.name == "each" and step["place"] == "point":
            along_stream.append(data + list(step["steps"].steps))
        else:
            return along_stream, data + list(program.steps[place:])
    return along_stream, []


def _rewritten(steps: Sequence[Word], show: Show | None, network: Network, first: bool) -> Network:
    show = show if first and steps else None
    if show:
        show(f"{'The first point of the stream' if network.stream else 'The first layer'}\n{describe(network)}")
    for step in steps:
        network, before = step(network), network
        if show:
            show(f"{step}\n{describe(network, before)}".rstrip())
    return network


def _calibration(tokens: Tensor | None, program: Word, source: Source) -> Tensor:
    if tokens is None:
        if needs_data(program):
            raise InputError(f"{program} is fitted to data. Give calibration text, or use a method such as rtn.")
        return torch.empty(0, 0, dtype=torch.long)
    tokens, vocabulary = torch.as_tensor(tokens), source.config.vocab_size
    if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
        raise InputError(f"Calibration tokens must be whole numbers, [windows, length], not {list(tokens.shape)}.")
    if not 0 <= tokens.long().min() <= tokens.long().max() < vocabulary:
        raise InputError(f"Calibration tokens must be from 0 to {vocabulary - 1}. Use the model's own tokenizer.")
    return tokens.long()


def _bits_per_weight(nouns: Nouns, parameters: dict[str, Product]) -> tuple[float, float]:
    source, matrices = nouns.source, nouns.matrices
    shortcuts = [name for name in parameters if name.endswith("_shortcut.weight")]
    whole, part = (8 * sum(parameters[name].bytes for name in names) for names in (parameters, matrices + shortcuts))
    return whole / source.parameters, part / sum(math.prod(source.shapes[name]) for name in matrices)
