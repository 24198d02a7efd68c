import re

import pytest
import torch
from support.oracle import decoded
from support.tiny import TEXT

import lookatmyquant
from lookatmyquant.formats.read import read_weights
from lookatmyquant.machine.resources import Machine
from lookatmyquant.model.source import open_source
from lookatmyquant.score.kl import scoring
from lookatmyquant.text.scoring import scoring_windows


@pytest.fixture(scope="module")
def files(tiny_model, llama_cpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    (folder / "text.txt").write_bytes((TEXT.replace("\r", "") * 12).encode())
    lookatmyquant.convert(tiny_model, folder / "16.gguf")
    llama_cpp("llama-quantize", folder / "16.gguf", folder / "stock.gguf", "Q3_K_M", 1)
    return folder


def test_kl_matches_llama_perplexity_on_the_same_positions(tiny_model, llama_cpp, files):
    common = ["-c", 512, "-t", 1, "--kl-divergence-base", files / "logits"]
    llama_cpp("llama-perplexity", "-m", files / "16.gguf", "-f", files / "text.txt", "--chunks", 4, *common)
    # llama-perplexity sometimes exits before its logger has written the last lines.
    logs = (llama_cpp("llama-perplexity", "-m", files / "stock.gguf", "--kl-divergence", *common) for _ in range(20))
    theirs = next(float(found[1]) for log in logs if (found := re.search(r"Mean\s+KLD:\s*([\d.]+)", log)))
    source = open_source(tiny_model)
    with scoring(source, {"text": scoring_windows(files / "text.txt", source.tokenizer, 4)}, Machine()) as scorer:
        windows = scorer.compare(read_weights(files / "stock.gguf", source))["text"]
    ours = torch.cat([window.kl[256:511] for window in windows]).mean().item()
    assert ours == pytest.approx(theirs, rel=0.03)


def test_scores_equal_a_direct_calculation(tiny_model, files, monkeypatch):
    monkeypatch.setattr("lookatmyquant.score.kl.HEAD_ROWS", 200)
    source = open_source(tiny_model)
    result = lookatmyquant.eval(
        tiny_model, [files / "stock.gguf", files / "16.gguf"], text=files / "text.txt", windows=5
    )
    tokens = scoring_windows(files / "text.txt", source.tokenizer, 5)
    original = source.load(torch.float32)(tokens, labels=tokens)
    quantized = source.load(torch.float32, decoded(files / "stock.gguf", source))(tokens, labels=tokens)
    p, q = original.logits.log_softmax(-1), quantized.logits.log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1)
    wanted = {
        "kl": kl.mean(),
        "kl_error": kl.mean(1).std() / 5**0.5,
        "kl_99": kl.quantile(0.99),
        "perplexity": quantized.loss.exp(),
        "original_perplexity": original.loss.exp(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean(),
    }
    stock, exact = result.files
    assert {name: getattr(stock, name) for name in wanted} == pytest.approx(
        {k: v.item() for k, v in wanted.items()}, rel=2e-3
    )
    assert stock.bytes == (files / "stock.gguf").stat().st_size
    assert exact.kl < 1e-6 and exact.top1 == 1


def test_texts_are_scored_apart_and_together(tiny_model, files, tmp_path):
    (short := tmp_path / "short.txt").write_text("The keeper counted the waves.", encoding="utf-8")
    [file] = lookatmyquant.eval(tiny_model, files / "stock.gguf", text=[files / "text.txt", short], windows=2).files
    long, brief = file.texts.values()
    assert (long.windows, brief.windows, file.windows, brief.kl_error) == (2, 1, 3, None)
    assert min(long.kl, brief.kl) < file.kl < max(long.kl, brief.kl)


def test_a_native_file_is_scored_like_any_other(tiny_model, files, tmp_path):
    ran = lookatmyquant.run(tiny_model, tmp_path / "a.lamq", program="Q8_0(calibrated=False)")
    close, far = lookatmyquant.eval(tiny_model, [ran.path, files / "stock.gguf"], windows=1).files
    assert 0 < close.kl < far.kl / 100 and close.bytes == ran.bytes
