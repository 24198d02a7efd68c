"""One batch through the original and the quantized model, as far as one stage, and the sums that it gives there.

Each stage runs its step from the start, so nothing waits in memory. Little is done twice: what the last matrix of the
attention or the MLP reads is kept, and from then on that matrix stands for the whole part.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..codes.matmul import linear
from ..formats.pieces import Group
from ..machine.journal import Journal
from ..machine.workers import Map
from ..model.flow import Flow
from ..model.products import moments_of, strips, weighted, weighted_inputs
from ..model.sites import Routing
from ..model.stack import Batch, Held, Stack, intercepted
from ..model.trace import Stage

Memo = tuple[Tensor, dict[str, Any]]  # a closing stage's inputs, and what its part left for later layers


class _ArrivedError(Exception):
    """Ends a pass at its stage."""


@dataclass
class Arrival:
    """What one batch brings to a stage."""

    inputs: Any = None  # [tokens, columns]
    stream: Any = None  # [tokens, width]: the residual stream that the stage's output will be added to
    routing: Routing | None = None
    memo: Memo | None = None
    output: Batch | None = None  # if the step was run to its end


@dataclass(frozen=True)
class Replay:
    """One model's step, once the groups before `position` are finished. Past the last one, the step just runs."""

    stack: Stack
    step: int
    groups: Sequence[Group]
    position: int
    held: Held
    to_the_end: bool

    def __call__(self, item: tuple[Batch, dict[int, Memo]]) -> Arrival:
        """`item` is a batch, with the memos that earlier stages left, by position."""
        (batch, memos), arrival, stack, shared = item, Arrival(), self.stack, {}

        def recall(stage: Stage, memo: Memo, *_: object, **options: Any) -> Any:
            for key, value in memo[1].items():
                options[key].update(value)
            output = stack.sites[stage.linears[0]](memo[0])
            return (output, *[None] * stage.extras) if stage.extras else output

        def note_shared(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            shared.update({key: value for key, value in options.items() if isinstance(value, dict)})
            return forward(*arguments, **options)

        def note_stream(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            arrival.stream = [*arguments, *options.values()][0].flatten(0, -2)
            return forward(*arguments, **options)

        def arrive(stage: Stage, forward: Callable[..., Tensor], x: Tensor, *routing: Routing) -> Tensor:
            arrival.inputs, arrival.routing = x.flatten(0, -2), next(iter(routing), None)
            if self.to_the_end:
                return forward(x, *routing)
            arrival.memo = (x, shared) if stage.closes else None
            raise _ArrivedError

        module, stages = stack.model.get_submodule, [group.stage for group in self.groups]
        wanted = stages[self.position : self.position + 1]
        with (
            stack.substituted(self.held),
            intercepted({module(stages[i].closes): partial(recall, stages[i], memo) for i, memo in memos.items()}),
            intercepted({module(stage.closes): note_shared for stage in wanted if stage.closes}),
            intercepted({module(stage.stream): note_stream for stage in wanted if stage.stream}),
            intercepted({stack.sites[stage.linears[0]]: partial(arrive, stage) for stage in wanted}),
            suppress(_ArrivedError),
        ):
            arrival.output = stack.run(self.step, batch).leaving(self.step)
        return arrival


@dataclass(frozen=True)
class Sums:
    """One batch's share of a stage's statistics, with columns in the file's order."""

    moments: Any  # for Moments or ExpertMoments
    drift: Tensor | None  # Σ (what the quantized model has lost)·xᵀ; experts see too few tokens to fit one
    original: Arrival  # only their memos and outputs
    quantized: Arrival


def summed(original: Replay, quantized: Replay, by_outputs: bool, item: tuple[Any, Any, Tensor]) -> Sums:
    """`item` is each model's batch and memo, and the tokens' weights. The loss is in the stage's inputs or outputs."""
    group, shares = quantized.groups[quantized.position], item[2]
    got = quantized(item[1])
    want = original(item[0]) if original.to_the_end or not got.routing else Arrival()
    kept = Arrival(memo=want.memo, output=want.output), Arrival(memo=got.memo)
    x = weighted_inputs(group.ordered(got.inputs), got.routing, shares)
    if got.routing:
        return Sums(moments_of(x, got.routing), None, *kept)
    lost = want.inputs - got.inputs
    if by_outputs:
        lost = linear(lost, group.pieces[0].matrix(original.held[group.stage.linears[0]]))
        lost = lost if got.stream is None else lost + (want.stream - got.stream)
    else:
        lost = group.ordered(lost)
    return Sums(strips(x), linear(weighted(lost, shares).T, x.T), *kept)


class Runner:
    """One model's batches on their way through a step, a stage at a time."""

    def __init__(self, name: str, stack: Stack, journal: Journal, tokens: Sequence[Tensor], suffix: str = "") -> None:
        """Runners that differ only in `suffix` take turns, and so can keep their memos in one place."""
        self.flow, self._name = Flow(name + suffix, stack, journal, tokens), name
        self._journal, self._device, self._head = journal, stack.device, stack.head
        self._memos: dict[int, str] = {}  # their series by position, for the step in hand

    def waiting(self, step: int) -> Iterator[tuple[Batch, dict[int, Memo]]]:
        kept = dict(self._memos)
        for i, batch in enumerate(self.flow.entering(step)):
            yield batch, {position: self._journal.get(series, i, self._device) for position, series in kept.items()}

    def keep(self, replay: Replay, i: int, arrival: Arrival) -> None:
        if arrival.output:
            self.flow.put(replay.step, i, arrival.output)
        elif arrival.memo:
            self._memos[replay.position] = f"{self._name}-memo{replay.position}"
            self._journal.put(self._memos[replay.position], i, arrival.memo)

    def finish(self, replay: Replay, spread: Map) -> None:
        """Run the step to its end."""
        for i, arrival in enumerate(spread(replay, self.waiting(replay.step))):
            self.keep(replay, i, arrival)

    def leave(self, step: int) -> list[str]:
        """The series that no later step reads. Tuning reads the original's last states."""
        memos, self._memos = self._memos, {}
        tuned_to = self._name == "original" and step == self._head
        return [*([] if tuned_to else [self.flow.series(step)]), *memos.values()]
