import gguf
import numpy as np
import pytest
from support.families import save_family
from support.tiny import TEXT

import lookatmyquant


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_bytes((TEXT.replace("\r", "") * 3).encode())
    return path


@pytest.mark.parametrize(("family", "tolerance"), [("llama", 0.01), ("qwen3_5", 0.02), ("qwen3_moe", 0.05)])
def test_the_matrix_is_llama_imatrixs_and_llama_quantize_takes_it(family, tolerance, llama_cpp, tmp_path, text):
    model, files = save_family(tmp_path / "model", family), [tmp_path / "ours.gguf", tmp_path / "theirs.gguf"]
    original = lookatmyquant.convert(model, tmp_path / "16.gguf").path
    written = lookatmyquant.measure(model, imatrix=files[0], calibration=text)
    llama_cpp("llama-imatrix", "-m", original, "-f", text, "-c", 512, "-t", 1, "--no-ppl", "-o", files[1])
    ours, theirs = ({t.name: np.array(t.data) for t in gguf.GGUFReader(path).tensors} for path in files)
    ours = {name: sums for name, sums in ours.items() if sums.any()}  # the rest are for multi-token prediction
    assert ours.keys() <= theirs.keys() and all("gate_inp" in name for name in theirs.keys() - ours.keys())
    for name, sums in ours.items():
        assert np.linalg.norm(sums.ravel() - theirs[name].ravel()) < tolerance * np.linalg.norm(sums), name
    assert ours["blk.0.ffn_up.weight.counts" if "moe" not in family else "blk.0.attn_q.weight.counts"] == written.tokens
    assert "entries" in llama_cpp("llama-quantize", "--imatrix", files[0], original, tmp_path / "q.gguf", "Q2_K_S", 1)


def test_it_needs_a_whole_window_of_text(tiny_model, tmp_path):
    (short := tmp_path / "short.jsonl").write_text('{"text": "A few words."}', encoding="utf-8")
    for calibration, message in {short: "from 512 to", "none": "needs text"}.items():
        with pytest.raises(lookatmyquant.InputError, match=message):
            lookatmyquant.measure(tiny_model, imatrix=tmp_path / "a.gguf", calibration=calibration)
    assert list(tmp_path.iterdir()) == [short]
