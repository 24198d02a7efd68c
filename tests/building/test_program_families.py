"""`run` on each dense family, against the checkpoint as transformers itself loads it."""

import math

import pytest
import torch
from support.families import SHALLOW, reference, save_family
from support.programs import native_weights

import lookatmyquant
from lookatmyquant import InputError, progress
from lookatmyquant.machine.resources import CPU, Machine
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stored import Stored
from lookatmyquant.score.kl import scoring, summary

DENSE = ["qwen2", "qwen3", "qwen3_5", "gemma3", "gemma3_multimodal", "gemma4", "gpt2", "granite"]
TOKENS = torch.randint(3, 500, (4, 48), generator=torch.Generator().manual_seed(0))


def small(folder, family, dtype):
    sizes = {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64, "intermediate_size": 96}
    return save_family(folder / "model", family, dtype, **sizes, **SHALLOW.get(family, {}))


@pytest.mark.parametrize("family", DENSE)
@torch.no_grad()
def test_exact_words_keep_the_logits(family, tmp_path):
    model = small(tmp_path, family, torch.float32)
    program = "fit_to('changed') >> each('joint', rescale >> fold('scale')) >> refit >> rotate('out', hadamard)"
    ran = lookatmyquant.run(model, tmp_path / "a.lamq", program=program, calibration=TOKENS)
    wanted = reference(model, family)(TOKENS).logits
    assert (lookatmyquant.load(ran.path)(TOKENS).logits - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("family", DENSE)
@torch.no_grad()
def test_the_file_loads_and_gives_the_scored_logits(family, tmp_path):
    model, path = small(tmp_path, family, torch.bfloat16), tmp_path / "a.lamq"
    ran = lookatmyquant.run(model, path, program="awq(6, 32)", calibration=TOKENS[:1])
    assert ran.matrix_bits_per_weight == 6 + (32 + 6) / 32
    p, q = (m(TOKENS).logits.log_softmax(-1) for m in (reference(model, family), lookatmyquant.load(path)))
    with scoring(open_source(model), {"text": TOKENS}, Machine()) as scorer:
        kl = summary(scorer.compare(*native_weights(path, CPU))["text"]).kl
    assert kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.01)
    assert 0 < kl < 0.1


def test_tensors_for_multi_token_prediction_are_left_out_of_the_file_and_of_its_bits(tmp_path, capsys):
    model = small(tmp_path, "qwen3_5", torch.bfloat16)
    with progress.shown():
        ran = lookatmyquant.run(model, tmp_path / "a.lamq", program="BF16(calibrated=False)")
    assert "Leaving out the multi-token-prediction tensors" in capsys.readouterr().err
    assert ran.bits_per_weight == 16
    held = sum(math.prod(tensor.shape) for tensor in lookatmyquant.inspect(ran.path).tensors)
    assert lookatmyquant.inspect(ran.path).metadata["original_parameters"] == held < open_source(model).parameters


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_moe"])
def test_experts_are_refused_before_any_weight_is_read(family, tmp_path, monkeypatch):
    model = small(tmp_path, family, torch.bfloat16)
    monkeypatch.setattr(Stored, "read", None)
    with pytest.raises(InputError, match=r"stacks of experts.*lamq compile"):
        lookatmyquant.run(model, tmp_path / "a.lamq", program="gptq")
