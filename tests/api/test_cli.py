import json
import shlex
import subprocess
import sys

import pytest
import torch
from support.tiny import TEXT

import lookatmyquant
from lookatmyquant.cli import main


@pytest.fixture
def lamq(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(TEXT * 2, encoding="utf-8")

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def test_json_is_one_object_and_progress_goes_to_standard_error(lamq, tiny_model):
    done = lamq("compile", tiny_model, "--bpw", 5, "--calibration", "a.txt", "b.txt", "-o", "a.gguf", "--json")
    built = json.loads(done.out)
    assert built["bytes"] > 0 and built["predicted_kl"] > 0 and built["measured_kl"] > 0
    assert 4.97 < built["bits_per_weight"] <= 5 and "Encoding" in done.err
    [file] = json.loads(lamq("eval", tiny_model, "a.gguf", "--text", "a.txt", "b.txt", "--json").out)["files"]
    assert file["path"] == "a.gguf" and file["bytes"] == built["bytes"] and file["kl"] > 0 and file["perplexity"] > 1


def test_the_steps_show_their_results(lamq, tiny_model):
    assert "15 pieces" in lamq("measure", tiny_model, "--calibration", "a.txt", "-o", "profile.json").out
    assert "Predicted KL" in lamq("plan", "profile.json", "--size", "1 mb", "--pin", "*_v=q8_0", "-o", "plan.json").out
    name = "[red] it's $(mine).gguf"
    shown = lamq("build", "plan.json", "-o", name).out
    assert "Measured KL" in shown and "Q8_0" in shown and name in shown
    if sys.platform != "win32":
        assert shlex.split(shown.split("Run it")[1]) == ["llama-cli", "-m", name]
    assert "blk.0.attn_v.weight" in lamq("inspect", name).out
    lamq("convert", tiny_model, "-o", "16.gguf")
    assert len(lamq("eval", tiny_model, name, "16.gguf", "--text", "a.txt").out.splitlines()) == 3


def test_run_writes_a_file_that_stands_alone(lamq, tiny_model):
    shown = lamq("run", tiny_model, "--program", "gptq(4, 64)", "--calibration", "a.txt", "--show", "-o", "a.lamq").out
    assert "The first layer" in shown and "integers(4)" in shown
    assert "gptq" in lamq("inspect", "a.lamq").out
    assert lookatmyquant.load("a.lamq").generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (
        1,
        5,
    )


def test_bad_input_gets_status_2_and_no_control_characters(lamq):
    done = lamq("inspect", "\x1b[2Jmissing.gguf", status=2)
    assert not done.out and "\\x1b[2Jmissing.gguf" in done.err and "\x1b" not in done.err


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "profile.json", "--bpw", "5", "-o", "plan.json"]])
def test_help_and_plan_do_not_import_torch(arguments, tiny_profile, tmp_path):
    tiny_profile.save(tmp_path / "profile.json")
    command = [sys.executable, "-X", "importtime", "-m", "lookatmyquant", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numba", "transformers"}
