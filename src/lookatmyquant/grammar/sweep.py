"""The one sweep: settle a run of columns, then move the rest to make up for its error (GPTQ; LDLQ)."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..codes.base import Code, Fields, Metric
from ..codes.matmul import product

SPAN = 256  # columns settled between matrix products

Targets = Callable[[slice], Tensor]
"""Any columns that are not yet settled, as the errors so far have moved them."""


def sweep(weights: Tensor, metric: Metric, code: Code | Callable[[slice, Targets], Code], span: int = SPAN) -> Fields:
    """The fields of `weights` [columns, rows] in `code`. `span` is a multiple of the code's block.

    A code that differs along the row is given as a function, which is asked just before each span is settled.
    """
    weights, columns = weights.float().contiguous(), len(weights)
    misses = torch.empty(max(columns - 1, 0) // span * span, weights.shape[1])  # the last span's move nothing
    parts = []
    for start in range(0, columns, span):
        now = slice(start, min(start + span, columns))
        wanted = _moved(weights, metric, misses[:start], now)

        def targets(some: slice, now: slice = now, wanted: Tensor = wanted) -> Tensor:
            return wanted if some == now else _moved(weights, metric, misses[: now.start], some)

        here = code(now, targets) if callable(code) else code
        parts.append(here.settle(wanted, metric[now]))
        if now.stop < columns:  # error = feedbackᵀ·misses, solved from the right because LAPACK then copies nothing
            error, feedback = (wanted - here.decode(parts[-1])).T, metric[now].feedback
            misses[now] = torch.linalg.solve_triangular(feedback, error, upper=True, left=False, unitriangular=True).T
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _moved(weights: Tensor, metric: Metric, misses: Tensor, columns: slice) -> Tensor:
    if not len(misses):
        return weights[columns]
    pull = product(metric.feedback[: len(misses), columns].T, misses)
    return torch.sub(weights[columns], pull, out=pull)


def unsorted(fields: Fields, order: Tensor) -> Fields:
    """Fields of columns that were settled in `order`, put back. The order must keep each block and group together."""

    def put_back(field: Tensor) -> Tensor:
        size = len(order) // len(field)
        return field.index_select(0, (order[::size] // size).argsort())

    return {name: put_back(field) for name, field in fields.items()}
