"""What the encoders are fitted to: the windows, each token's weight, and the original model one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..formats.pieces import Group, Pieces
from ..grammar.curvature import Curvature, with_lookup
from ..grammar.rows import RowFeedback
from ..model.flow import Flow, distinct
from ..model.products import ExpertMoments
from ..model.sites import Routing
from ..model.stack import ENTRY, Batch, Held, Stack, batched, intercepted
from ..model.trace import Stage
from ..planning import Calibration
from .outputs import row_feedbacks
from .subject import Subject

TOKENS_A_COLUMN = 32  # with fewer, H and the cross term fit their own tokens noticeably better than other text


class Original(NamedTuple):
    """One step of the original model."""

    exact: Held  # as stored
    placed: Held
    feedbacks: dict[str, RowFeedback]  # by piece
    tokens: Tensor  # those whose rows of the tables are held, at the entry

    @classmethod
    def read(cls, subject: Subject, step: int, flow: Flow) -> Self:
        stack, tokens = subject.stack, distinct(flow.tokens)
        placed = stack.placed(exact := stack.read(subject.source, step, tokens if step == ENTRY else slice(0, 1)))
        found = row_feedbacks(subject, step, placed, flow, len(flow.tokens))
        return cls(exact, placed, {name: feedback for name, (feedback, _) in found.items()}, tokens)


def tokens_wanted(pieces: Pieces) -> int:
    return TOKENS_A_COLUMN * max(piece.width for piece in pieces.all)


def fitted_windows(calibration: Calibration, pieces: Pieces) -> Tensor:
    """The fit windows, then as many extra ones as the widest matrix needs."""
    fit, _, *extra = map(torch.from_numpy, calibration.windows)
    return torch.cat([fit, *extra])[: max(len(fit), tokens_wanted(pieces) // fit.shape[1])]


def fitted_batches(calibration: Calibration | None, pieces: Pieces) -> list[Tensor]:
    return batched(fitted_windows(calibration, pieces)) if calibration else []


def metric_of(moments: Any, calibration: Calibration, stage: Stage, head: bool) -> Curvature | ExpertMoments:
    if stage.routed:
        return moments
    return Curvature(
        with_lookup(moments.h(), calibration.lookup) if head else moments.h(), calibration.damping[stage.name]
    )


def token_shares(calibration: Calibration, kind: str, tokens: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """For each batch of those windows, each token's weight in the H of this kind of stage."""
    emphasis = torch.from_numpy(calibration.emphasis[kind]).float().exp().to(device)
    unmeasured = emphasis.mean(0).expand(sum(map(len, tokens)) - len(emphasis), -1)  # by their position alone
    return list(torch.cat([emphasis, unmeasured]).flatten().split(tokens[0].numel()))


def watched(
    stack: Stack,
    step: int,
    held: Held,
    groups: Sequence[Group],
    batch: Batch,
    reduce: Callable[[int, Tensor, Routing | None], Any],
) -> tuple[Batch, dict[int, Any]]:
    """What a step makes of a batch, and by position in `groups` what `reduce` makes of each stage's ordered inputs."""
    parts = {}

    def record(position: int, forward: Callable[..., Tensor], x: Tensor, *routing: Routing) -> Tensor:
        parts[position] = reduce(position, groups[position].ordered(x.flatten(0, -2)), next(iter(routing), None))
        return forward(x, *routing)

    handlers = {stack.sites[group.stage.linears[0]]: partial(record, i) for i, group in enumerate(groups)}
    with stack.substituted(held), intercepted(handlers):
        return stack.run(step, batch).leaving(step), parts
