"""The one sweep: settle a run of columns, then move the rest to make up for its error (GPTQ; LDLQ)."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..codes.base import Code, Fields, Metric
from ..codes.matmul import product
from .triangular import Factor

SPAN = 256  # columns settled between matrix products

Targets = Callable[[slice], Tensor]
"""Any columns that are not yet settled, as the errors so far have moved them."""


def sweep(weights: Tensor, h: Factor, code: Code | Callable[[slice, Targets], Code], span: int = SPAN) -> Fields:
    """The fields of `weights` [columns, rows] in `code`. `span` is a multiple of the code's block.

    A code that differs along the row is given as a function, which is asked just before each span is settled.
    """
    weights, columns = weights.float().contiguous(), len(weights)
    errors = weights.new_empty(max(columns - 1, 0) // span * span, weights.shape[1])  # the last span's move nothing
    parts = []
    for start in range(0, columns, span):
        now = slice(start, min(start + span, columns))
        metric = h[now]
        wanted = _moved(weights, h, errors[:start], metric)

        def targets(some: slice, now: slice = now, wanted: Tensor = wanted) -> Tensor:
            if some.stop > now.stop:
                wanted = _moved(weights, h, errors[: now.start], h[now.start : some.stop])
            return wanted[some.start - now.start : some.stop - now.start]

        here = code(now, targets) if callable(code) else code
        parts.append(here.settle(wanted.cpu(), Metric(metric.feedback.cpu(), metric.cost.cpu())))
        if now.stop < columns:
            torch.sub(weights[now], here.decode(parts[-1]).to(weights.device), out=errors[now])
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _moved(weights: Tensor, h: Factor, errors: Tensor, metric: Metric) -> Tensor:
    """The best values for the columns of `metric`, which come straight after those that left `errors`."""
    columns = slice(len(errors), len(errors) + len(metric.cost))
    if not len(errors):
        return weights[columns]
    return product(metric.feedback.T, product(h.upper[: len(errors), columns].T, errors)).add_(weights[columns])


def unsorted(fields: Fields, order: Tensor) -> Fields:
    """Fields of columns that were settled in `order`, put back. The order must keep each block and group together."""

    def put_back(field: Tensor) -> Tensor:
        size = len(order) // len(field)
        return field.index_select(0, (order[::size] // size).argsort())

    return {name: put_back(field) for name, field in fields.items()}
