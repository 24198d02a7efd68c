"""Families that have no file here, through every verb."""

import json

import pytest
import torch
from support import oracle
from support.bases import save_base
from support.families import save_family

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.cli import main


def stored_twice(tensors):
    tensors["output.weight"] = tensors["token_embd.weight"]


@pytest.mark.parametrize(
    ("family", "options"),
    [("granite", {}), ("granite", {"edit": stored_twice}), ("deepseek_v3", {}), ("gpt_oss", {})],
)
@pytest.mark.usefixtures("no_tiny_types")
@torch.no_grad()
def test_llama_cpp_and_the_scorer_agree_on_a_compiled_file(family, options, llama_cpp, tmp_path, text, request):
    if family == "granite":  # with experts, a few rerouted tokens would outweigh so short a text
        request.getfixturevalue("few_tokens")
    model, path = save_family(tmp_path / "model", family), tmp_path / "a.gguf"
    base = save_base(model, tmp_path / "base.gguf", **options)
    built = lookatmyquant.compile(model, path, base=base, like="Q4_K_M", calibration=text, effort="fast")
    assert 1 / 3 < built.measured_kl / built.predicted_kl < 3
    llama_cpp("llama-quantize", "--allow-requantize", base, tmp_path / "stock.gguf", "Q4_K_M", 1)
    assert 0.99 < built.bytes / (tmp_path / "stock.gguf").stat().st_size <= 1

    ours, theirs = oracle.both_kls(llama_cpp, path, model, family)
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.usefixtures("no_tiny_types")
def test_a_plan_remembers_its_base(llama_cpp, tmp_path, text, monkeypatch, capsys):
    def lamq(words, status=0):
        capsys.readouterr()
        assert main([*words.split(), "--json"]) == status
        return capsys.readouterr().err if status else json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    model = save_family(tmp_path / "model", "granite", num_hidden_layers=1)
    base = save_base(model, tmp_path / "base.gguf")
    assert "--base" in lamq("measure model -o profile.json", 2)
    assert "also an input" in lamq("convert model --base base.gguf -o base.gguf", 2)
    lamq("measure model --base base.gguf --calibration none -o profile.json")
    assert lamq("plan profile.json --bpw 6 -o plan.json")["model"]["base"]["path"] == str(base)
    assert "also an input" in lamq("build plan.json -o base.gguf", 2)
    built = lamq("build plan.json -o a.gguf")
    assert built["bytes"] == json.loads((tmp_path / "plan.json").read_text())["bytes"]

    llama_cpp("llama-quantize", base, "stock.gguf", "Q4_0", 1)
    [alone] = lamq(f"eval model a.gguf --text {text.name} --windows 1")["files"]
    ours, stock = lamq(f"eval model a.gguf stock.gguf --base base.gguf --text {text.name} --windows 1")["files"]
    assert ours == alone and 0 < ours["kl"] < stock["kl"]
    assert "--base" in lamq("eval model stock.gguf", 2)

    llama_cpp("llama-gguf-split", "--split-max-tensors", 6, base, "moved")
    save_base(model, base, more=lambda writer: writer.add_logit_scale(3.0))
    assert "not the base that this plan" in lamq("build plan.json -o b.gguf", 2)
    base.unlink()
    assert "no longer there" in lamq("build plan.json -o b.gguf", 2)
    lamq("build plan.json --base moved-00002-of-00002.gguf -o b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_a_padded_table_is_built_with_its_padding(tmp_path):
    def pad(tensors):
        tensors["token_embd.weight"] = torch.cat([tensors["token_embd.weight"], torch.zeros(32, 256)])

    model, path = save_family(tmp_path / "model", "granite", num_hidden_layers=1), tmp_path / "a.gguf"
    base = save_base(model, tmp_path / "base.gguf", edit=pad)
    built = lookatmyquant.compile(model, path, base=base, size="500KB", calibration="none", effort="fast")
    [table] = (tensor for tensor in lookatmyquant.inspect(path).tensors if tensor.name == "token_embd.weight")
    stored = path.read_bytes()[table.offset : table.offset + table.bytes]
    assert table.shape == (544, 256) and not any(stored[table.bytes * 512 // 544 :])
    assert built.bytes <= 500_000 and built.measured_kl < 0.01
    with pytest.raises(InputError, match="There is no file"):
        lookatmyquant.eval(model, path, base=tmp_path / "absent.gguf")
