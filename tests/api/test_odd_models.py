import gc
import weakref

import pytest
from safetensors.torch import load_file, save_file
from support.tiny import save_model

import lookatmyquant
from lookatmyquant.model.source import Source


@pytest.mark.parametrize(
    ("names", "factor"),
    [("", 0), ("0.mlp.down", 0), ("proj", 1e-12), ("0.mlp.down", 1e7), ("0.post_attention_layernorm", 1e4)],
)
@pytest.mark.usefixtures("few_tokens")
def test_extreme_weights_give_a_close_file(tmp_path, text, names, factor):
    path = save_model(tmp_path / "model", intermediate_size=256) / "model.safetensors"
    weights = {name: weight * factor if names in name else weight.clone() for name, weight in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    built = lookatmyquant.compile(path.parent, tmp_path / "a.gguf", bpw=8, calibration=text)
    assert built.measured_kl < 0.02


@pytest.mark.usefixtures("few_tokens", "no_tiny_types")
def test_no_weight_waits_for_the_garbage_collector(tiny_model, tmp_path, text, monkeypatch):
    loaded, real = [], Source.tensor

    def tensor(*arguments):
        weight = real(*arguments)
        loaded.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(Source, "tensor", tensor)
    gc.disable()
    try:
        lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", bpw=5, calibration=text, seed=7)
        assert loaded and not any(weight() is not None for weight in loaded)
    finally:
        gc.enable()


def test_a_misspelled_matrix_is_refused_before_the_model_is_loaded(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "load", None)
    with pytest.raises(lookatmyquant.InputError, match="Did you mean q_proj"):
        lookatmyquant.run(tiny_model, tmp_path / "a.lamq", program="on('qproj', gptq)")
