"""What a verb will take in memory, disk and time, worked out from the model's shapes before any weight is read."""

import math
import timeit
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch

from ..building.tuning import tuning_bytes, tuning_home
from ..codes.lanes import LANES
from ..codes.matmul import linear
from ..effort import Settings
from ..machine.cache import cache_folder
from ..machine.journal import bytes_kept
from ..machine.resources import PROGRAM_BYTES, Machine, check_disk, gigabytes
from ..measuring.direct import KEPT_WEIGHTS, TOGETHER
from ..measuring.fitting import tokens_wanted
from ..measuring.repair import error_at
from ..measuring.subject import Subject
from ..model.flow import BY_TOKEN, RECURRENT
from ..model.hub import bytes_to_fetch
from ..model.source import Source
from ..model.stack import BATCH_TOKENS, ENTRY, FEWEST_LOGIT_TOKENS, Stack
from ..progress import say, warn

# Fitted to the runs in docs/benchmarks.md.
PASS_SHARE = 0.6  # of the speed of one large product, that a pass through the model reaches
WRITING_SHARE = 0.2
ENCODED_A_SECOND = 8e6  # weights, on one thread
HANDLED_A_SECOND = 2e7  # weights read, packed, written and checked, whatever the threads and the device
SEARCHED_TOKENS = 50_000  # the search takes as long as building on this many more
KEPT_A_SECOND = 1e9  # bytes written to the journal or read back, which is most of the time on a GPU
ENCODING_BYTES = 400 * 2**20  # for one block of rows, or one batch's logits


@dataclass(frozen=True)
class Needs:
    memory: int
    work: int  # bytes in the cache
    output: int = 0
    seconds: float = 0
    tuning: int = 0  # the memory that tuning takes, if the file is coarse enough for it
    tunable: bool = False  # whether there is that much

    def check(self, source: Source, machine: Machine, output: Path | None = None) -> None:
        machine.check_memory(self.memory)
        work = cache_folder("work"), max(0, self.work - bytes_kept(source.name))
        download = source.folder, bytes_to_fetch(source.folder) if source.revision else 0
        check_disk([work, download, *([(output.parent, self.output)] if output else [])])

    def announce(self) -> None:
        clock = timedelta(seconds=round(self.seconds))
        say(f"Estimate: {clock}, {gigabytes(self.memory)} of memory, {gigabytes(self.work + self.output)} of disk.")
        if self.tuning > self.memory:
            outcome = "which is free" if self.tunable else "so it will be left out"
            (say if self.tunable else warn)(f"Tuning needs {gigabytes(self.tuning)} of memory, {outcome}.")


@dataclass(frozen=True)
class Rates:
    """Multiplications a second."""

    passes: float
    float32: float
    threads: int

    @classmethod
    def measured(cls, machine: Machine) -> "Rates":
        return cls(_rate(machine.dtype, machine.device), _rate(torch.float32, machine.device), torch.get_num_threads())


@cache
def _rate(dtype: torch.dtype, device: torch.device) -> float:
    """From the smallest product that takes a few milliseconds."""
    for size in (512, 1024, 2048, 4096, 8192):
        x = torch.ones(size, size, dtype=dtype, device=device)
        if (seconds := min(timeit.repeat(lambda x=x: linear(x, x)[0, 0].item(), number=1, repeat=6))) > 0.002:  # type: ignore[misc]
            break
    return size**3 / seconds


def scoring_needs(source: Source, stack: Stack, tokens: int, length: int = 512) -> Needs:
    """`length` is that of a window."""
    layer = max(_step_weights(source, stack).values())
    side = sum(source.shapes[name][1] for name in stack.tables[1:])  # what per-layer tables feed the layers
    memory = PROGRAM_BYTES + ENCODING_BYTES + 8 * layer + 200 * tokens
    memory += 4 * max(0, length - BATCH_TOKENS) * _token_values(source, stack, side)
    return Needs(memory, 4 * tokens * (4 * _width(source) + 2 * side))


def _token_values(source: Source, stack: Stack, side: int) -> int:
    """The most that a step holds for each token of a long window. The multiples are from measured peaks."""

    def outputs(step: int) -> int:
        """Of the matrices that are given the whole window."""
        whole = (name for name in stack.names(step) if not set(name.split(".")) & {*BY_TOKEN, *RECURRENT})
        return sum(source.shapes[name][name in source.transposed] for name in whole if len(source.shapes[name]) == 2)

    return 5 * _width(source) + max(7 * side, 2 * max(map(outputs, range(stack.head))))


def compiling_needs(
    subject: Subject,
    settings: Settings,
    tokens: int,
    file_bytes: int | None,
    measuring: bool,
    writing: bool = False,
    rewriting: bool = False,
    method: str = "curvature",
) -> Needs:
    """For measuring, for building a file of `file_bytes`, or for both. `tokens` is all the calibration text."""
    source, stack, size = subject.source, subject.stack, subject.stack.dtype.itemsize
    held_out = tokens * settings.check_windows // (settings.fit_windows + settings.check_windows)
    extra = settings.window * settings.extra_windows * (tokens >= settings.tokens)
    fitted = min(tokens + extra, max(tokens, tokens_wanted(subject.pieces)))  # in building
    checking, weights, memory = scoring_needs(source, stack, held_out), _step_weights(source, stack), []
    for step, groups in subject.pieces.groups.items():
        widths = [(group.pieces[0].width, max(1, group.stage.routed)) for group in groups] if tokens else []
        square, inputs = max((w * w for w, _ in widths), default=0), size * sum(w * uses for w, uses in widths)
        factoring = (19 if subject.pieces.layout.native else 11) * square  # H, its factors and any rotation
        passing = 8 * BATCH_TOKENS * inputs
        measured = 4 * sum(w * w for w, _ in widths) + 2 * held_out * inputs + max(factoring, passing)
        built = factoring + passing
        if step == stack.head:
            vocabulary = source.config.vocab_size
            stored = 4 + 2 * (size == 2) if rewriting or source.rewrite else 2  # a rewrite is computed in float32
            measured += stored * vocabulary * _width(source) + 6 * size * FEWEST_LOGIT_TOKENS * vocabulary
        else:  # the weights as stored, and as placed for one model or two
            measured += (size + 2 * (size > 2)) * weights[step]
            built += (2 * size + 2 * (size > 2)) * weights[step]
        held = max(measuring * measured, bool(file_bytes) * built)
        held += size * fitted * sum(group.pieces[0].width * group.stage.routed for group in groups)
        if step == ENTRY:  # the rows that the text looks up, and their gradients
            held += 2 * size * (tokens // 3 + 2 * held_out) * sum(source.shapes[name][1] for name in stack.tables)
        memory.append(PROGRAM_BYTES + ENCODING_BYTES + held)
    widest = max(piece.width for piece in subject.pieces.all)
    state = size * (_width(source) + sum(source.shapes[name][1] for name in stack.tables[1:]) // stack.head)
    # Running each change keeps the original's states at every step and its branches', in float32, and the changes.
    branching = 4 * held_out * state // size * (stack.head + 2 * TOGETHER) + 2 * fitted * state + _changes(subject)
    work = max(
        measuring * tokens * state * (stack.head + 3) + (method != "curvature") * branching,
        fitted * (8 * state + 2 * size * widest) + (file_bytes or 0) + checking.work,
    )
    coarse = bool(tokens and file_bytes and error_at(8 * file_bytes / source.parameters) >= settings.least_tuned)
    fits = tuning_home(subject) is not None
    tuned = min(tokens + extra, settings.window * settings.tuning_windows * settings.tuning_rounds) * coarse * fits
    fitted += settings.search * measuring * SEARCHED_TOKENS
    seconds = compiling_seconds(subject, settings, (tokens, fitted, tuned), Rates.measured(subject.machine))
    total = seconds[0] * writing + seconds[1] * measuring + seconds[2] * bool(file_bytes)
    return Needs(max(*memory, checking.memory), work, file_bytes or 0, total, coarse * sum(tuning_bytes(subject)), fits)


def compiling_seconds(
    subject: Subject, settings: Settings, counts: tuple[int, int, int], rates: Rates
) -> tuple[float, float, float]:
    """Of writing text, of measuring and of building. `counts` are the tokens measured, fitted and tuned."""
    tokens, fitted, tuned = counts
    shapes = {tensor.name: tensor.shape for tensor in subject.pieces.layout.pieces}
    layers = head = moments = factors = feedback = sampled = 0.0
    for step, groups in subject.pieces.groups.items():
        for group in groups:
            width, uses = group.pieces[0].width, max(1, group.stage.routed)
            active = uses * width * sum(len(piece.rows) for piece in group.holding(0))
            layers, head = (layers, active) if step == subject.stack.head else (layers + active, head)
            experts = subject.source.shapes[group.stage.name][0] if group.stage.routed else 1
            moments += uses * width**2 / 2
            factors += width**3 / 3 * bool(tokens) * experts
            feedback += 2 * width * bool(tokens) * sum(math.prod(shapes[piece.name]) for piece in group.pieces)
            rows = settings.sample_rows * len(group.pieces)  # too few to keep many threads busy
            sampled += 16 * rows * width * min(experts, 6) * max(1, rates.threads / -(-rows // LANES))
    passes, float32 = PASS_SHARE * rates.passes, PASS_SHARE * rates.float32
    encoded = ENCODED_A_SECOND * rates.threads * (0.5 if subject.pieces.layout.native else (96 / settings.tries) ** 0.5)
    measuring = tokens * (3 * layers + 2 * head + moments) / passes + 3 * factors / float32 + 2 * sampled / encoded
    writing = tokens * (layers + head) / (WRITING_SHARE * rates.passes)
    building = (fitted * (2.8 * layers + 2 * moments) + tuned * (4 * layers + 3 * head)) / passes
    building += sum(map(math.prod, shapes.values())) * (1 / encoded + 1 / HANDLED_A_SECOND)
    kept = subject.stack.dtype.itemsize * _width(subject.source) * subject.stack.head / KEPT_A_SECOND  # for each token
    measuring, building = measuring + 5 * tokens * kept, building + 20 * fitted * kept
    return writing, measuring, building + (factors + feedback + max(tokens / 4, 1500) * (layers + head)) / float32


def _changes(subject: Subject) -> int:
    """The bytes of the changed pieces that wait together, each in place of an earlier one."""
    largest = max(piece.weights for piece in subject.pieces.layout.pieces)
    return 4 * (largest + sum(min(largest, KEPT_WEIGHTS // count) for count in range(2, TOGETHER + 1)))


def _width(source: Source) -> int:
    return next(iter(source.shapes.values()))[1]


def _step_weights(source: Source, stack: Stack) -> dict[int, int]:
    """Without the tables and the head."""
    return {step: stack.size(step, source.shapes) for step in range(ENTRY, stack.head)}
