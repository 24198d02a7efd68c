import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import gguf
import pytest
import yaml
from support.gpu import PretendGpu
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant import InputError, progress
from lookatmyquant.api.publishing import canary, job
from lookatmyquant.cli import main
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.files import _machine
from lookatmyquant.machine import resources
from lookatmyquant.machine.journal import Journal
from lookatmyquant.model.stored import Stored
from lookatmyquant.planning import stock_types

FEW = replace(SETTINGS[Effort.fast], window=32, fit_windows=16, check_windows=8, sample_rows=16, tries=4)
MENU = ("Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "F32")
SHAPES = {"num_hidden_layers": 1, "intermediate_size": 256, "max_position_embeddings": 96}
RULES = {"Q3_K_M": ("Q3_K", 0.7), "IQ4_XS": ("IQ4_XS", 0.7), "Q4_K_L": ("Q4_K", 0.5), "Q8_0": ("Q8_0", 0.9)}


@pytest.fixture(scope="module", autouse=True)
def _quick(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, Effort.fast, FEW)
        patch.setitem(SETTINGS, Effort.default, replace(FEW, tuning_rounds=1, tuning_windows=8, least_tuned=0.09))
        patch.setattr("lookatmyquant.planning.layout.GGUF_MENU", MENU)
        patch.setattr("lookatmyquant.model.stack.BATCH_TOKENS", 128)
        patch.setenv("LAMQ_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("private") / "My model", **SHAPES)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def options(model):
    (calibration := model.with_name("fit.txt")).write_text(TEXT * 2, encoding="utf-8")
    (text := model.with_name("score.txt")).write_text("\n".join(reversed(TEXT.splitlines())), encoding="utf-8")
    return {"calibration": calibration, "text": text, "windows": 4, "effort": "fast"}


@pytest.fixture(scope="module")
def made(model, options, llama_cpp):
    llama_cpp("llama-tokenize", "--help")
    return lookatmyquant.ladder(model, model.with_name("files"), rungs=list(map(str.lower, RULES)), **options)


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made.path, tmp_path / "files")


@pytest.fixture
def no_llama_cpp(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def types_in(path):
    return {t.name: (t.tensor_type.name, int(t.n_elements)) for t in gguf.GGUFReader(path).tensors if len(t.shape) > 1}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_files_are_what_their_names_say(made, folder, model, llama_cpp, tmp_path):
    names = [f"My-model-{name}.gguf" for name in RULES]
    assert contents(folder).keys() == {*names, "README.md", "curve.png", ".lamq-written"}
    assert [(rung.files, rung.bytes) for rung in made.rungs] == [([n], (folder / n).stat().st_size) for n in names]
    assert all(a.bytes < b.bytes and a.kl > b.kl for a, b in pairwise(made.rungs))
    for name, (named, least) in RULES.items():
        types = types_in(folder / f"My-model-{name}.gguf")
        body = [found for tensor, found in types.items() if tensor.startswith("blk.")]
        assert sum(size for kind, size in body if kind == named) >= least * sum(size for _, size in body)
        assert name.startswith("IQ") or not any(kind.startswith("IQ") for kind, _ in types.values())
    original = lookatmyquant.convert(model, tmp_path / "original.gguf").path
    llama_cpp("llama-quantize", original, tmp_path / "stock.gguf", "Q8_0", 1)
    assert made.rungs[3].bytes <= (tmp_path / "stock.gguf").stat().st_size
    assert made.canary.passed and made.canary.by_llama_quantize
    assert [trial.name for trial in made.canary.trials] == ["Q3_K_M", "Q4_K_M"]


def test_the_card_says_how_to_reproduce_its_figures(made, folder, model, options, monkeypatch, capsys):
    card = (folder / "README.md").read_text(encoding="utf-8")
    front = yaml.safe_load(card.split("---\n")[1])
    assert front["license"] == "apache-2.0" and "base_model" not in front  # a folder's name is no id on the hub
    assert "private" not in card and "lighthouse" not in card
    shutil.copytree(model, folder / model.name)
    shutil.copy(options["text"], folder)
    monkeypatch.chdir(folder)
    assert main([*shlex.split(re.search(r"^lamq (eval .*)", card, re.M)[1]), "--json"]) == 0
    for file in json.loads(capsys.readouterr().out)["files"]:
        shown = re.search(rf"{re.escape(file['path'])}.* (\S+) ±", card)[1]
        assert float(shown) == pytest.approx(file["kl"], rel=0.005)
    assert "--rungs Q3_K_M IQ4_XS Q4_K_L Q8_0 --calibration ./fit.txt --effort fast" in card


def test_a_fine_tune_takes_the_verdict_and_can_be_split(made, options, tmp_path, monkeypatch, capsys):
    tuned, words = save_model(tmp_path / "tuned", seed=1, **SHAPES), [f"--{k}={v}" for k, v in options.items()]
    command = ["ladder", str(tuned), "-o", str(tmp_path / "files"), "--rungs", "Q3_K_M", *words]
    assert main([*command, "--split-size", "150KB"]) == 0
    assert "remembered" not in capsys.readouterr().out  # parts limit the plans, so that verdict is its own
    first, *others = sorted((tmp_path / "files").glob("*.gguf"))
    assert others and lookatmyquant.inspect(first).parts == list(map(str, (first, *others)))
    monkeypatch.setattr(canary, "judged", None)
    assert main([*command, "--split-size", "1GB"]) == 0
    assert "remembered from an earlier run" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "files").glob("*.gguf")] == ["tuned-Q3_K_M.gguf"]


@pytest.mark.parametrize("installed", [True, False])
def test_a_bad_plan_loses_and_its_verdict_is_its_own(installed, made, model, options, tmp_path, request):
    if not installed:
        request.getfixturevalue("no_llama_cpp")
    profile = lookatmyquant.measure(model, calibration=options["calibration"], effort="fast")
    menus = {
        name: tuple(option.model_copy(update={"damage": 1 / (option.damage + 1e-6)}) for option in menu)
        for name, menu in profile.options.items()
    }
    profile.model_copy(update={"options": menus}).save(bad := tmp_path / "profile.json")
    found = lookatmyquant.ladder(model, tmp_path / "bad", rungs="Q3_K_M,Q4_K_L", profile=bad, **options)
    assert not found.canary.passed and not found.canary.remembered and found.canary.by_llama_quantize == installed
    assert "llama.cpp has none" in found.left_out["Q4_K_L"]
    stock = stock_types(profile.layout, "Q3_K_M")
    assert all(kind == stock[name] for name, (kind, _) in types_in(tmp_path / "bad/My-model-Q3_K_M.gguf").items())
    card = (tmp_path / "bad/README.md").read_text(encoding="utf-8")
    assert "have llama.cpp's stock layout" in card and ("built by our encoder" in card) != installed
    if installed:
        profile.save(bad)
        found = lookatmyquant.ladder(model, tmp_path / "bad", rungs="Q3_K_M", profile=bad, **options)
        assert found.canary.passed and not found.canary.remembered


def test_a_stopped_ladder_carries_on_to_the_same_files(model, options, tmp_path, no_llama_cpp, monkeypatch):
    def run(name):
        monkeypatch.setenv("LAMQ_CACHE", str(tmp_path / f"{name}-cache"))
        return lookatmyquant.ladder(model, tmp_path / name, rungs="Q3_K_M", **options | {"effort": "default"})

    def finish(self, step, drop=()):
        if step in stops:
            stops.remove(step)
            raise KeyboardInterrupt
        finished[step] += step.startswith(("step", "wanted")) or "tuned" in step
        real(self, step, drop)

    monkeypatch.setattr(canary, "USUAL", ())
    run("straight")
    real, stops, finished = Journal.finish, ["step0", "file1-tuned0"], Counter()
    monkeypatch.setattr(Journal, "finish", finish)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            run("stopped")
        assert not (tmp_path / "stopped").exists()
    (left := tmp_path / f"stopped/.lamq.{_machine()}-999999999-0123abcd.partial").mkdir(parents=True)  # by a kill
    (left / "My-model-Q3_K_M.gguf").write_bytes(b"GGUF")
    run("stopped")
    assert max(finished.values()) == 1 and contents(tmp_path / "stopped") == contents(tmp_path / "straight")
    assert not list(tmp_path.glob("stopped-cache/work/*/*"))


def test_widths_leave_rungs_out_and_a_failing_llama_quantize_is_announced(options, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise InputError("llama-quantize could not make it.")

    narrow = save_model(tmp_path / "narrow", **SHAPES | {"hidden_size": 192})
    monkeypatch.setattr(canary, "has_quantizer", lambda _: True)
    monkeypatch.setattr(canary, "llama_quantize", fail)
    monkeypatch.setattr(canary, "remember", None)  # the next run should try the program again
    with progress.shown():
        found = lookatmyquant.ladder(narrow, tmp_path / "files", rungs=["Q4_K_M", "IQ4_NL"], **options)
    assert [rung.name for rung in found.rungs] == ["IQ4_NL"] and "blocks of 256" in found.left_out["Q4_K_M"]
    assert "blocks of 256" in (tmp_path / "files/README.md").read_text(encoding="utf-8")
    assert "built by our encoder instead" in capsys.readouterr().err and not found.canary.by_llama_quantize
    with pytest.raises(InputError, match=r"None of the rungs.*blocks of 256"):
        lookatmyquant.ladder(narrow, tmp_path / "none", rungs="Q2_K")


def test_a_rung_that_is_no_closer_than_a_smaller_one_is_left_out(made):
    first, second, third, *_ = made.rungs
    level, twin = second.model_copy(update={"kl": first.kl}), third.model_copy(update={"name": "twin", "kl": 0.0})
    kept, reasons = job.descending([third, twin, level, first])
    assert kept == [first, twin] and reasons.keys() == {second.name, third.name} and first.name in reasons[second.name]


@pytest.mark.parametrize("name", ["README.md", "curve.png", "My-model-Q8_0.gguf", "My-model-Q8_0-00001-of-00002.gguf"])
def test_the_users_files_are_not_replaced(name, folder, model, monkeypatch):
    with (folder / name).open("ab") as file:
        file.write(b"mine")
    before = contents(folder)
    monkeypatch.setattr(Stored, "read", None)
    with pytest.raises(InputError, match=f"{name} would be replaced"):
        lookatmyquant.ladder(model, folder, rungs="Q8_0")
    assert contents(folder) == before


def test_disk_is_checked_for_all_rungs_before_any_weight_is_read(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=4 * (model / "model.safetensors").stat().st_size)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(job, "text_of", None)
    monkeypatch.setattr(Stored, "read", None)
    with pytest.raises(InputError, match="on the disk"):
        lookatmyquant.ladder(model, tmp_path / "files", calibration="none", windows=2)
    assert not list(tmp_path.iterdir())


def test_mistyped_arguments_are_refused_before_torch_is_imported(tmp_path):
    cases = {
        "Did you mean Q4_K_M": "-o files --rungs Q4_KM",
        "--windows must be": "-o files --windows 1",
        "not a size": "-o files --split-size big",
        "is a file's name": "-o a.gguf",
        "Cannot make the folder": "-o no/such",
        "own folder": "-o model",
    }
    program = (
        "import sys; from lookatmyquant.cli import main\n"
        "assert all(main(['ladder', 'model', *case.split()]) == 2 for case in sys.argv[1:])\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *cases.values()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(message in line for message, line in zip(cases, done.stderr.splitlines(), strict=True))
    assert not list(tmp_path.iterdir())


def test_on_a_pretend_gpu_a_prior_plans_the_ladder(model, options, tmp_path, no_llama_cpp, monkeypatch):
    monkeypatch.setattr(canary, "USUAL", ())
    with PretendGpu().install(monkeypatch) as gpu:
        found = lookatmyquant.ladder(model, tmp_path / "files", rungs="Q4_K_M", prior=True, device="mps", **options)
    assert gpu.products[True] and found.rungs[0].kl < 0.1
    assert " --prior " in (tmp_path / "files/README.md").read_text(encoding="utf-8")
