"""Long windows, which are scored in pieces."""

import pytest
import torch
from support.families import save_family
from support.tiny import save_weights
from torch.overrides import TorchFunctionMode

from lookatmyquant.machine.resources import Machine
from lookatmyquant.model.source import open_source
from lookatmyquant.score.kl import scoring

LENGTH = 400
TOKENS = torch.randint(3, 500, (2, LENGTH), generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 32, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 2}
LINEAR = {"full_attention_interval": 2, "head_dim": 32, "num_attention_heads": 2, "linear_key_head_dim": 16}
MODELS = {
    "gemma4_moe": lambda folder: save_family(folder, "gemma4_moe", **SMALL, global_head_dim=16),
    "gpt_oss": lambda folder: save_family(folder, "gpt_oss", **SMALL),
    "qwen3_5": lambda folder: save_family(folder, "qwen3_5", **SMALL | LINEAR),
    "chunked": lambda folder: save_weights(
        folder, "llama4_text", **SMALL, attention_chunk_size=48, moe_layers=[], intermediate_size_mlp=256
    ),
}


class Largest(TorchFunctionMode):
    entries = 0

    def __torch_function__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and result.dtype != torch.uint8:  # as a file is read
            self.entries = max(self.entries, result.untyped_storage().nbytes() // result.element_size())
        return result


class Shrunk:
    def __init__(self, source):
        self.source = source

    def tensor(self, name, rows=None):
        return self.source.tensor(name, rows).float() * (0.5 if "o_proj" in name else 1)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_long_window_scores_as_in_transformers_and_holds_nothing_large(name, tmp_path, monkeypatch):
    for module in "model.flow", "model.stack", "score.kl":
        monkeypatch.setattr(f"lookatmyquant.{module}.BATCH_TOKENS", 96)
    monkeypatch.setattr("lookatmyquant.model.attention.SCORES", 2**14)
    source = open_source(MODELS[name](tmp_path))
    with scoring(source, {"text": TOKENS}, Machine()) as scorer:
        found = scorer.compare(Shrunk(source))["text"]
    with scoring(source, {"text": TOKENS[:1]}, Machine()) as scorer, Largest() as largest:
        scorer.compare(source)
    assert largest.entries < LENGTH * SMALL["intermediate_size"] < LENGTH**2

    models = [
        source.load(torch.float32, {n: w.tensor(n).float() for n in source.shapes}) for w in (source, Shrunk(source))
    ]
    for model in models:
        model.set_attn_implementation("eager")
    p, q = (model(TOKENS).logits.log_softmax(-1) for model in models)
    kl, losses = (torch.stack([getattr(window, field) for window in found]) for field in ("kl", "losses"))
    torch.testing.assert_close(kl, (p.exp() * (p - q)).sum(-1).double(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        losses[:, 1], -q[:, :-1].gather(2, TOKENS[:, 1:, None])[..., 0].double(), atol=1e-3, rtol=0
    )
