"""The one scorer: every file is decoded into a float32 transformers model and compared with the original."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..formats.read import FileWeights
from ..model.source import HEAD, Source
from ..model.stack import Stack
from ..progress import track
from .values import Score


@dataclass(frozen=True)
class Positions:
    """One window's results."""

    kl: Tensor  # [length]
    agree: Tensor  # [length]
    losses: Tensor  # [2, length − 1]: the original's and the file's


def summary(windows: Sequence[Positions]) -> Score:
    kl = torch.cat([window.kl for window in windows]).double().numpy()
    means = np.array([window.kl.mean().item() for window in windows])
    original, ours = torch.cat([window.losses for window in windows], 1).double().mean(1).exp().tolist()
    return Score(
        windows=len(windows),
        kl=max(0.0, kl.mean()),
        kl_error=means.std(ddof=1) / math.sqrt(len(means)) if len(means) > 1 else None,
        kl_99=max(0.0, np.quantile(kl, 0.99)),
        perplexity=ours,
        original_perplexity=original,
        top1=torch.cat([window.agree for window in windows]).double().mean().item(),
    )


class Scorer:
    """Keeps the original's last hidden states, not its logits, so memory does not grow with windows × vocabulary."""

    def __init__(self, source: Source, texts: Mapping[str, Tensor]) -> None:
        self._source, self._texts = source, texts
        self._original = Stack(source.load(torch.float32))
        self._hidden = self._last_states(self._original, "Running the original")
        self._original.layers.to("meta")  # only its head is needed from here on

    def compare(self, stack: Stack) -> dict[str, list[Positions]]:
        """For each text, the results of each window."""
        hidden = self._last_states(stack, "Running the file")
        results: dict[str, list[Positions]] = {name: [] for name in self._texts}
        for name, i in track([(name, i) for name, text in self._texts.items() for i in range(len(text))], "Comparing"):
            results[name].append(self._window(stack, self._texts[name][i], self._hidden[name][i], hidden[name][i]))
        return results

    def _last_states(self, stack: Stack, label: str) -> dict[str, list[Tensor]]:
        states: dict[str, list[Tensor]] = {name: [] for name in self._texts}
        for name, batch in track([(name, b) for name, text in self._texts.items() for b in stack.enter(text)], label):
            for layer in range(len(stack.layers)):
                batch = stack.run(layer, batch)
            states[name] += batch.hidden.unbind()
        return states

    def _window(self, stack: Stack, tokens: Tensor, original: Tensor, hidden: Tensor) -> Positions:
        chunks = self._original.chunks(original)
        sizes = [len(chunk) for chunk in chunks]
        parts = []
        for theirs, ours, labels in zip(chunks, hidden.split(sizes), tokens.roll(-1).long().split(sizes), strict=True):
            p, q = self._original.logits(theirs).log_softmax(-1), stack.logits(ours).log_softmax(-1)
            losses = [-side.take_along_dim(labels[:, None], 1)[:, 0] for side in (p, q)]
            agree = p.max(-1).indices == q.max(-1).indices
            parts.append(torch.stack([q.neg_().add_(p).mul_(p.exp_()).sum(-1), agree, *losses]))
        rows = torch.cat(parts, 1)
        if not rows.isfinite().all():
            culprit = "The file" if rows[2].isfinite().all() else self._source.name
            raise InputError(f"{culprit} gives NaN or infinity when it runs, so it has no KL. Use an undamaged copy.")
        return Positions(rows[0], rows[1], rows[2:, :-1])


def with_weights(source: Source, weights: FileWeights) -> Stack:
    """The source's architecture holding a file's weights, which may give a tied model a head of its own."""
    state = {name: weights.tensor(name) for name in [*source.shapes, HEAD]}
    head = state.pop(HEAD) if HEAD in state and HEAD not in source.shapes else None
    model = source.load(torch.float32, state)
    if head is not None:
        model.get_output_embeddings().weight = nn.Parameter(head, requires_grad=False)
    return Stack(model)
