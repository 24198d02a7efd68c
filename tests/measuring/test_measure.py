import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant.measuring import profile as profiles
from lookatmyquant.measuring.backward import fisher_noise
from lookatmyquant.measuring.tally import sample_rows
from lookatmyquant.model.source import open_source


def test_the_noise_has_the_fisher_covariance():
    logits = torch.tensor([2.0, 0.5, 0.0, -1.0, -3.0])
    noise, p = fisher_noise(logits.repeat(40_000, 1), torch.Generator().manual_seed(0)), logits.softmax(0)
    torch.testing.assert_close(noise.T @ noise / len(noise), p.diag() - p.outer(p), atol=3e-3, rtol=0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.integers(0, 99))
def test_sampled_rows_stand_for_the_whole(rows, seed):
    importance = (2 * torch.randn(rows, generator=torch.Generator().manual_seed(seed))).exp()
    sample = sample_rows(importance, 128)
    assert len(sample.rows.unique()) == len(sample.rows) <= 128
    assert (importance[sample.rows] * sample.stands_for).sum().item() == pytest.approx(importance.sum().item(), rel=0.1)


@pytest.mark.parametrize("pattern", ["token_embd", "*attn_k", "*attn_v", "*attn_output", "*ffn_down"])
def test_damage_predicts_the_kl_of_quantizing_those_pieces_alone(tiny_profile, tmp_path, pattern):
    plan = lookatmyquant.plan(tiny_profile, size="1GB", pin={"*": "BF16", pattern: "Q5_0"})
    built = lookatmyquant.build(plan, tmp_path / "a.gguf")
    assert built.measured_kl == pytest.approx(built.predicted_kl, rel=0.25)


@pytest.mark.usefixtures("few_tokens", "no_tiny_types")
def test_profiles_are_cached_by_content_text_and_settings(tmp_path, monkeypatch):
    calls = []
    real = profiles.Measurer
    monkeypatch.setattr(profiles, "Measurer", lambda *arguments: calls.append(1) or real(*arguments))
    model, text = save_model(tmp_path / "a", seed=5, num_hidden_layers=1), tmp_path / "text.txt"
    text.write_text(TEXT, encoding="utf-8")
    first = lookatmyquant.measure(model, calibration=text)
    moved = lookatmyquant.measure(model := model.rename(tmp_path / "a-longer-name"), calibration=text)
    assert len(calls) == 1 and moved.options == first.options and moved.model.name == open_source(model).name
    lookatmyquant.measure(model, calibration=text, seed=1)
    lookatmyquant.measure(model, calibration=text, effort="fast")
    text.write_text(TEXT.upper(), encoding="utf-8")
    lookatmyquant.measure(model, calibration=text)
    lookatmyquant.measure(save_model(model, seed=6, num_hidden_layers=1), calibration=text)
    assert len(calls) == 5
