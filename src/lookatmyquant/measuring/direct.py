"""The paper's two methods, `direct` and `probe`: change one piece, and run the model."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

import torch

from ..effort import Settings
from ..formats.pieces import Piece, Pieces
from ..machine.journal import Journal, scratch
from ..model.stack import ENTRY
from ..planning import Calibration, fitting_types
from ..planning.menus import EXACT_CACHE, FLOATS
from ..progress import say, track
from ..text.calibration import Windows
from .alone import Alone
from .branches import Branches, Change
from .curvature import Measurer
from .probe import PROBE, matrix_layers, predicted, probed_menus
from .repair import left_by_repair
from .subject import Subject
from .trials import Damages, Menus
from .usage import with_allowance

TOGETHER = 8  # changes that go through the later layers side by side
KEPT_WEIGHTS = 2**29  # the most of their values that wait on disk, unless one piece has more
ENCODED_A_SECOND = 3e6  # weights, on one thread

Run = tuple[str, str]  # a piece or a cache, and an option or PROBE


def by_passes(
    subject: Subject, text: Windows, settings: Settings, seed: int, journal: Journal, probing: bool
) -> tuple[Damages, Calibration]:
    """Measuring by curvature comes first, for the menus and the calibration. Then each of its damages is replaced."""

    def wanted(menus: Menus) -> Menus:
        return probed_menus(subject.pieces, menus) if probing else menus

    layout = subject.pieces.layout
    with scratch() as states, scratch() as fitted:
        branches = Branches(subject, text.check, states)
        caches = {cache.name: cache.types(layout.native) for cache in layout.caches}
        _announce(subject, branches, wanted({piece.name: fitting_types(piece) for piece in layout.pieces} | caches))
        estimates, calibration = Measurer(subject, text, settings, seed, journal).run()
        subject, menus = subject.ranked(calibration), {name: list(menu) for name, menu in estimates.items()}
        alone = Alone(subject, calibration, settings, seed, fitted)
        damages = predicted(menus, _measured(subject.pieces, alone, branches, wanted(menus), journal))
    for name in matrix_layers(subject.pieces):
        damages[name] = {kind: kl * left_by_repair(kind, settings) for kind, kl in damages[name].items()}
    return with_allowance(damages, subject.pieces, subject.source), calibration


def _measured(pieces: Pieces, alone: Alone, branches: Branches, menus: Menus, journal: Journal) -> Damages:
    named = {piece.name: piece for piece in pieces.all}

    def change(name: str, kind: str) -> Change:
        return Change(alone.blocks(named[name], kind)) if name in named else Change(caches={name: kind})

    left = [(i, runs) for i, runs in enumerate(_in_turns(pieces, menus)) if not journal.finished(f"turn{i}")]
    for i, runs in track(left, "Running each change"):
        journal.put("kls", i, list(zip(runs, branches.kls(change(*run) for run in runs), strict=True)))
        journal.finish(f"turn{i}")
    found: Damages = defaultdict(dict)
    for (name, kind), kl in (result for turn in journal.series("kls") for result in turn):
        found[name][kind] = kl
    return found


def _in_turns(pieces: Pieces, menus: Menus) -> Iterator[list[Run]]:
    """Step by step. A tied table comes last, with the head, whose H it needs."""
    sizes = {tensor.name: tensor.weights for tensor in pieces.layout.pieces}
    for step, groups in sorted(pieces.groups.items()):
        some: list[Piece] = [table for table in pieces.tables if step == ENTRY and not pieces.is_tied(table)]
        names = [piece.name for piece in some + [piece for group in groups for piece in group.pieces]]
        count = max(1, min(TOGETHER, KEPT_WEIGHTS // max((sizes[name] for name in names), default=1)))
        names += [cache.name for cache in pieces.layout.caches if cache.layers[0] == step]
        runs = [(name, kind) for name in names for kind in menus[name]]
        yield from (runs[start : start + count] for start in range(0, len(runs), count))


def _announce(subject: Subject, branches: Branches, menus: Menus) -> None:
    pieces, layout = subject.pieces, subject.pieces.layout
    starts = {piece.name: branches.start_of(piece) for piece in pieces.all}
    starts |= {cache.name: cache.layers[0] for cache in layout.caches}
    exact = {piece.name: ("BF16", "F32") for piece in layout.pieces}  # for most checkpoints
    runs = [name for name, menu in menus.items() for kind in menu if kind not in exact.get(name, (EXACT_CACHE,))]
    weights = sum(t.weights * sum(kind not in (*FLOATS, PROBE) for kind in menus[t.name]) for t in layout.pieces)
    seconds = branches.seconds([starts[name] for name in runs]) + weights / (ENCODED_A_SECOND * torch.get_num_threads())
    say(f"This method adds {len(runs):,} passes, which will take about {timedelta(seconds=round(seconds))} more.")
