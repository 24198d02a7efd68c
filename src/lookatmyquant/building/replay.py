"""One batch through the original and the quantized model, as far as one stage, and the sums that it gives there.

Each stage runs its step from the start, so nothing waits in memory. Parts whose matrices are all finished, such as the
attention once the MLP is reached, run once and are remembered.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..codes.matmul import linear
from ..formats.pieces import Group
from ..model.products import strips, weighted
from ..model.sites import Routing
from ..model.stack import ENTRY, Batch, Held, Stack, intercepted

Memo = dict[str, tuple[Any, dict[str, Any]]]  # by a module's path: its output, and what it left for later layers


class _ArrivedError(Exception):
    """Ends a pass at its stage."""


@dataclass
class Arrival:
    """What one batch brings to a stage."""

    inputs: Any = None  # [tokens, columns]
    stream: Any = None  # [tokens, width]: the residual stream that the stage's output will be added to
    routing: Routing | None = None
    memo: Memo | None = None  # if there is more to remember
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

    def __call__(self, item: tuple[Batch, Memo]) -> Arrival:
        (batch, memo), arrival, stack = item, Arrival(), self.stack

        def remember(path: str, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            shared = {key: value for key, value in options.items() if isinstance(value, dict)}
            if path not in memo:
                arrival.memo = (arrival.memo or memo) | {path: (output := forward(*arguments, **options), shared)}
                return output
            for key, value in memo[path][1].items():
                shared[key] |= value
            return memo[path][0]

        def note_stream(forward: Callable[..., Any], stream: Tensor, *arguments: Any, **options: Any) -> Any:
            arrival.stream = stream.flatten(0, -2)
            return forward(stream, *arguments, **options)

        def arrive(forward: Callable[..., Tensor], x: Tensor, *routing: Routing) -> Tensor:
            arrival.inputs, arrival.routing = x.flatten(0, -2), next(iter(routing), None)
            if not self.to_the_end:
                raise _ArrivedError
            return forward(x, *routing)

        stages = [group.stage for group in self.groups[self.position : self.position + 1]]
        with (
            stack.substituted(self.held),
            intercepted({module: partial(remember, path) for path, module in self._finished().items()}),
            intercepted({stack.model.get_submodule(stage.stream): note_stream for stage in stages if stage.stream}),
            intercepted({stack.sites[stage.linears[0]]: arrive for stage in stages}),
            suppress(_ArrivedError),
        ):
            output = stack.run(self.step, batch)
            arrival.output = output if self.step == ENTRY else Batch(output.hidden, shared=output.shared)
            arrival.memo = None
        return arrival

    def _finished(self) -> dict[str, nn.Module]:
        if not ENTRY < self.step < self.stack.head:
            return {}
        children = {f"{self.stack.path}.{self.step}.{n}": m for n, m in self.stack.layers[self.step].named_children()}
        positions = {name: i for i, group in enumerate(self.groups) for name in group.stage.linears}
        inside = {path: [i for name, i in positions.items() if name.startswith(f"{path}.")] for path in children}
        whole = {path for path, found in inside.items() if found and max(found) < self.position}
        return {path: children[path] for path in whole if f"{path}.weight" not in positions}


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
    if got.routing:
        x = weighted(group.ordered(got.inputs), shares[got.routing.tokens] * got.routing.shares)
        return Sums((x, got.routing.counts), None, *kept)
    x, lost = weighted(group.ordered(got.inputs), shares), want.inputs - got.inputs
    if by_outputs:
        lost = linear(lost, group.pieces[0].matrix(original.held[group.stage.linears[0]]))
        lost = lost if got.stream is None else lost + (want.stream - got.stream)
    else:
        lost = group.ordered(lost)
    return Sums(strips(x), linear(weighted(lost, shares).T, x.T), *kept)
