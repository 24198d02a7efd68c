"""Native files of random codes, laid out as `lamq compile` lays them out."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from lookatmyquant.formats.native.pieces import bucket_sizes
from lookatmyquant.formats.native.read import stored_shape
from lookatmyquant.formats.native.write import NativeFile, part_of
from lookatmyquant.formats.pieces import BLOCK_WEIGHTS
from lookatmyquant.grammar.nodes import IN, Link, Product, node_of
from lookatmyquant.grammar.types import computed_trellis, floats, gaussian, hadamard
from lookatmyquant.machine.journal import scratch
from lookatmyquant.model.rewritten import Rewritten
from lookatmyquant.model.source import without_weights
from lookatmyquant.planning.menus import BAND, FLOATS, NATIVE_CODES, STRIDE, TRELLISES

from .random_files import RandomCodes


def coded(kind: str, columns: int, rows: int, centred: bool = False) -> Product:
    """In one of the menu's types, of a size that keeps a signal's."""
    if kind in FLOATS:
        return Product((node_of(torch.randn(columns, rows) / columns**0.5, floats(kind.lower()), Link("codes")),))
    bits, fits = NATIVE_CODES[kind], kind in TRELLISES and not (rows % BAND or columns % STRIDE)
    nodes = (
        RandomCodes(Link("codes"), computed_trellis(bits, BAND) if fits else gaussian(bits), (columns, rows), {}),
        node_of((torch.rand(1, rows) + 0.5) / columns**0.5, floats("f16"), Link("scale", group=columns)),
        node_of(hadamard().value.drawn(columns, IN), hadamard(), Link("hadamard")),
        node_of(torch.randn(columns, 1) / columns**0.5, floats("f16"), Link("zero")),
    )
    return Product(nodes[: 3 + centred])


def write_planned(
    folder: Path, path: Path, kind_of: Callable[[str, int], str], cache: Mapping[str, str] | None = None
) -> Path:
    """For the config and tokenizer in `folder`. `kind_of` is given a name, and the number of a bucket or an expert."""
    source = without_weights(folder, "random")
    with scratch() as journal, torch.random.fork_rng([]):
        torch.manual_seed(0)
        file = NativeFile(Rewritten(source, source.shapes, journal), "random codes", journal)
        for name, shape in source.shapes.items():
            if len(shape) < 2 or "conv1d" in name or name.endswith("bias"):
                values = (torch.randn(shape) / 8 + name.endswith("weight")).view(shape[0] if shape else 1, -1).T
                file.add(name, Product((node_of(values, floats("f32"), Link("codes")),)))
                continue
            *stack, rows, columns = stored_shape(source, name, shape)
            if table := not stack and rows == source.config.vocab_size:
                pieces = [bucket.sort().values for bucket in torch.randperm(rows).split(bucket_sizes(rows))]
            elif stack:
                pieces = [expert * rows + torch.arange(rows) for expert in torch.randperm(stack[0])]
            else:  # rows that make up for each other are stored a wave at a time
                pieces = [torch.arange(rows).view(-1, 2 if "q_proj" in name or "k_proj" in name else 1).T.flatten()]
            for i, piece in enumerate(pieces):
                kind = "BF16" if "router" in name or name.endswith("gate.weight") else kind_of(name, i)
                for block in piece.split(BLOCK_WEIGHTS // columns // BAND * BAND):
                    file.add_part(name, part_of(coded(kind, columns, len(block), table), block, True), bool(stack))
        file.write(path, cache)
    return path
