import pickle

import pytest
import torch
from support.families import FAMILIES, save_family
from support.tiny import save_weights

from lookatmyquant import InputError
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import ENTRY, Batch, Stack
from lookatmyquant.model.trace import trace

TOKENS = torch.randint(500, (2, 140), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
OTHERS = {
    "a sliding window": {"kind": "mistral", "sliding_window": 50},
    "soft-capped attention": {"kind": "gemma2", "attn_logit_softcapping": 1.0, "head_dim": 64},
    "sinks and transposed experts": {"kind": "gpt_oss", **EXPERTS},
    "a head with a bias": {"kind": "phi", "tie_word_embeddings": False},
    "layers that return tuples": {"kind": "gptj", "rotary_dim": 16, "tie_word_embeddings": False},
}


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
@torch.no_grad()
def test_one_step_at_a_time_equals_transformers(tmp_path, name):
    source = open_source(save_family(tmp_path, name) if name in FAMILIES else save_weights(tmp_path, **OTHERS[name]))
    stack, batch = Stack(source.config, torch.float32), Batch(TOKENS)
    trace(stack)
    stack = pickle.loads(pickle.dumps(stack))  # as a worker gets it
    for step in range(ENTRY, stack.head + 1):
        with stack.substituted(stack.placed(stack.read(source, step, TOKENS.unique() if step == ENTRY else None))):
            batch = stack.run(step, batch)
    model = source.load(torch.float32)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(batch.hidden, model(TOKENS).logits.flatten(0, 1), atol=3e-4, rtol=0)
    assert all(weight.is_meta for weight in stack.model.parameters())


@pytest.mark.parametrize("tied", [True, False])
def test_tracing_finds_stages_and_the_writers_of_the_stream(tmp_path, tied):
    source = open_source(save_weights(tmp_path, tie_word_embeddings=tied))
    found = trace(Stack(source.config, torch.bfloat16))
    stages = [([name.split(".")[-2] for name in s.linears], s.stream is not None) for s in found.stages[1]]
    assert stages == [
        (["q_proj", "k_proj", "v_proj"], False),
        (["o_proj"], True),
        (["gate_proj", "up_proj"], False),
        (["down_proj"], True),
    ]
    assert [s.closes for s in found.stages[1]] == [None, "model.layers.1.self_attn", None, "model.layers.1.mlp"]
    assert found.tied == tied
    assert sorted(found.pieces) == sorted(name for name, shape in source.shapes.items() if len(shape) == 2)


def test_layers_that_talk_behind_the_models_back_are_refused(tiny_model):
    stack, notes = Stack(open_source(tiny_model).config, torch.float32), []
    stack.model.model.register_forward_pre_hook(lambda *_: notes.append(1))
    stack.layers[1].mlp.register_forward_hook(lambda _, __, output: output * len(notes))
    with pytest.raises(InputError, match="cannot be run one layer at a time"):
        trace(stack)
