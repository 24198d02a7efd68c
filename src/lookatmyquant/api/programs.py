"""`run`."""

import torch
from torch import Tensor

from ..building.program import Job
from ..effort import SETTINGS
from ..estimating.programs import running_needs
from ..formats.native.header import inspect_native
from ..formats.native.write import check_storable
from ..grammar.encode import needs_data
from ..grammar.text import parse
from ..grammar.word import Word
from ..machine.resources import open_machine
from ..model.source import open_source
from ..text.choice import calibration_text
from .arguments import (
    PathLike,
    Paths,
    as_effort,
    as_output,
    as_resources,
    as_seed,
    calibration_files,
)
from .results import Ran


@torch.no_grad()
def run(
    model: PathLike,
    output: PathLike,
    *,
    program: str | Word,
    calibration: Paths | Tensor | None = None,
    effort: str = "default",
    seed: int = 0,
    show: bool = False,
    max_memory: str | int | None = None,
) -> Ran:
    """Run one program on every layer matrix and write a native file. `calibration` may be tokens, [windows, length]."""
    tokens, files = (calibration, None) if isinstance(calibration, Tensor) else (None, calibration_files(calibration))
    word, level, seed, resources = parse(program), as_effort(effort), as_seed(seed), as_resources("cpu", max_memory)
    path, source = as_output(output, ".lamq", files or []), open_source(model)
    job, unwritten = Job(source, word), files == [] and needs_data(word)
    with open_machine(*resources) as machine:
        if files and (text := calibration_text(source, files, level, seed, machine)):
            tokens = text.fit
        settings = SETTINGS[level]
        windows, length = (settings.fit_windows, settings.window) if unwritten else job.windows(tokens).shape
        running_needs(job, windows, length, show).check(source, machine, path)
        check_storable(source)
        if unwritten and (text := calibration_text(source, files, level, seed, machine)):
            tokens = text.fit
    steps: list[str] = []
    bits = job.run(tokens, path, steps.append if show else None)
    found = inspect_native(path)
    return Ran(
        path=str(path),
        bytes=found.bytes,
        bits_per_weight=bits.whole,
        types=found.types,
        program=str(word),
        matrix_bits_per_weight=bits.matrices,
        steps=steps,
    )
