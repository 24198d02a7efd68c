import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import save_family
from support.oracle import decoded
from support.tiny import TEXT

import lookatmyquant
from lookatmyquant.model.source import open_source

ROUTER, UP = "model.layers.0.mlp.gate.weight", "model.layers.0.mlp.experts.{}.up_proj.weight"


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """One layer of twelve experts, of which the router never picks the first."""
    folder = save_family(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_hidden_layers=1, num_experts=12)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][:, 0] = 3
    weights[ROUTER][:, 0] = torch.tensor([-20] + 11 * [0])
    weights[UP.format(0)] *= 100
    save_file(weights, folder / "model.safetensors")
    (folder / "text.txt").write_text(TEXT * 12, encoding="utf-8")
    return folder, lookatmyquant.measure(folder, calibration=folder / "text.txt", effort="fast")


@pytest.mark.parametrize("stack", ["*up_exps", "*down_exps"])
def test_damage_counts_experts_as_they_are_picked_and_an_unused_one_is_not_starved(measured, stack, tmp_path):
    folder, profile = measured
    plan = lookatmyquant.plan(profile, size="1GB", pin={"*": "BF16", stack: "Q4_K"})
    built = lookatmyquant.build(plan, tmp_path / "a.gguf")
    assert built.measured_kl == pytest.approx(built.predicted_kl, rel=0.35)

    source = open_source(folder)
    weights, name = decoded(tmp_path / "a.gguf", source), "model.layers.0.mlp.experts.{}_proj"
    name = name.format("gate_up" if "up" in stack else "down")
    errors = (weights[name] - source.tensor(name))[:, -256:].norm(dim=(1, 2)) / weights[name][:, -256:].norm(dim=(1, 2))
    assert 0 < errors[0] < 1.1 * errors[1:].max()
    assert torch.equal(weights[ROUTER], source.tensor(ROUTER).float())
