"""The one sweep: settle a run of columns, then move the rest to make up for its error (GPTQ; LDLQ)."""

import torch
from torch import Tensor

from ..codes.base import Code, Fields, Metric

SPAN = 256  # columns settled between matrix products


def sweep(weights: Tensor, metric: Metric, code: Code, span: int = SPAN) -> Fields:
    """The fields of `weights` [columns, rows] in `code`. `span` is a multiple of the code's block."""
    targets = weights.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    parts = []
    for start in range(0, len(targets), span):
        now, later = slice(start, start + span), slice(start + span, None)
        parts.append(code.settle(targets[now], metric[now]))
        if len(targets[later]):
            error = targets[now] - code.decode(parts[-1])
            misses = torch.linalg.solve_triangular(metric[now].feedback.T, error, upper=False, unitriangular=True)
            targets[later].addmm_(metric.feedback[now, later].T, misses, alpha=-1)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def unsorted(fields: Fields, order: Tensor) -> Fields:
    """Fields of columns that were settled in `order`, put back. The order must keep each block and group together."""

    def put_back(field: Tensor) -> Tensor:
        size = len(order) // len(field)
        return field[(order[::size] // size).argsort()]

    return {name: put_back(field) for name, field in fields.items()}
