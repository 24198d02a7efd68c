"""Ranking options from the weights alone, for `--calibration none`. The figures are not KL."""

from collections.abc import Mapping, Sequence

from ..effort import Settings
from ..grammar.encode import encode
from ..model.source import Source
from ..model.trace import Trace
from ..progress import track
from .curvature import Damages

# The same relative error costs about this many times more, for each layer of the model, than in one layer's matrix.
HEAD_COST = 2.0
LOOKUP_COST = 0.4


def by_weights(source: Source, trace: Trace, menus: Mapping[str, Sequence[str]], settings: Settings) -> Damages:
    damages = {}
    for name in track(menus, "Measuring the weights"):
        weight = source.tensor(name)
        rows = weight[:: max(1, len(weight) // settings.sample_rows)].double()
        cost = len(trace.stages) * (HEAD_COST * (name == trace.head.name) + LOOKUP_COST * (name == trace.table)) or 1
        errors = {program: encode(program, rows, None, settings.tries).dense() - rows for program in menus[name]}
        size = rows.square().sum().item() or 1
        damages[name] = {program: cost * error.square().sum().item() / size for program, error in errors.items()}
    return damages
