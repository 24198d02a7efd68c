"""`run`, and the other ways into the grammar and its files."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..building.program import check_program, run_program
from ..errors import InputError
from ..formats.native import NativeFile, load_native
from ..formats.native_header import inspect_native
from ..grammar.encode import needs_data
from ..grammar.text import parse
from ..grammar.word import Word
from ..machine.resources import Machine
from ..model.source import open_source
from ..text.choice import calibration_text
from .arguments import PathLike, Paths, as_effort, as_output, as_path, as_seed, calibration_files, is_native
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
) -> Ran:
    """Run one program on every layer matrix and write a native file. `calibration` may be tokens, [windows, length]."""
    tokens, files = (calibration, None) if isinstance(calibration, Tensor) else (None, calibration_files(calibration))
    word, level, seed = parse(program), as_effort(effort), as_seed(seed)
    path, source = as_output(output, ".lamq", files or []), open_source(model)
    check_program(source, word)
    if (files or needs_data(word)) and (text := calibration_text(source, files, level, seed, Machine())):
        tokens = text.fit
    steps: list[str] = []
    result = run_program(source, word, tokens, steps.append if show else None)
    NativeFile(source, str(result.program), result.model, result.parameters).write(path)
    found = inspect_native(path)
    return Ran(
        path=str(path),
        bytes=found.bytes,
        bits_per_weight=result.bits_per_weight,
        types=found.types,
        program=str(result.program),
        matrix_bits_per_weight=result.matrix_bits_per_weight,
        steps=steps,
    )


def load(file: PathLike) -> PreTrainedModel:
    """A native file as a transformers model, in float32."""
    if not is_native(path := as_path(file)):
        raise InputError(f"{path} is not a .lamq file. A GGUF file runs in llama.cpp, and `lamq eval` scores it.")
    return load_native(path)
