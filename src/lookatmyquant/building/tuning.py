"""Tuning: with the codes fixed, fit block scales and norm gains to the original model's predictions, end to end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..effort import Settings
from ..machine.journal import Journal
from ..machine.resources import CPU, PROGRAM_BYTES, gigabytes
from ..measuring.backward import Gradients, differentiate
from ..measuring.fitting import fitted_batches
from ..measuring.repair import relative_error
from ..measuring.subject import Subject
from ..model.flow import Flow
from ..model.stack import BATCH_TOKENS, ENTRY, FEWEST_LOGIT_TOKENS, Batch, batched
from ..planning import Calibration
from ..progress import say, track, warn
from ..score.values import Score
from ..text.tokens import mixed
from .adjustable import Adjustable, Changes, adjustable_pieces

RATE = 0.01  # one step's change, over the relative error of the codes
MEMORY = 0.95  # of the running mean of squared gradients, which steps are divided by the root of


def tune(
    subject: Subject,
    types: Mapping[str, str],
    calibration: Calibration,
    settings: Settings,
    journal: Journal,
    path: Path,
    check: Callable[[], Score],
    name: str = "",
) -> Score | None:
    """Change the file at `path` for as long as `check` finds it closer. Gives its score, unless it is left alone.

    Files that have a `name` each may share a journal, and then the original is run once for all.
    """
    if mean_error(subject, types) < settings.least_tuned:
        return None
    if not (home := tuning_home(subject)):
        warn(f"The file is not tuned, as that needs {gigabytes(sum(tuning_bytes(subject)))} of memory.")
        return None
    best = check()
    kinds = [list(torch.from_numpy(windows)) for windows in (calibration.extra, calibration.fit) if windows is not None]
    batches = batched(torch.stack(mixed(kinds)[: settings.tuning_rounds * settings.tuning_windows]))
    built = Flow("original", subject.stack, journal, fitted_batches(calibration, subject.pieces))
    tuner = Tuner(subject, types, Adjustable(subject, types, path, home), journal, batches, name, [built])
    kept, untuned = tuner.model.unchanged(), best
    for turn, some in enumerate(torch.arange(len(batches)).tensor_split(settings.tuning_rounds)):
        tuner.model.write(changes := tuner.descend(some.tolist(), RATE / 2**turn))
        if not (score := check()).kl < best.kl:
            tuner.model.write(kept)
            break
        kept, best = changes, score
    say(f"Tuning took the held-out KL from {untuned.kl:.4g} to {best.kl:.4g}.")
    return best


def mean_error(subject: Subject, types: Mapping[str, str]) -> float:
    """Of the weights that can be tuned."""
    weights = {tensor.name: tensor.weights for tensor in subject.pieces.layout.pieces}
    sizes = {piece.name: weights[piece.name] for piece in adjustable_pieces(subject, types)}
    return sum(size * relative_error(types[name]) for name, size in sizes.items()) / max(1, sum(sizes.values()))


def tuning_home(subject: Subject) -> torch.device | None:
    """Where the decoded layers can wait, if anywhere."""
    machine, (layers, working) = subject.machine, tuning_bytes(subject)
    if working > min(machine.memory(), machine.device_memory()):
        return None
    if layers + working <= machine.device_memory():
        return machine.device
    return CPU if layers + working <= machine.memory() else None


def tuning_bytes(subject: Subject) -> tuple[int, int]:
    """Of the decoded layers, and of all else: two heads, one layer with its gradients, the changes and a batch."""
    source, stack, size = subject.source, subject.stack, subject.stack.dtype.itemsize
    layers = [stack.size(step, source.shapes) for step in range(stack.head)]
    vocabulary, width = source.shapes[source.table]
    heads = (8 + size) * vocabulary * width + 24 * vocabulary * 2 * FEWEST_LOGIT_TOKENS
    batch = size * BATCH_TOKENS * width * (stack.head + 100)
    return size * sum(layers), PROGRAM_BYTES + heads + (8 + 2 * size) * max(layers) + sum(layers) // 2 + batch


class Tuner:
    """RMSProp on KL, one batch a step. It has no momentum: there are few steps, and the loss is nearly quadratic."""

    def __init__(
        self,
        subject: Subject,
        types: Mapping[str, str],
        model: Adjustable,
        journal: Journal,
        batches: list[Tensor],
        name: str = "",
        known: Sequence[Flow] = (),
    ) -> None:
        """`known` are flows of the original that have reached the head. It is run only on windows that they lack."""
        self.model, self._stack, self._journal, self._batches = model, subject.stack, journal, batches
        self._series = f"{name}tuned"
        self._changes, self._squares = model.unchanged(), model.unchanged()
        usual = mean_error(subject, types)
        self._errors = {name: relative_error(types[name]) if name in types else usual for name in self._changes}
        stack, self._places = subject.stack, _places(known)
        if unseen := [window for batch in batches for window in batch if _key(window) not in self._places]:
            flow = Flow("wanted", stack, journal, batched(torch.stack(unseen)))
            if left := flow.left():
                flow.run(track(left, "Running the original"), subject.source, subject.machine.map)
            self._places |= _places([flow])
        self._original_head = stack.placed(stack.read(subject.source, stack.head))

    def descend(self, batches: Sequence[int], rate: float) -> Changes:
        """The changes after one round, in which the rate rises, holds and falls to nothing."""
        journal, series = self._journal, self._series
        done = [i for i in batches if journal.finished(f"{series}{i}")]
        if done:
            self._changes, self._squares = journal.get(f"{series}{done[-1]}", 0, self._stack.device)
        for i in track(batches[len(done) :], "Tuning"):
            place = i - batches[0]
            share = min(1, (place + 1) / 3) * min(1, 1.5 * (1 - place / len(batches)))
            for name, gradient in self.gradients(i).items():
                squares = self._squares[name].lerp_(gradient.square(), 1 - MEMORY)
                step = (gradient / (squares / (1 - MEMORY ** (i + 1))).sqrt()).nan_to_num(0, 0, 0)
                self._changes[name] = self._changes[name] - rate * share * self._errors[name] * step
            journal.put(f"{series}{i}", 0, (self._changes, self._squares))
            journal.finish(f"{series}{i}", drop=[f"{series}{i - 1}"] if place else [])
        return dict(self._changes)

    def gradients(self, i: int) -> Changes:
        """Of batch `i`'s KL. Each layer is run again on the way back, so only its input waits in memory."""
        stack, tokens, gradients = self._stack, self._batches[i], self.model.unchanged()
        with stack.substituted(stack.placed(stack.read(self.model.file, ENTRY, tokens.unique()))):
            batches = [stack.run(ENTRY, Batch(tokens))]
        for step in range(stack.head):
            with stack.substituted(self.model.held(step, self._changes)):
                batches.append(stack.run(step, batches[-1]))

        def back(step: int, batch: Batch, above: Gradients | Callable[[Tensor], Tensor]) -> Gradients:
            changes = {name: self._changes[name].detach().requires_grad_() for name in self.model.names(step)}
            with torch.enable_grad():
                held = self.model.held(step, changes)
            with stack.substituted(held):
                passed = differentiate(stack, step, batch, above, (), list(changes.values()))
            for name, gradient in zip(changes, passed.others, strict=True):
                gradients[name] += 0 if gradient is None else gradient
            return passed.below

        hidden, places = batches.pop().hidden, (self._places[_key(window)] for window in tokens)
        wanted = torch.stack([flow.batch(stack.head, batch).hidden[row] for flow, batch, row in places])
        pairs = zip(stack.chunks(hidden), stack.chunks(wanted), strict=True)
        parts: list = [back(stack.head, Batch(got), partial(self._slope, want))[0] for got, want in pairs]
        above: Gradients = [torch.cat(parts).view_as(hidden)]
        for step in reversed(range(stack.head)):
            above = back(step, batches.pop(), above)
        return gradients

    def _slope(self, wanted: Tensor, logits: Tensor) -> Tensor:
        """KL's gradient at the logits, given the original's last hidden state."""
        with self._stack.substituted(self._original_head):
            original = self._stack.logits(wanted).softmax(-1, dtype=torch.float32)
        return logits.softmax(-1, dtype=torch.float32).sub_(original).to(logits.dtype)


def _places(flows: Sequence[Flow]) -> dict[tuple[int, ...], tuple[Flow, int, int]]:
    """Each window's flow, batch and row."""
    batches = ((flow, i, batch) for flow in flows for i, batch in enumerate(flow.tokens))
    return {_key(window): (flow, i, row) for flow, i, batch in batches for row, window in enumerate(batch)}


def _key(window: Tensor) -> tuple[int, ...]:
    return tuple(window.tolist())
