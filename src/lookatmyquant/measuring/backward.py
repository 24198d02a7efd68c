"""One backward pass, a layer at a time, that shows every stage its inputs and its output gradients.

KL near the original model is ½·(Δlogits)ᵀ·F·(Δlogits), with F = diag(p) − p·pᵀ. Starting the pass from noise whose
covariance is F makes ½·(gradient·Δ)² an unbiased estimate of the KL that any small change Δ causes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..model.stack import Batch, Stack, intercepted
from ..model.trace import Stage


@dataclass(frozen=True)
class Seen:
    """Some tokens at one stage."""

    inputs: Tensor  # [tokens, columns]
    gradients: list[Tensor]  # for each of its matrices, [tokens, rows]


def fisher_noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """√p∘s − p·(√p·s) for random signs s. A sampled label has the same covariance, but far heavier tails."""
    tokens, vocabulary = logits.shape
    signs = torch.randint(2, (tokens + vocabulary,), generator=generator).to(logits.dtype) * 2 - 1
    p = logits.softmax(-1)
    noise = p.sqrt().mul_(signs.as_strided(logits.shape, (1, 1)))  # shifted copies of one row are uncorrelated
    return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)


class Backward:
    """Holds the gradient at the residual stream as it moves from the head down to the embedding."""

    def __init__(self, stack: Stack, seed: int) -> None:
        self._stack, self._generator = stack, torch.Generator().manual_seed(seed)
        self.gradients: list[Tensor] = []  # for each batch, like its hidden state

    def through_head(self, stage: Stage, batches: Iterable[Batch]) -> Iterator[list[Seen]]:
        """`batches` are the last layer's outputs."""
        for batch in batches:
            parts = []
            for hidden in self._stack.chunks(batch.hidden):
                noise = partial(fisher_noise, generator=self._generator)
                gradient, seen = _differentiate(self._stack.logits, hidden, noise, [stage])
                parts.append(gradient)
                yield seen
            self.gradients.append(torch.cat(parts).view_as(batch.hidden))

    def through_layer(self, layer: int, stages: Sequence[Stage], batches: Sequence[Batch]) -> Iterator[list[Seen]]:
        """`batches` are the layer's inputs."""
        for i, batch in enumerate(batches):

            def run(hidden: Tensor, batch: Batch = batch) -> Tensor:
                return self._stack.run(layer, replace(batch, hidden=hidden)).hidden

            self.gradients[i], seen = _differentiate(run, batch.hidden, lambda _, i=i: self.gradients[i], stages)
            yield seen


def _differentiate(
    function: Callable[[Tensor], Tensor], hidden: Tensor, gradient_of: Callable[..., Tensor], stages: Sequence[Stage]
) -> tuple[Tensor, list[Seen]]:
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def record(linear: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        inputs[linear], outputs[linear] = x.detach().flatten(0, -2), forward(x)
        return outputs[linear]

    linears: list[nn.Module] = [linear for stage in stages for linear in stage.linears.values()]
    hidden = hidden.detach().requires_grad_()
    with torch.enable_grad(), intercepted({linear: partial(record, linear) for linear in linears}):
        result = function(hidden)
    below, *rest = torch.autograd.grad(
        result, [hidden, *map(outputs.__getitem__, linears)], gradient_of(result.detach())
    )
    gradients = {linear: gradient.flatten(0, -2) for linear, gradient in zip(linears, rest, strict=True)}
    members = [list(stage.linears.values()) for stage in stages]
    return below, [Seen(inputs[group[0]], [gradients[linear] for linear in group]) for group in members]
