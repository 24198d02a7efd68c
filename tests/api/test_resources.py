"""Resuming, bounded memory and Ray."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import torch
from support.families import save_config, save_family
from support.gpu import PretendGpu

import lookatmyquant
from lookatmyquant import InputError, progress
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.estimating.needs import Needs, compiling_needs
from lookatmyquant.machine import resources
from lookatmyquant.machine.journal import Journal
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import Source, open_source, without_weights
from lookatmyquant.model.stored import Stored


class Stopped(KeyboardInterrupt):
    pass


@pytest.fixture(autouse=True)
def short_menu(monkeypatch):
    monkeypatch.setattr("lookatmyquant.planning.layout.GGUF_MENU", ("IQ3_S", "IQ4_XS", "Q5_K", "Q8_0", "F16"))


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    return lambda name: monkeypatch.setenv("LAMQ_CACHE", str(tmp_path / name))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_moe"])
@pytest.mark.usefixtures("few_tokens")
def test_a_run_stopped_in_every_step_gives_the_same_bytes(family, tmp_path, text, fresh_cache, monkeypatch):
    model = save_family(tmp_path / "model", family)
    fresh_cache("straight")
    lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=5, calibration=text, effort="fast")
    fresh_cache("stopped")
    real, finished, stops = Journal.finish, Counter(), []

    def finish(self, step, drop=()):
        if step.startswith(("forward", "backward", "step")):
            if step not in stops:  # its records are written, but it is not yet marked as done
                stops.append(step)
                raise Stopped
            finished[step] += 1
        real(self, step, drop)

    monkeypatch.setattr(Journal, "finish", finish)
    while not (tmp_path / "b.gguf").exists():
        try:
            lookatmyquant.compile(model, tmp_path / "b.gguf", bpw=5, calibration=text, effort="fast")
        except Stopped:
            continue
    assert len(stops) == 3 * open_source(model).config.num_hidden_layers + 5 and set(finished.values()) == {1}
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert not list(tmp_path.glob("stopped/work/*/*"))


def test_a_killed_build_carries_on(little_profile, tmp_path, capsys):
    lookatmyquant.plan(little_profile, tmp_path / "plan.json", bpw=5)
    lookatmyquant.build(tmp_path / "plan.json", tmp_path / "a.gguf")
    program = (
        "import os, lookatmyquant; from lookatmyquant.machine.journal import Journal; real = Journal.put\n"
        "Journal.put = lambda self, series, *rest: os._exit(9) if series == 'pieces1' else real(self, series, *rest)\n"
        "lookatmyquant.build('plan.json', 'b.gguf')"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    with progress.shown():
        lookatmyquant.build(tmp_path / "plan.json", tmp_path / "b.gguf")
    assert "Carrying on" in capsys.readouterr().err
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.gguf", "b.gguf", "plan.json"]


@pytest.mark.usefixtures("few_tokens")
def test_a_run_stopped_while_it_splits_keeps_its_work_and_its_text(tiny_model, tmp_path, fresh_cache, monkeypatch):
    def stop(*_):
        raise Stopped

    fresh_cache("cache")
    options = {"bpw": 5, "effort": "fast", "split_size": "1MB"}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("lookatmyquant.text.writing.PROGRAM_BYTES", 10**15)
        patch.setattr("lookatmyquant.api.steps.split_file", stop)
        lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", **options)
    monkeypatch.setattr("lookatmyquant.measuring.blocks.encode", None)
    assert lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", **options).parts


def test_auto_takes_the_cpu_if_the_gpu_is_too_small(tiny_model, tmp_path, monkeypatch, capsys):
    with PretendGpu().install(monkeypatch) as gpu, progress.shown():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**20)
        with pytest.raises(InputError, match="on the GPU"):
            lookatmyquant.measure(tiny_model, calibration="none", device="mps")
        before = gpu.products[False]
        lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", bpw=8.6, calibration="none")
    assert "runs on the CPU" in capsys.readouterr().err and gpu.products[False] > before


def test_weights_that_are_still_to_be_fetched_need_disk_too(tiny_model, tmp_path):
    shutil.copytree(tiny_model, folder := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 10**16}}))
    with pytest.raises(InputError, match="on the disk"):
        Needs(0, 0).check(replace(open_source(tiny_model), folder=folder, revision="abc"), resources.Machine())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_gigabytes_are_enough_for_the_shapes_of_a_1_7b_model(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "fastest_dtype", lambda _: dtype)
    shapes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
    save_config(save_family(tmp_path, "llama"), "llama", vocab_size=49152, **shapes)
    subject, settings = Subject.of(without_weights(tmp_path, "1.7B"), resources.Machine()), SETTINGS[Effort.default]
    assert 1.5e9 < compiling_needs(subject, settings, settings.tokens, 10**9, measuring=True).memory < 3e9


def test_a_model_that_does_not_fit_is_read_at_most_six_times(tmp_path, fresh_cache, monkeypatch, capsys):
    model, read, real = save_family(tmp_path / "model", "llama", vocab_size=4096), [], Stored.read
    fresh_cache("cache")
    monkeypatch.setattr("lookatmyquant.text.writing.PROGRAM_BYTES", 10**15)
    monkeypatch.setattr(Stored, "read", lambda *arguments: read.append((t := real(*arguments)).nbytes) or t)
    monkeypatch.setattr(Source, "load", None)
    with progress.shown():
        built = lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=5, effort="fast", max_memory="2GB")
    said = capsys.readouterr().err
    assert said.startswith("Estimate: ") and "Using the built-in text" in said
    assert 4 < sum(read) / (model / "model.safetensors").stat().st_size <= 6
    [file] = lookatmyquant.eval(model, built.path, windows=2).files
    assert list(file.texts) == ["built in"] and file.kl == pytest.approx(built.measured_kl, rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": "200 MB"}, "needs about .* GB of memory, and --max-memory allows 0.2 GB"),
        ({"max_memory": "lots"}, "not a size"),
        ({"device": "tpu"}, "not a device"),
        ({"device": "mps" if not torch.backends.mps.is_available() else "cuda"}, "finds no .* device"),
        ({"ray": " "}, "needs an address"),
        ({}, "needs about .* on the disk of"),
    ],
)
def test_what_the_machine_cannot_do_is_refused_before_any_weight_is_read(
    options, message, tiny_model, tiny_profile, tmp_path, monkeypatch
):
    file, plan = lookatmyquant.convert(tiny_model, tmp_path / "a.gguf").path, lookatmyquant.plan(tiny_profile, bpw=5)
    usage = resources.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(Stored, "read", None)
    for verb, arguments in {"measure": [tiny_model], "build": [plan, file], "eval": [tiny_model, file]}.items():
        with pytest.raises(InputError, match=message):
            getattr(lookatmyquant, verb)(*arguments, **options)


def test_two_ray_workers_give_the_same_plan_and_file_though_one_is_killed(tmp_path, text, fresh_cache, monkeypatch):
    import ray

    model, options = save_family(tmp_path / "model", "gemma4_moe"), {"calibration": text, "effort": "fast"}
    fresh_cache("alone")
    alone = lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=5, **options)
    profile = lookatmyquant.measure(model, **options)
    fresh_cache("spread")
    real, killed = ray.get, []

    def get(*arguments, **keywords):
        busy = [p for p in psutil.Process().children(recursive=True) if "ray::_run" in "".join(_title(p))]
        if busy and not killed and list(tmp_path.glob("spread/work/*/gradient*")):
            killed.append(busy[0].pid)
            os.kill(busy[0].pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        return real(*arguments, **keywords)

    monkeypatch.setattr(ray, "get", get)
    spread = lookatmyquant.compile(model, tmp_path / "b.gguf", bpw=5, ray="local", **options)
    assert killed and not ray.is_initialized()
    assert lookatmyquant.measure(model, **options) == profile and spread.measured_kl == alone.measured_kl
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def _title(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma4", {}), ("qwen3_5_moe", {"num_hidden_layers": 2, "full_attention_interval": 2}), ("llama", {})],
)
def test_on_a_pretend_gpu_the_products_run_there(family, settings, tmp_path, text, monkeypatch):
    few = replace(SETTINGS[Effort.default], fit_windows=36, check_windows=8, window=32, sample_rows=16, tries=8)
    monkeypatch.setitem(SETTINGS, Effort.max, replace(few, extra_windows=4, tuning_windows=8, least_tuned=0))
    model, files = save_family(tmp_path / "model", family, **settings), None if family == "llama" else text
    with PretendGpu().install(monkeypatch) as gpu:
        built = lookatmyquant.compile(model, tmp_path / "a.gguf", bpw=5.8, calibration=files, effort="max")
    assert gpu.products[True] > 20 * gpu.products[False]
    assert 1 / 3 < built.measured_kl / built.predicted_kl < 3


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "more"), [("llama", {"effort": "max", "rewrite": True}), ("gemma4", {}), ("qwen3_5_moe", {"bpw": 4.8})]
)
def test_a_real_gpu_gives_as_good_a_file(family, more, tmp_path, text):
    model, options = save_family(tmp_path / "model", family), {"bpw": 4, "calibration": text} | more
    files = [lookatmyquant.compile(model, tmp_path / f"{d}.gguf", device=d, **options).path for d in ("cpu", "auto")]
    plain, built = lookatmyquant.eval(model, files, windows=2).files
    assert built.kl == pytest.approx(plain.kl, rel=0.2)
