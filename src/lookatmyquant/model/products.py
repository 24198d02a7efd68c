"""Sums of products over many tokens. A batch's part is in its own type, and the sum stays in float32."""

from typing import Any

import torch
from torch import Tensor

from ..codes.matmul import linear
from .sites import Routing

STRIP = 512  # rows of H in one product
PRIOR = 0.5  # an expert's H starts from its layer's, as if it had seen this many tokens for each column


def strips(x: Tensor) -> list[Tensor]:
    """xᵀ·x from the diagonal rightwards, for [tokens, columns]. The rest is its mirror image."""
    return [linear(x.T[start : start + STRIP], x.T[start:]) for start in range(0, x.shape[1], STRIP)]


class Moments:
    """H = Σ x·xᵀ, from each batch's `strips`."""

    def __init__(self) -> None:
        self._h = torch.empty(0)

    def add(self, part: list[Tensor]) -> None:
        if not len(self._h):
            self._h = part[0].new_zeros(part[0].shape[1], part[0].shape[1], dtype=torch.float32)
        for start, strip in zip(range(0, len(self._h), STRIP), part, strict=True):
            self._h[start : start + STRIP, start:] += strip

    def h(self) -> Tensor:
        for stop in range(STRIP, len(self._h), STRIP):
            self._h[stop:, stop - STRIP : stop] = self._h[stop - STRIP : stop, stop:].T
        return self._h


class ExpertMoments:
    """Each expert's H. Their inputs are kept, which take less room: most experts see fewer tokens than columns."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, ...]] = []

    def add(self, part: tuple[Tensor, list[int]]) -> None:
        """The rows in order of expert, and how many each has."""
        self._parts.append(part[0].split(part[1]))

    def counts(self) -> Tensor:
        return torch.tensor([list(map(len, part)) for part in self._parts]).sum(0)

    def inputs(self, expert: int) -> Tensor:
        return torch.cat([part[expert] for part in self._parts])

    def prior(self, private: bool) -> Tensor:
        """What every expert's H starts from. Columns that are `private` to an expert have only their size in common."""
        moments, count = Moments(), 0
        for part in self._parts:
            x = torch.cat(part)
            x = x[:: -(-len(x) // 1024)]
            moments.add(strips(x))
            count += len(x)
        h = moments.h()
        return (h.diagonal().mean().expand(len(h)).diag() if private else h) * (PRIOR * len(h) / count)


def moments_for(routed: int) -> Any:
    return ExpertMoments() if routed else Moments()


def moments_of(x: Tensor, routing: Routing | None) -> Any:
    """One batch's part of them."""
    return (x, routing.counts) if routing else strips(x)


def expert_h(inputs: Tensor, prior: Tensor) -> Tensor:
    """One that was rarely or never picked is left with the layer's statistics."""
    return prior + linear(inputs.T, inputs.T)


def weighted(x: Tensor, weights: Tensor) -> Tensor:
    """Each token's row times the root of its weight, so that a product of two such carries the weight once."""
    return x * weights.sqrt().to(x.dtype)[:, None]


def weighted_inputs(x: Tensor, routing: Routing | None, shares: Tensor) -> Tensor:
    """A token's use of an expert counts as strongly as the router picked it."""
    return weighted(x, shares[routing.tokens] * routing.shares if routing else shares)


def squared_norms(x: Tensor, dim: int) -> Tensor:
    return torch.linalg.vector_norm(x, dim=dim, dtype=torch.float32).square()
