import pytest
import torch
from support.tiny import save_weights

from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import Stack
from lookatmyquant.model.stepping import Run
from lookatmyquant.model.trace import possible_pieces, trace

TOKENS = torch.randint(512, (9, 300), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("settings", [{}, {"kind": "mistral", "sliding_window": 50}, {"num_key_value_heads": 4}])
def test_layer_by_layer_equals_transformers(tmp_path, settings):
    source = open_source(save_weights(tmp_path, **settings))
    stack = Stack(source.load(torch.float32))
    batches = stack.enter(TOKENS)
    for layer in range(len(stack.layers)):
        batches = [stack.run(layer, batch) for batch in batches]
    logits = torch.cat([stack.logits(chunk) for batch in batches for chunk in stack.chunks(batch.hidden)])
    torch.testing.assert_close(logits, source.load(torch.float32)(TOKENS).logits.flatten(0, 1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_tracing_finds_stages_and_the_writers_of_the_stream(tmp_path, tied):
    source = open_source(save_weights(tmp_path, tie_word_embeddings=tied))
    found = trace(Stack(source.load(torch.bfloat16)))
    stages = [([name.split(".")[-2] for name in s.linears], s.stream is not None) for s in found.stages[1]]
    assert stages == [
        (["q_proj", "k_proj", "v_proj"], False),
        (["o_proj"], True),
        (["gate_proj", "up_proj"], False),
        (["down_proj"], True),
    ]
    assert found.tied == tied
    assert sorted(found.pieces) == sorted(possible_pieces(source))


def test_a_paused_run_uses_the_weights_that_it_finds_on_going_on(tiny_model):
    stack = Stack(open_source(tiny_model).load(torch.float32))
    stages, batches = trace(stack).stages[0], stack.enter(TOKENS)
    halved = {stages[3].name: stages[3].linears[stages[3].name].weight / 2}
    run = Run(stack, 0, stages, batches)
    last = [run.advance() for _ in stages][-1]
    with stack.substituted(halved):
        outputs = run.finish()
        assert torch.equal(outputs[2].hidden, stack.run(0, batches[2]).hidden)
    by_hand = last[2].stream + last[2].inputs @ halved[stages[3].name].T
    torch.testing.assert_close(outputs[2].hidden.flatten(0, 1), by_hand, atol=1e-4, rtol=0)
    assert not torch.equal(outputs[2].hidden, stack.run(0, batches[2]).hidden)
