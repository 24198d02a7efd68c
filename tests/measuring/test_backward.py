"""The backward pass, a step at a time through the disk, against autograd on the whole model."""

from functools import partial

import pytest
import torch
from support.families import save_family

from lookatmyquant.machine.journal import scratch
from lookatmyquant.measuring.backward import differentiate, fisher_noise
from lookatmyquant.model.flow import Flow
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import ENTRY, Stack
from lookatmyquant.model.trace import trace

TOKENS = torch.randint(500, (2, 70), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "gpt2"])
def test_inputs_times_gradients_are_the_weights_gradients(tmp_path, family):
    source = open_source(save_family(tmp_path, family, tie_word_embeddings=False))
    model = source.load(torch.float32).requires_grad_()
    logits = model(TOKENS).logits.flatten(0, 1)
    logits.backward(fisher_noise(logits.detach(), torch.Generator().manual_seed(1)))

    stack, seen, fed = Stack(source.config, torch.float32), {}, []
    names, above = trace(stack).pieces, partial(fisher_noise, generator=torch.Generator().manual_seed(1))
    with torch.no_grad(), scratch() as journal:
        flow = Flow("state", stack, journal, [TOKENS])
        for step in range(ENTRY, stack.head):
            flow.pass_through(step, source, map)
        for step in range(stack.head, ENTRY - 1, -1):
            watched = [n for n in names if (stack.head if n == stack.head_weight else stack.step_of(n)) == step]
            with stack.substituted(stack.placed(stack.read(source, step))):
                passed = differentiate(
                    stack, step, flow.batch(step, 0), above + fed if step == ENTRY else above, watched
                )
            above, fed, seen = passed.below, passed.fed + fed, seen | passed.seen

    assert seen.keys() == set(names)
    for name, part in seen.items():
        wanted = model.get_parameter(name).grad
        if name in stack.tables:
            found = torch.zeros_like(wanted).index_add_(0, TOKENS.flatten(), part.gradient)
            found[0] = wanted[0]  # transformers gives a padding token no gradient
        elif part.routing:
            pairs = zip(part.gradient.split(part.routing.counts), part.inputs.split(part.routing.counts), strict=True)
            found = torch.stack([g.T @ x for g, x in pairs])
        else:
            found = part.inputs.T @ part.gradient if name in source.transposed else part.gradient.T @ part.inputs
        assert (found - wanted).norm() < 1e-3 * wanted.norm(), name
