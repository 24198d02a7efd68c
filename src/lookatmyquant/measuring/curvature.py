"""Measuring by curvature: encode a sample of rows with each real code, and weigh the error by held-out gradients."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..codes.matmul import linear
from ..effort import Settings
from ..grammar.curvature import Curvature, fitted_curvature, with_lookup
from ..grammar.encode import encode
from ..model.products import squared_norms, weighted
from ..model.source import Source
from ..model.stack import Stack
from ..model.trace import Stage, Trace
from ..planning import Calibration
from ..progress import track
from ..text.calibration import Windows
from .backward import Backward, Seen
from .tally import Tally

Damages = dict[str, dict[str, float]]  # by weight, then by program
HEAD_ROWS = 8  # times the usual sample: a head has many rows, and very uneven ones
TEMPER = 0.6  # the power of a token's squared gradient that weighs it in building
UNREPAIRED = 0.9  # the share of a layer matrix's damage that is left once later matrices have been refitted


def by_curvature(
    source: Source,
    stack: Stack,
    trace: Trace,
    menus: Mapping[str, Sequence[str]],
    text: Windows,
    settings: Settings,
    seed: int,
) -> tuple[Damages, Calibration]:
    inputs = [stack.enter(text.fit) + stack.enter(text.check)]
    for layer in track(range(len(stack.layers)), "Running the model"):
        inputs.append([stack.run(layer, batch) for batch in inputs[-1]])

    backward, findings = Backward(stack, seed), _Findings(source, menus, text, settings)
    passing = backward.through_head(trace.head, track(inputs.pop(), "Measuring the head"))
    [head] = _tallies([trace.head], passing, text, settings.sample_rows * HEAD_ROWS)
    for layer in track(range(len(stack.layers))[::-1], "Measuring the layers"):
        passing = backward.through_layer(layer, trace.stages[layer], inputs.pop())
        for tally in _tallies(trace.stages[layer], passing, text, settings.sample_rows):
            findings.add_stage(tally, tally.h, UNREPAIRED)

    # An error in a row of the table also reaches the model wherever that token is looked up.
    gradients = torch.cat([gradient.flatten(0, 1) for gradient in backward.gradients])
    fit, check = gradients.split([text.fit.numel(), text.check.numel()])
    lookup = (squared_norms(fit, 1).sum() / head.h.trace()).nan_to_num(0, 0).item() if trace.tied else 0
    curvature = findings.add_stage(head, with_lookup(head.h, lookup))
    findings.add_lookups(trace.table, check, curvature if trace.tied else None)
    return findings.damages, findings.calibration(lookup)


def _tallies(stages: Sequence[Stage], passing: Iterable[list[Seen]], text: Windows, rows: int) -> list[Tally]:
    tallies = [Tally(stage, text.fit.numel(), rows) for stage in stages]
    for seen in passing:
        for tally, part in zip(tallies, seen, strict=True):
            tally.add(part)
    return tallies


def _tempered(emphasis: Tensor) -> Tensor:
    """The logarithm of each token's share in H, from its squared gradient, [windows, length].

    At full strength a few hard windows would crowd out the rest. The first position keeps its strength: attention
    rests on it in every text, and its small values must come out nearly exact.
    """
    logarithm = (emphasis + 1e-6).log()
    logarithm[:, 1:] *= TEMPER
    return logarithm


@dataclass
class _Findings:
    source: Source
    menus: Mapping[str, Sequence[str]]
    text: Windows
    settings: Settings

    def __post_init__(self) -> None:
        self.damages: Damages = {name: dict.fromkeys(menu, 0.0) for name, menu in self.menus.items()}
        self.damping: dict[str, float] = {}
        self.emphasis: dict[str, list[Tensor]] = defaultdict(list)

    def add_stage(self, tally: Tally, h: Tensor, share: float = 1) -> Curvature:
        stage, emphasis = tally.stage, torch.cat(tally.emphasis)
        self.emphasis[stage.kind].append(emphasis / (emphasis.mean() or 1))
        inputs, gradients = tally.held_out()
        curvature = fitted_curvature(h, weighted(inputs, squared_norms(torch.hstack(gradients), 1)))
        self.damping[stage.name] = curvature.damping

        rows = [self.source.tensor(name)[sample.rows] for name, sample in tally.samples.items()]
        effects: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
        for program, error in self._errors(stage.name, torch.cat(rows), curvature):
            outputs = linear(inputs, error.to(inputs.dtype)).split([len(part) for part in rows], 1)
            for name, output, gradient in zip(stage.linears, outputs, gradients, strict=True):
                effect = output.float().mul_(gradient).unflatten(0, self.text.check.shape)  # [windows, length, rows]
                effects[name][program] = effect.norm().item() ** 2, effect.sum(1).norm().item() ** 2
        for name, by_program in effects.items():
            # Errors at a window's tokens can push the same way. That ratio is noisy, so all programs share it.
            coherence = fmean([together / apart for apart, together in by_program.values() if apart] or [0])
            for program, (apart, _) in by_program.items():
                self.damages[name][program] += share * coherence * apart / (2 * len(inputs))
        return curvature

    def add_lookups(self, table: str, gradients: Tensor, curvature: Curvature | None) -> None:
        """A few frequent rows carry this damage, so their luck in rounding is averaged out over others' directions."""
        tokens, rows = self.text.check.unique(return_inverse=True)
        # Every use of a row in one window adds up before it is squared.
        uses, places = (rows + len(tokens) * torch.arange(len(rows))[:, None]).unique(return_inverse=True)
        summed = torch.zeros(len(uses), gradients.shape[1]).index_add_(0, places.flatten(), gradients.float())
        for program, error in self._errors(table, self.source.tensor(table)[tokens], curvature):
            directions = normalize(error[:: max(1, len(error) // self.settings.sample_rows)], dim=1)
            effects = linear(summed, directions).square().mean(1) * squared_norms(error, 1)[uses % len(tokens)]
            self.damages[table][program] += effects.sum().item() / (2 * rows.numel())

    def calibration(self, lookup: float) -> Calibration:
        means = {kind: torch.stack(parts).mean(0).view_as(self.text.fit) for kind, parts in self.emphasis.items()}
        return Calibration(
            origin=self.text.origin,
            fit=self.text.fit.int().numpy(),
            check=self.text.check.int().numpy(),
            emphasis={kind: _tempered(mean).half().numpy() for kind, mean in means.items()},
            damping=self.damping,
            lookup=lookup,
        )

    def _errors(self, name: str, rows: Tensor, curvature: Curvature | None) -> Iterable[tuple[str, Tensor]]:
        for program in self.menus[name]:
            error = encode(program, rows, curvature, self.settings.tries).dense() - rows
            if error.any():
                yield program, error
