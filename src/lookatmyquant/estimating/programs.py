"""What `run` will take in memory and disk, worked out from the model's shapes and the program's words."""

import math
from functools import lru_cache

import torch

from ..building.program import Job
from ..building.steps import reaching
from ..codes.float_formats import WIDE
from ..grammar.nodes import Link, node_of
from ..grammar.word import Word
from ..machine.resources import PROGRAM_BYTES
from ..model.flow import ENTERED_TOGETHER
from ..model.network import floats_of
from ..model.stack import BATCH_TOKENS, ENTRY
from .needs import Needs

COPYING = {"rescale", "rotate", "factor", "fold", "clip", "centre", "refit"}  # words that make new weights or a new H
SCALE_BITS = 1  # a weight, as with a float32 scale for every 32


def running_needs(job: Job, windows: int, length: int, show: bool) -> Needs:
    """With `windows` of calibration text, of which there may be none."""
    sizes, tokens = {name: math.prod(shape) for name, shape in job.shapes.items()}, windows * length
    stored = {name: size * WIDE[floats_of(job.source, name)].dtype.itemsize for name, size in sizes.items()}
    for name in job.nouns.matrices:
        words = (word for step in reaching(job.by_layer, name) for word in step.within())
        if bits := [_bits(word["type"]) for word in words if word.name == "restrict"]:
            stored[name] = round(sizes[name] * (max(bits) + SCALE_BITS) / 8)
    width, *sides = (job.shapes[name][1] for name in job.nouns.trace.tables)
    work = 4 * tokens * (5 * width + 2 * sum(sides)) + sum(stored[name] for name in job.nouns.matrices)
    if job.stream:  # every weight in float32, and a table's old values beside its new
        work += 4 * (sum(sizes.values()) + sizes[job.nouns.trace.table])
    return Needs(PROGRAM_BYTES + _memory(job, sizes, tokens, length, show), work, sum(stored.values()))


def _memory(job: Job, sizes: dict[str, int], tokens: int, length: int, show: bool) -> int:
    """The factors leave a margin over the measured peaks of the named methods."""
    nouns, stack = job.nouns, job.stack
    words = {word.name for step in job.by_layer for word in step.within()}
    layer = 4 * max(sum(sizes[name] for name in stack.names(step)) for step in range(stack.head))
    memory = layer * (4 if words & COPYING else 2) + 24 * max(sizes[name] for name in nouns.matrices)
    entry = batch = 0
    if tokens:
        stages = ([stage.name for stage in stages] for stages in nouns.trace.stages)
        columns = ([job.shapes[name][name not in job.source.transposed] for name in names] for names in stages)
        widths = max(columns, key=lambda widths: sum(w * w for w in widths))
        memory += 4 * sum(w * w for w in widths) * (5 if words & COPYING else 3)
        batch = 24 * max(BATCH_TOKENS, length) * sum(widths)
        rows = min(tokens, ENTERED_TOGETHER * BATCH_TOKENS) // 3  # distinct tokens
        entry = 6 * sum(min(rows * job.shapes[name][1], sizes[name]) for name in stack.tables)
        entry += 6 * sum(sizes[name] for name in stack.names(ENTRY))
    if job.stream:
        whole = show or any(map(job.stream.needed_whole, job.along_stream))
        memory = max(memory, 5 * layer + whole * 16 * sizes[nouns.trace.table])
    return max(memory, layer + entry) + batch


@lru_cache(maxsize=64)
def _bits(type: Word) -> float:
    """For each weight, found by encoding a few."""
    sample = torch.arange(256.0 * type.value.block).sin().view(-1, 16)
    return 8 * node_of(sample, type, Link("codes")).bytes / sample.numel()
