import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.usefixtures("few_tokens", "no_tiny_types")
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


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("plan profile.json --bpw 5 -o plan.json", 0), ("compile model --size 5 -o a.gguf", 2)],
)
def test_help_plan_and_a_mistyped_budget_do_not_import_torch(arguments, status, little_profile, tmp_path):
    little_profile.save(tmp_path / "profile.json")
    command = [sys.executable, "-X", "importtime", "-m", "lookatmyquant", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == status
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numba", "transformers"}


def test_a_reader_that_stops_early_is_no_error(tiny_model, tmp_path):
    path = lookatmyquant.convert(tiny_model, tmp_path / "a.gguf").path
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lookatmyquant", "inspect", path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("stop", [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")])
def test_a_stopped_command_leaves_only_the_old_file(lamq, tiny_model, tmp_path, monkeypatch, stop):
    def write_and_stop(_, partial):
        partial.write_bytes(b"half")
        signal.raise_signal(stop)

    monkeypatch.setattr("lookatmyquant.formats.write.convert", write_and_stop)
    (tmp_path / "a.gguf").write_bytes(b"old")
    before = signal.signal(stop, signal.default_int_handler if stop == signal.SIGINT else signal.SIG_DFL)
    try:
        assert "interrupted" in lamq("convert", tiny_model, "-o", "a.gguf", status=130).err
    finally:
        signal.signal(stop, before)
    assert [path.read_bytes() for path in tmp_path.iterdir() if path.suffix == ".gguf"] == [b"old"]


def test_json_has_null_for_an_infinite_perplexity(lamq, tiny_model):
    lamq("convert", tiny_model, "-o", "a.gguf")
    [norm] = (t for t in lookatmyquant.inspect("a.gguf").tensors if t.name == "output_norm.weight")
    with Path("a.gguf").open("r+b") as file:
        file.seek(norm.offset)
        file.write(torch.full(norm.shape, 1e4).numpy().tobytes())
    [scores] = json.loads(lamq("eval", tiny_model, "a.gguf", "--text", "a.txt", "--json").out)["files"]
    assert scores["perplexity"] is None and scores["kl"] > 1
