"""One backward pass, a step at a time, that shows every stage its inputs and its output gradients.

KL near the original model is ½·(Δlogits)ᵀ·F·(Δlogits), with F = diag(p) − p·pᵀ. Starting the pass from noise whose
covariance is F makes ½·(gradient·Δ)² an unbiased estimate of the KL that any small change Δ causes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.sites import Routing
from ..model.stack import ENTRY, Batch, Stack, intercepted

Gradients = list[Tensor | None]  # for tensors in the order that `_flowing` or `_fed` lists them; None if unused


@dataclass(frozen=True)
class Seen:
    """Some tokens at one matrix or table. At a cache, each head of a window comes in turn."""

    inputs: Tensor  # [tokens, columns]
    gradient: Tensor  # [tokens, rows]
    routing: Routing | None


@dataclass(frozen=True)
class Passed:
    below: Gradients  # of what the step before handed on
    fed: Gradients  # of the arguments that the entry gave this layer
    seen: dict[str, Seen]  # by weight
    others: Gradients


def fisher_noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """√p∘s − p·(√p·s) for random signs s. A sampled label has the same covariance, but far heavier tails."""
    tokens, vocabulary = logits.shape
    signs = torch.randint(2, (tokens + vocabulary,), generator=generator).to(logits) * 2 - 1
    p = logits.softmax(-1)
    noise = p.sqrt().mul_(signs.as_strided(logits.shape, (1, 1)))  # shifted copies of one row are uncorrelated
    return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)


def differentiate(
    stack: Stack,
    step: int,
    batch: Batch,
    above: Gradients | Callable[[Tensor], Tensor],
    watched: Iterable[str],
    others: Sequence[Tensor] = (),
) -> Passed:
    """`above` is for the step's outputs: after the entry's hidden state come all layers' `fed`.

    At the head it is a function of the logits. `others` are any tensors that the step's weights were computed from.
    """
    inputs: dict[str, tuple[Tensor, Routing | None]] = {}
    outputs: dict[str, Tensor] = {}

    def record(name: str, forward: Callable[..., Tensor], x: Tensor, *routing: Routing, **options: object) -> Tensor:
        inputs[name] = x.detach().flatten(0, -2), next(iter(routing), None)
        outputs[name] = forward(x, *routing, **options)
        return outputs[name]

    sources: list[Tensor] = []
    if step != ENTRY:
        hidden, shared = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(), (batch.hidden, batch.shared))
        batch = replace(batch, hidden=hidden, shared=shared)
        sources = _flowing(batch)
    fed, sites = _fed(batch), {**stack.sites, **stack.caches}
    with torch.enable_grad(), intercepted({sites[name]: partial(record, name) for name in watched}):
        result = stack.run(step, batch)
    if callable(above):
        above = [above(result.hidden.detach())]
    ends = [result.hidden, *_fed(result)] if step == ENTRY else _flowing(result)
    used = [(end, gradient) for end, gradient in zip(ends, above, strict=False) if gradient is not None]
    found = iter(_gradients(used, [*sources, *fed, *others, *outputs.values()]))
    below, of_fed, of_others = ([next(found) for _ in tensors] for tensors in (sources, fed, others))
    seen = {
        name: Seen(inputs[name][0], (torch.zeros_like(y) if g is None else g).flatten(0, -2), inputs[name][1])
        for (name, y), g in zip(outputs.items(), found, strict=True)
    }
    return Passed(below, of_fed, seen, of_others)


def _gradients(ends: Sequence[tuple[Tensor, Tensor]], starts: Sequence[Tensor]) -> Gradients:
    if not starts:
        return []
    return list(torch.autograd.grad([end for end, _ in ends], starts, [g for _, g in ends], allow_unused=True))


def _flowing(batch: Batch) -> list[Tensor]:
    return [batch.hidden, *tree_leaves(batch.shared)]


def _fed(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(list(batch.calls.values())) if isinstance(leaf, Tensor) and leaf.requires_grad]
