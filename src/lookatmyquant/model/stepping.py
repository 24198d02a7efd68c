"""Running a layer on many batches at once, pausing before each stage so that its matrices can be changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from .stack import Batch, Stack, intercepted
from .trace import Stage


@dataclass(frozen=True)
class Arrival:
    """What one batch brings to a stage, each [tokens, width]."""

    inputs: Tensor
    stream: Tensor | None  # the residual stream that the stage's output will be added to


class Run:
    """One pass of `batches` through a layer. Each batch is a coroutine, so no work is done twice."""

    def __init__(self, stack: Stack, layer: int, stages: Sequence[Stage], batches: Sequence[Batch]) -> None:
        self._stages = iter(stages)
        self._running = [greenlet(partial(stack.run, layer, batch)) for batch in batches]
        self._streams: dict[Any, Tensor] = {}
        self._readers = [stage.stream for stage in stages if stage.stream]

    def advance(self) -> list[Arrival]:
        """Run up to the next stage. Its matrices are used as they stand when the run goes on."""
        stage = next(self._stages)
        handlers: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(self._readers, self._note_stream)
        with intercepted(handlers | {next(iter(stage.linears.values())): _pause}):
            return list(self._arrivals(stage))

    def finish(self) -> list[Batch]:
        return [running.switch() for running in self._running]

    def _arrivals(self, stage: Stage) -> Iterator[Arrival]:
        for running in self._running:
            inputs = running.switch().flatten(0, -2)
            yield Arrival(inputs, self._streams[running].flatten(0, -2) if stage.stream else None)

    def _note_stream(self, forward: Callable[..., Tensor], stream: Tensor, *rest: Any, **options: Any) -> Tensor:
        self._streams[getcurrent()] = stream
        return forward(stream, *rest, **options)


def _pause(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    caller: Any = getcurrent().parent
    caller.switch(inputs)
    return forward(inputs)
