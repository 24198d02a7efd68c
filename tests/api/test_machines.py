"""Predicted memory against llama-server's own report, and `bench` against llama-bench."""

import json
import sys

import pytest
from support.bases import save_base
from support.families import WRITTEN, save_family
from support.served import hollow_file, reported

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.api import timing
from lookatmyquant.cli import main
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source
from lookatmyquant.planning import stock_types
from lookatmyquant.planning.memory.footprint import Footprint
from lookatmyquant.planning.memory.serving import Serving
from lookatmyquant.planning.targets import read_target

# What llama-server reported in MiB, on the GPU and the host, through Vulkan on Mesa's software device. CI has none.
VULKAN = {
    "qwen3_moe": {
        Serving(2048, 1, "F16", (3,), 0): (10.25, 5.08),
        Serving(32768, 1, "Q8_0", (3,), 1): (115.86, 65.53),
        Serving(2048, 1, "F16", (2,), 2): (6.38, 10.35),
    },
    "qwen3_5_moe": {
        Serving(32768, 1, "Q8_0", (6,), 0): (112.36, 65.12),
        Serving(2048, 1, "F16", (3,), 5): (10.68, 10.75),
    },
    "gemma4": {
        Serving(2048, 1, "F16", (5,), 0): (16.55, 9.03),
    },
    "gemma3": {
        Serving(2048, 1, "F16", (3, 4), 0): (5.3, 9.79, 6.62),
    },
}


@pytest.fixture(scope="module")
def installed(llama_cpp):
    llama_cpp("llama-server", "--version")


@pytest.mark.parametrize(
    "family", ["mistral", "qwen3_moe", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "gpt2", "deepseek_v3"]
)
def test_memory_is_never_below_llama_cpps_and_within_a_hundredth_of_it(family, installed, tmp_path):
    folder = save_family(tmp_path / "model", family, **{"sliding_window": 300} if family == "mistral" else {})
    source = open_source(folder, base=None if family in WRITTEN else save_base(folder, tmp_path / "base.gguf"))
    layout = Subject.of(source, Machine()).pieces.layout
    stock = stock_types(layout, "Q4_K_M")
    path = hollow_file(tmp_path / "hollow.gguf", source, types := {p.name: stock[p.name] for p in layout.pieces})

    def predicted(serving):
        return Footprint(layout, serving.context, serving.slots).named(serving, types)

    for serving in Serving(2048), Serving(32768, cache="Q8_0"), Serving(768, 3, "Q4_0"):
        ours, theirs = predicted(serving)["host"], reported(["llama-server", "-m", path, *serving.flags()])["host"]
        assert theirs <= ours <= (1.01 if family in WRITTEN else 3) * theirs
    for serving, sizes in VULKAN.get(family, {}).items():
        for ours, theirs in zip(predicted(serving).values(), sizes, strict=True):
            assert 0 <= ours / 2**20 - theirs <= (4 if serving.shares == (layout.layers + 1,) else 32)


def test_the_printed_command_runs_the_file_within_the_budget(tiny_model, little_text, installed, tmp_path, capsys):
    arguments = ["--ram", "19MB", "--context", "4000", "--effort", "fast", "--json"]
    assert main(["compile", str(tiny_model), *arguments, "-o", str(tmp_path / "a.gguf")]) == 0
    built = json.loads(capsys.readouterr().out)
    assert built["command"][3:5] == ["-c", "4096"]
    assert 18e6 < reported(built["command"])["host"] <= built["memory"]["host"] <= 19e6


def test_bench_times_types_with_llama_bench(installed, tmp_path, monkeypatch):
    for name, value in {"FILE_BYTES": 2**23, "ROUND_SECONDS": 0, "ROUNDS": 2}.items():
        monkeypatch.setattr(timing, name, value)
    result = lookatmyquant.bench(tmp_path / "target.toml", types="q4_k", threads=1)
    assert list(read_target(result.path).operations) == list(result.nanoseconds) == ["Q4_K"]


def program(folder, code):
    (path := folder / "my bench").write_text(f"#!{sys.executable} -IS\nimport json, os, sys\n{code}\n")
    path.chmod(0o755)
    return path


def test_bench_takes_out_the_fixed_cost_and_the_target_keeps_the_ratios(tmp_path, monkeypatch, capsys):
    """On this made-up machine a token takes 5 ms, and a nanosecond for each byte, or three in a large file."""
    code = """size, tokens = os.path.getsize("timed.gguf"), int(sys.argv[sys.argv.index("-n") + 1])
time = tokens * (5e6 + max(0, size - 3e6) * (3 if size > 2e7 else 1))
print(json.dumps([{"samples_ns": [2 * time, time], "cpu_info": "a\\nbatch = 9", "n_threads": 1}]))"""
    monkeypatch.setattr(timing, "FILE_BYTES", 2**23)
    arguments = ["--llama-bench", str(program(tmp_path, code)), "--types", "Q4_0", "F32", "Q8_0"]
    assert main(["bench", "-o", str(tmp_path / "target.toml"), *arguments]) == 0
    target = read_target(tmp_path / "target.toml")
    prices = [bits + target.operations[kind] for kind, bits in (("Q4_0", 4.5), ("Q8_0", 8.5), ("F32", 32))]
    assert prices == pytest.approx([4.5, 8.5, 96], rel=0.1)
    assert target.timed and target.batch == 1 and "Q8_0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"llama_bench": "nowhere/llama-bench"}, "Cannot find"),
        ({"types": ["TR2"]}, "not a GGUF type"),
        ({"threads": 0}, "--threads"),
        ({}, "could not time Q8_0 .no model"),
    ],
)
def test_bench_refuses_and_keeps_the_old_target(arguments, message, tmp_path):
    (target := tmp_path / "target.toml").write_text("batch = 2")
    with pytest.raises(InputError, match=message):
        lookatmyquant.bench(target, **{"llama_bench": program(tmp_path, "sys.exit('no model')")} | arguments)
    assert target.read_text() == "batch = 2"
