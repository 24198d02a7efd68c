"""Measuring by curvature: forward through the model, then back, holding one step's weights at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..effort import Settings
from ..formats.native.pieces import ranked
from ..grammar.curvature import Curvature, with_lookup
from ..machine.heap import release_memory
from ..machine.journal import Journal
from ..model.flow import Flow, distinct
from ..model.products import squared_norms
from ..model.stack import ENTRY, Batch, Held, Stack, batched
from ..planning import Calibration
from ..planning.menus import is_program
from ..progress import track
from ..text.calibration import Windows
from .backward import Gradients, Seen, differentiate, fisher_noise
from .caches import cache_damages
from .menus import in_blocks, menu_of
from .outputs import row_feedbacks
from .pooling import pooled
from .repair import left_by_repair
from .subject import Subject
from .tally import Tally, fitted, held_out
from .trials import Damages, Menus, Trial, centred, lookup_damages, lookups_of, tried
from .usage import token_ranks, with_allowance

RARE = 16  # times fewer held-out tokens than the busiest sampled expert has
HEAD_ROWS = 8  # times the usual sample: a head has many rows, and very uneven ones, unless it is in buckets
TEMPER = 0.6  # the power of a token's squared gradient that weighs it in building

Reduce = Callable[[dict[str, Seen]], Any]


@dataclass(frozen=True)
class _Gathered:
    """What the backward pass found in one step."""

    step: int
    trials: list[Trial]
    menus: Menus
    left: dict[str, float]  # by piece: the share of its damage that feedback across rows leaves
    emphasis: list[tuple[str, Tensor]]  # with the kind of each stage
    lookups: dict[str, list[Tensor]]  # at the entry, by table: each batch's gradient, or its size if it is fitted
    caches: list[Damages]  # each batch's share
    uses: dict[str, Tensor]  # of the head, and of each stack of experts


@dataclass
class Measurer:
    subject: Subject
    text: Windows
    settings: Settings
    seed: int
    journal: Journal

    def __post_init__(self) -> None:
        self.source, self.stack, self.pieces = self.subject.source, self.subject.stack, self.subject.pieces
        self.machine = self.subject.machine
        self._fit = len(fit := batched(self.text.fit))
        self._flow = Flow("forward", self.stack, self.journal, fit + batched(self.text.check))

    def run(self) -> tuple[Damages, Calibration]:
        journal, head = self.journal, self.stack.head
        self._flow.run(track(self._flow.left(), "Running the model"), self.source, self.machine.map, keep=True)
        steps = [step for step in range(head, ENTRY - 1, -1) if not journal.finished(f"backward{step}")]
        gathered = iter(self.machine.overlapped(map(self._gather, steps)))
        for step in track(steps, "Measuring the layers"):
            journal.put("findings", step - ENTRY, self._findings(next(gathered)))
            journal.finish(f"backward{step}", drop=[self._flow.series(step), f"gradient{step + 1}"])
        return self._summary()

    def _gather(self, step: int) -> _Gathered:
        exact = self.stack.read(self.source, step, distinct(self._flow.tokens) if step == ENTRY else None)
        layout, groups = self.pieces.layout, self.pieces.groups[step]
        tables = list(dict.fromkeys(table.weight for table in self.pieces.tables)) if step == ENTRY else []
        caches = [cache for cache in layout.caches if cache.layers[0] == step]
        tallies = [Tally(group) for group in groups]
        lookups: dict[str, list[Tensor]] = defaultdict(list)
        by_cache: list[Damages] = []
        watched = [name for group in groups for name in group.stage.linears] + tables + [c.name for c in caches]
        task = partial(_backward, self.stack, step, held := self.stack.placed(exact), watched)

        def gather(batches: range, reducers: list[Reduce], whole: bool) -> None:
            reducers += [partial(_looked_up, table, whole) for table in tables]
            reducers += [partial(cache_damages, caches if whole else [], layout.native, self.text.check.shape)]
            takers: list[Any] = [
                *(tally.add for tally in tallies),
                *(lookups[name].append for name in tables),
                by_cache.append,
            ]
            results = self.machine.map(partial(task, reducers), map(partial(self._arriving, step), batches))
            for i, (below, fed, chunks) in zip(batches, results, strict=True):
                self.journal.put(f"gradient{step}", i, below)
                if fed:
                    self.journal.put(f"fed{step}", i, fed)
                for parts in chunks:
                    for take, part in zip(takers, parts, strict=True):
                        take(part)

        gather(range(self._fit), [partial(fitted, group) for group in groups], False)
        head = step == self.stack.head
        parted = [tally for tally in tallies if layout.native and (head or tally.group.stage.routed)]
        uses = {tally.group.stage.name: tally.use() for tally in parted}
        for tally in parted:
            tally.rank(self._ranks(tally.group.stage.name, uses[tally.group.stage.name]))
        rows = self.settings.sample_rows * (HEAD_ROWS if head and not layout.native else 1)
        sampling: list[Reduce] = [partial(held_out, tally.group, tally.sample(exact, rows)) for tally in tallies]
        gather(range(self._fit, len(self._flow.tokens)), sampling, True)
        release_memory()
        menus = {p.name: menu_of(p, layout, [exact[p.weight]], t.peak) for t in tallies for p in t.group.pieces}
        programs = any(is_program(kind) for menu in menus.values() for kind in menu)
        return _Gathered(
            step,
            [trial for tally in tallies for trial in tally.trials(exact, self.text.check.shape[1], programs)],
            menus,
            {name: left for name, (_, left) in row_feedbacks(self.subject, step, held, self._flow, self._fit).items()},
            [(tally.group.stage.kind, torch.cat(tally.emphasis)) for tally in tallies],
            lookups,
            by_cache,
            uses,
        )

    def _ranks(self, name: str, use: Tensor) -> Tensor:
        if len(shape := self.source.shapes[name]) > 2:
            return use.argsort(descending=True, stable=True)
        return token_ranks(self.source, shape[0], self.text.fit, use)

    def _arriving(self, step: int, i: int) -> tuple[Batch, Gradients | int]:
        """A batch with the gradient of what `step` makes of it, or at the head a seed."""
        batch, device = self._flow.batch(step, i), self.stack.device
        if step == self.stack.head:
            return batch, hash((self.seed, i)) % 2**31
        above = self.journal.get(f"gradient{step + 1}", i, device)
        if step == ENTRY:
            layers = [layer for layer in range(self.stack.head) if self.journal.has(f"fed{layer}", i)]
            above = [above[0], *(g for layer in layers for g in self.journal.get(f"fed{layer}", i, device))]
        return batch, above

    def _findings(self, found: _Gathered) -> dict[str, Any]:
        trace, trials, menus, lookup = self.pieces.trace, found.trials, dict(found.menus), 0.0
        uses, head = found.uses, None
        if found.step == self.stack.head:  # if it is tied, its H is not whole until its lookups have been seen
            waiting = [tuple(trials.pop())] if trace.tied and trials else []
            self.journal.put("head", 0, (waiting, menus, uses.get(trace.head.name)))
        elif found.step == ENTRY:
            waiting, own_menus, predicted = self.journal.get("head", 0, self.stack.device)
            uses = uses | ({} if predicted is None else dict.fromkeys(trace.tables, predicted.cpu()))
            for head in (Trial(*fields) for fields in waiting):
                lookup = (sum(found.lookups[trace.table][: self._fit]) / head.h.trace().cpu()).nan_to_num(0, 0).item()
                trials.append(head := head._replace(h=with_lookup(head.h, lookup)))
                menus |= own_menus
        ranks = {name: self._ranks(name, use) for name, use in uses.items()}
        damages: list[Damages] = [{name: dict.fromkeys(menu, 0.0) for name, menu in menus.items()}, *found.caches]
        damping: dict[str, float] = {}
        results = self.machine.map_encoders(partial(tried, menus), trials)
        for trial, (stage, amount, some) in zip(trials, results, strict=True):
            # An expert that ran on a few held-out tokens chooses by chance, and must not set the whole stack's.
            if RARE * len(trial.inputs) >= max(len(each.inputs) for each in trials if each.stage == stage):
                damping[stage] = max(amount, damping.get(stage, 0))
            damages.append({n: {p: self._left_of(found, n, p) * d for p, d in some[n].items()} for n in some})
        if found.step == ENTRY:
            damages.append(self._lookups(found, ranks, menus, head and Curvature(head.h, damping[head.stage])))
        return {"damages": damages, "damping": damping, "emphasis": found.emphasis, "lookup": lookup, "ranks": ranks}

    def _lookups(self, found: _Gathered, ranks: dict[str, Tensor], menus: Menus, tied: Curvature | None) -> Damages:
        source, damages = self.source, {}
        used = {name: lookups_of(self.text.check, torch.cat(g[self._fit :])) for name, g in found.lookups.items()}
        for table in (table.ranked(ranks.get(table.parameter)) for table in self.pieces.tables):
            tokens, gradients = used[table.weight]
            menu = menus.get(table.name) or menu_of(table, self.pieces.layout, in_blocks(source, table, table.weight))
            distinct, places = tokens[inside := torch.isin(tokens, table.rows)].unique(return_inverse=True)
            rows = centred(table, source.tensor(table.weight, distinct))
            sample = rows[:: max(1, len(rows) // self.settings.sample_rows)]
            looked_up = squared_norms(rows, 1)[places], gradients[inside]
            damages[table.name] = lookup_damages(menu, sample, looked_up, tied if self.pieces.is_tied(table) else None)
        return damages

    def _left_of(self, found: _Gathered, piece: str, program: str) -> float:
        """The share of a trial's damage that is still there once the file is built and tuned."""
        share = self.settings.refinement * found.left.get(piece, 1)
        return share * left_by_repair(program, self.settings) if ENTRY < found.step < self.stack.head else share

    def _summary(self) -> tuple[Damages, Calibration]:
        damages: Damages = defaultdict(lambda: defaultdict(float))
        damping: dict[str, float] = {}
        lookup, ranks = 0.0, dict[str, Tensor]()
        emphasis: dict[str, tuple[Any, int]] = defaultdict(lambda: (0, 0))  # its sum, and the stages in it
        for found in self.journal.series("findings"):
            for name, by_program in (item for some in found["damages"] for item in some.items()):
                for program, damage in by_program.items():
                    damages[name][program] += damage
            for kind, values in found["emphasis"]:
                emphasis[kind] = emphasis[kind][0] + values / (values.mean() or 1), emphasis[kind][1] + 1
            damping |= found["damping"]
            lookup += found["lookup"]
            ranks |= found["ranks"]
        text, damages = self.text, {name: pooled(menu) for name, menu in damages.items()}
        return with_allowance(damages, ranked(self.pieces, ranks), self.source), Calibration(
            origin=text.origin,
            fit=text.fit.int().numpy(),
            check=text.check.int().numpy(),
            extra=None if text.extra is None else text.extra.int().numpy(),
            emphasis={k: _tempered((total / n).view_as(text.fit)).half().numpy() for k, (total, n) in emphasis.items()},
            damping=damping,
            lookup=lookup,
            ranks={name: order.int().numpy() for name, order in ranks.items()},
        )


def _backward(
    stack: Stack, step: int, held: Held, watched: list[str], reducers: Sequence[Reduce], item: tuple[Batch, Any]
) -> tuple[Gradients, Gradients, list[list[Any]]]:
    """The gradients below one batch, and what each reducer makes of it: at the head, of each of its chunks."""
    batch, above = item

    def reduced(part: Batch, gradients: Any) -> tuple[Gradients, Gradients, list[list[Any]]]:
        passed = differentiate(stack, step, part, gradients, watched)
        return passed.below, passed.fed, [[reduce(passed.seen) for reduce in reducers]]

    with stack.substituted(held):
        if step != stack.head:
            return reduced(batch, above)
        noise = partial(fisher_noise, generator=torch.Generator().manual_seed(above))
        chunks: list[Any] = [reduced(Batch(hidden), noise) for hidden in stack.chunks(batch.hidden)]
    return [torch.cat([chunk[0][0] for chunk in chunks]).view_as(batch.hidden)], [], [chunk[2][0] for chunk in chunks]


def _looked_up(table: str, whole: bool, seen: dict[str, Seen]) -> Tensor:
    gradient = seen[table].gradient
    return (gradient if whole else squared_norms(gradient, 1).sum()).cpu()


def _tempered(emphasis: Tensor) -> Tensor:
    """The logarithm of each token's share in H, from its squared gradient, [windows, length].

    At full strength a few hard windows would crowd out the rest. The first position keeps its strength: attention
    rests on it in every text, and its small values must come out nearly exact.
    """
    logarithm = (emphasis + 1e-6).log()
    logarithm[:, 1:] *= TEMPER
    return logarithm
