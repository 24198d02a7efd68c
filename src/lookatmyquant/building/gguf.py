"""From a plan to a GGUF file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..effort import SETTINGS
from ..errors import InputError
from ..formats.contents import gguf_contents
from ..formats.read import read_weights
from ..formats.write import gguf_layout, write_gguf
from ..grammar.encode import encode
from ..grammar.nodes import Product
from ..model.source import Source
from ..model.stack import Stack, fastest_dtype
from ..model.trace import Trace, trace
from ..planning import Calibration, Plan
from ..progress import track
from ..score.kl import Scorer, summary, with_weights
from ..score.values import Score
from ..text.scoring import builtin_windows
from .layers import Builder


def build_gguf(source: Source, plan: Plan, path: Path) -> None:
    """Write straight to `path`."""
    stack = Stack(source.load(fastest_dtype()))
    found = trace(stack)
    layout, tries = gguf_layout(source, found.pieces), SETTINGS[plan.effort].tries
    types = plan.types_for(layout)
    programs = {piece.sources[0]: types[piece.name] for piece in layout.pieces}
    pieces: Iterator[tuple[str, Product]]
    if plan.calibration is None:
        pieces = ((n, encode(programs[n], source.tensor(n), None, tries)) for n in track(programs, "Encoding"))
    else:
        _check_calibration(plan.calibration, source, found)
        pieces = Builder(source, stack, found, programs, plan.calibration, tries).pieces()
    slots = {slot.parameter: slot for slot in gguf_contents(source).slots}
    packed = ((slots[name], piece.packed()) for name, piece in pieces)
    write_gguf(path, source, types, ((s.name, p if s.rows is None else p[s.rows]) for s, p in packed), plan.like)


def check_gguf(source: Source, plan: Plan, path: Path) -> Score:
    """Score the file, as read back from disk, on windows that no statistics were fitted to."""
    windows = torch.from_numpy(plan.calibration.check) if plan.calibration else builtin_windows(source.tokenizer)
    scorer = Scorer(source, {"check": windows})
    return summary(scorer.compare(with_weights(source, read_weights(path, source)))["check"])


def _check_calibration(calibration: Calibration, source: Source, found: Trace) -> None:
    stages = [found.head, *(stage for layer in found.stages for stage in layer)]
    covered = all(stage.name in calibration.damping and stage.kind in calibration.emphasis for stage in stages)
    if not covered or np.max([calibration.fit.max(), calibration.check.max()]) >= source.config.vocab_size:
        raise InputError("The plan's calibration does not belong to this model. Make a new plan with `lamq plan`.")
