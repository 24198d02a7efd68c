"""Every family, compiled: llama.cpp runs the file, and finds the KL that `eval` finds."""

import pytest
import torch
from support import oracle
from support.families import SHALLOW, WRITTEN, save_family

import lookatmyquant
from lookatmyquant.model.source import open_source


@pytest.mark.parametrize("family", [name for name in WRITTEN if name not in ("llama", "mistral")])
@pytest.mark.usefixtures("no_tiny_types")
@torch.no_grad()
def test_llama_cpp_and_the_scorer_agree_on_a_compiled_file(family, llama_cpp, tmp_path, text, request):
    if "moe" not in family:  # with experts, a few rerouted tokens would outweigh so short a text
        request.getfixturevalue("few_tokens")
    model, path = save_family(tmp_path / "model", family, **SHALLOW.get(family, {})), tmp_path / "a.gguf"
    built = lookatmyquant.compile(model, path, like="Q4_K_M", calibration=text, effort="fast")
    assert 1 / 3 < built.measured_kl / built.predicted_kl < 3  # a changed choice of expert is beyond curvature

    # llama.cpp rounds activations, which can send a token to another expert. One such outweighs fifty others.
    ours, theirs = oracle.both_kls(llama_cpp, path, model, family, share=0.99 if "moe" in family else 1)
    assert ours == pytest.approx(theirs, rel=0.1)


def test_the_per_layer_table_is_weighed_against_the_matrices(llama_cpp, little_text, tmp_path):
    """With Gemma 4 E2B's proportions: nearly half of the weights are in that table, and a twelfth in the other."""
    model, stock = save_family(tmp_path / "model", "gemma4", vocab_size=3584), tmp_path / "stock.gguf"
    ours = lookatmyquant.compile(model, tmp_path / "ours.gguf", like="Q4_K_M", effort="fast")
    imatrix = lookatmyquant.measure(model, imatrix=tmp_path / "imatrix.gguf", effort="fast").path
    original = lookatmyquant.convert(model, tmp_path / "16.gguf").path
    llama_cpp("llama-quantize", "--imatrix", imatrix, original, stock, "Q4_K_M", 1)
    tables = [
        {t.name: t for t in lookatmyquant.inspect(f).tensors}["per_layer_token_embd.weight"] for f in (ours.path, stock)
    ]
    assert 0.4 < 3584 * 1024 / open_source(model).parameters < 0.55 and tables[0].bytes < tables[1].bytes
    better, worse = lookatmyquant.eval(model, [ours.path, stock], windows=2).files
    assert better.bytes <= worse.bytes and better.kl < worse.kl / 2
