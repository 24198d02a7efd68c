"""The work of `ladder`, once its arguments are checked. Importing this takes seconds."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ...building.files import building_files
from ...building.sharing import EVERY
from ...effort import SETTINGS
from ...errors import InputError
from ...estimating.needs import Needs, compiling_needs, scoring_needs
from ...machine.journal import resumable
from ...measuring.subject import Subject
from ...model.source import Source, open_source
from ...planning import RECIPES, Budget, Plan, Profile
from ...planning.memory.footprint import Footprint
from ...planning.memory.serving import Serving, whole_cells
from ...planning.recipes.tiers import named_share, neighbours, tier_bytes
from ...progress import say
from ...reporting.card import CARD, CURVE, Card
from ...reporting.ladder import Rung, Verdict
from ...score.kl import scoring
from ...text.choice import BUILT_IN, OWN, scoring_text
from ...text.scoring import WINDOW, scoring_windows
from ...text.tokens import window_length
from .. import steps
from ..arguments import Output, PathLike, Resources
from ..ladders import FEWEST_WINDOWS, Ladder, Order
from ..parts import plan_parts
from ..profiles import opened, profile_of, text_of
from . import canary
from .canary import Judge, Scored
from .stock import stock_plan

CONTEXTS = 4096, 32_768  # that the card gives memory for
LONGEST_NAME = 160  # bytes, which leaves room in a file's name for the rung and the part
ORIGINS = {OWN: "text that the original model wrote", BUILT_IN: "LookAtMyQuant's built-in text"}

Made = TypeVar("Made")


def ladder(model: PathLike, order: Order, resources: Resources) -> Ladder:
    method, folder, left_out = order.method, order.folder, dict[str, str]()
    with opened(source := open_source(model, base=order.base), resources) as subject:

        def output(rung: str) -> Output:
            return Output(folder.path / file_name(source, rung), _split_size(subject, order, rung))

        def possible(rung: str) -> None:
            steps.check_possible(subject, Budget.parse(tier=rung), (), output(rung))

        def planned(rung: str) -> Plan:
            plan = plan_parts(profile, Budget.parse(tier=rung), (), output(rung).split_size)
            steps.check_split(subject, plan.pieces, output(rung), plan.max_bytes)
            return plan

        rungs = list(_those_that_work(order.rungs, possible, left_out))
        folder.check([CARD, CURVE, *(file_name(source, rung) for rung in rungs)])
        _ = source.card  # a damaged one is refused before the work
        length = window_length(source, WINDOW)
        texts = {str(path): scoring_windows(path, source.tokenizer, order.windows, length) for path in order.texts}
        if texts and sum(map(len, texts.values())) < FEWEST_WINDOWS:
            raise InputError(f"The canary needs {FEWEST_WINDOWS} windows of {length} tokens. Give a longer --text.")
        needs = _needs(subject, order, rungs, order.windows * length * max(1, len(texts)))
        needs.check(source, subject.machine, folder.path / CARD)

        _, profile = profile_of(subject, [subject], text_of(subject, method), method, Budget.parse(tier=rungs[0]), ())
        plans = _those_that_work(rungs, planned, left_out)
        smallest = min(plans, key=lambda rung: plans[rung].bytes)
        tried = _those_that_work(dict.fromkeys([smallest, *canary.USUAL]), lambda r: plans.get(r) or planned(r), {})
        say(f"Building {len(plans)} rungs.")
        needs.announce()
        texts = texts or scoring_text(source, order.windows, length, method.seed, subject.machine)
        with (
            resumable(source.name, "ladder", str(folder.path.resolve())) as journal,
            folder.staging() as staging,
            scoring(source, texts, subject.machine) as scorer,
        ):
            described = [path.name for path in order.texts] or [ORIGINS[origin] for origin in texts]
            job = _Job(subject, order, profile, Judge(subject, scorer, texts, journal), staging, described, left_out)
            return job.run(plans, tried, sum(map(len, texts.values())))


def file_name(source: Source, rung: str) -> str:
    """With nothing in it that a file system, a URL or a shell would trip on."""
    name = re.sub(r"[^\w.+-]+", "-", Path(source.name).name).strip(".-") or "model"
    return f"{name.encode()[:LONGEST_NAME].decode(errors='ignore')}-{rung}.gguf"


def _split_size(subject: Subject, order: Order, rung: str) -> int | None:
    """One size is given for all rungs, and those that fit in it stay whole."""
    layout = subject.pieces.layout
    return None if tier_bytes(layout, rung) + layout.extra_bytes <= (order.split_size or 0) else order.split_size


def _those_that_work(rungs: Iterable[str], make: Callable[[str], Made], left_out: dict[str, str]) -> dict[str, Made]:
    """The others go into `left_out`, with the cause of their refusal."""
    made, refusal = {}, ""
    for rung in rungs:
        try:
            made[rung] = make(rung)
        except InputError as error:
            refusal, left_out[rung] = str(error), str(error).partition(". ")[0].removesuffix(".") + "."
    if not made:
        raise InputError(f"None of the rungs can be made. {refusal}")
    return made


def _needs(subject: Subject, order: Order, rungs: Sequence[str], scored: int) -> Needs:
    """For building, with the canary's files. All of them wait in the journal, and then in the folder."""
    layout, settings = subject.pieces.layout, SETTINGS[order.method.effort]
    sizes = [tier_bytes(layout, rung) for rung in rungs]
    least, count = min(sizes), len(sizes) + 5  # at most two more of ours, and three stock files
    total = sum(sizes) + 5 * max(least, layout.parameters * 5 // 8)
    one = compiling_needs(subject, settings, settings.tokens * (order.method.files is not None), least, measuring=False)
    squares = [[group.pieces[0].width ** 2 for group in groups] or [0] for groups in subject.pieces.groups.values()]
    states = (one.work - least) * (1 + count / (2 * EVERY))
    quantizing = (2 * layout.parameters + layout.header_bytes + max(sizes)) * canary.has_quantizer(order.method)
    return replace(
        one,
        memory=one.memory + 12 * max(map(sum, squares)),  # the original's H and factor for every stage
        work=round(states) + total + scoring_needs(subject.source, subject.stack, scored).work,
        output=max(quantizing, total + min(max(sizes), order.split_size or 0)),
        seconds=one.seconds * (1 + len(sizes) / 2),
    )


@dataclass
class _Job:
    subject: Subject
    order: Order
    profile: Profile
    judge: Judge
    staging: Path
    texts: list[str]  # in words
    left_out: dict[str, str]

    def run(self, plans: dict[str, Plan], tried: dict[str, Plan], windows: int) -> Ladder:
        parts = max(_split_size(self.subject, self.order, rung) or 0 for rung in tried)
        kept = canary.verdict_path(self.profile.layout, self.order.method, tried, windows, parts)
        if verdict := canary.recalled(kept):
            say("Using the canary's verdict on an earlier model of these shapes.")
        else:
            recipes, theirs = [*dict.fromkeys(name for rung in tried for name in neighbours(rung))], None
            if self.profile.calibration and canary.has_quantizer(self.order.method):
                theirs = self.judge.by_llama_quantize(recipes, self.profile.calibration, self.staging)
            rivals = {} if theirs else {f"stock-{name}": stock_plan(self.profile, name) for name in recipes}
            with self._built(plans | tried | rivals) as scores:
                stock = theirs or {name: scores[f"stock-{name}"] for name in recipes}
                ours = {rung: scores[rung] for rung in tried}
                verdict = canary.judged(ours, stock, self.profile.layout.parameters, bool(theirs))
                result = self._published(plans, scores, verdict) if verdict.passed else None
                # A llama-quantize that failed may be repaired by the next run.
                if verdict.by_llama_quantize == canary.has_quantizer(self.order.method):
                    canary.remember(verdict, kept)  # not sooner, or a run that carries on would build other files
            if result:
                return result
        if not verdict.passed:
            say("Our layouts lost the canary, so the files will have the stock layout.")
            plans = _those_that_work(plans, self._stock, self.left_out)
        with self._built(plans) as scores:
            return self._published(plans, scores, verdict)

    def _stock(self, rung: str) -> Plan:
        if rung not in RECIPES:
            raise InputError(f"Our layouts lost the canary, and llama.cpp has none for {rung}. Choose other rungs.")
        return stock_plan(self.profile, rung, _split_size(self.subject, self.order, rung))

    def _path(self, rung: str) -> Path:
        return self.staging / file_name(self.subject.source, rung)

    @contextmanager
    def _built(self, plans: Mapping[str, Plan]) -> Iterator[dict[str, Scored]]:
        """A run that is stopped before the block ends can be resumed."""
        with building_files(self.subject, {self._path(name): plan for name, plan in plans.items()}):
            scores = {}
            for name in plans:
                scores[name] = self.judge.score(self._path(name))
                say(f"{name} has KL {scores[name].score.kl:.4g}.")
            yield scores

    def _published(self, plans: Mapping[str, Plan], scores: Mapping[str, Scored], verdict: Verdict) -> Ladder:
        source, folder = self.subject.source, self.order.folder
        rungs, no_closer = descending([self._rung(name, plan, scores[name]) for name, plan in plans.items()])
        left_out = {name: why for name in self.order.rungs if (why := (self.left_out | no_closer).get(name))}
        name = source.name if source.revision else Path(source.name).name
        commands = self.order.commands(name if source.revision else f"./{name}", rungs)
        card = Card(name, source.revision, source.card, rungs, left_out, verdict, self.texts, *commands)
        # llama.cpp opens a split file's first part, so that comes last, and the card comes after all.
        files = [self.staging / file for rung in rungs for file in reversed(rung.files)]
        folder.publish([*files, *card.write(self.staging)])
        notes = [] if source.revision else ["The model is a local folder, so the card names no base_model on the hub."]
        notes += [] if source.card.get("license") else ["The model's own card gives no licence, so this one has none."]
        if others := sorted({path.name for path in folder.path.glob("*.gguf")} - {file.name for file in files}):
            notes.append(f"These were in the folder already, and are not on the card: {', '.join(others)}.")
        paths = {"path": str(folder.path), "card": str(folder.path / CARD)}
        return Ladder(**paths, rungs=rungs, left_out=left_out, canary=verdict, notes=notes)

    def _rung(self, name: str, plan: Plan, scored: Scored) -> Rung:
        source, layout, path = self.subject.source, self.profile.layout, self._path(name)
        written = steps.published(source, path, Output(path, _split_size(self.subject, self.order, name)))
        contexts = {tokens: whole_cells(tokens) for tokens in (window_length(source, most) for most in CONTEXTS)}
        return Rung(
            **dict(scored.score),
            name=name,
            files=[Path(part).name for part in written.parts or [written.path]],
            bytes=written.bytes,
            bits_per_weight=written.bits_per_weight,
            types=written.types,
            named_share=named_share(layout, name, plan.pieces),
            memory={
                tokens: sum(Footprint(layout, cells, 1).named(Serving(cells), plan.pieces).values())
                for tokens, cells in contexts.items()
            },
        )


def descending(rungs: Iterable[Rung]) -> tuple[list[Rung], dict[str, str]]:
    """By rising size, those that are closer than every smaller one, and why the others are left out."""
    kept, reasons = list[Rung](), {}
    for rung in sorted(rungs, key=lambda rung: (rung.bytes, rung.kl)):
        if kept and not rung.kl < (last := kept[-1]).kl:
            reasons[rung.name] = (
                f"It is no closer than {last.name}: KL {rung.kl:.4g} in {rung.bytes:,} bytes, "
                f"against {last.kl:.4g} in {last.bytes:,}."
            )
        else:
            kept.append(rung)
    return kept, reasons
