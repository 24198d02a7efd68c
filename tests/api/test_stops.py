"""Every verb on a full disk, interrupted, with its streams closed, and given the wrong file."""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant import InputError, progress
from lookatmyquant.api.inspecting import MENU_NAMES
from lookatmyquant.cli import main
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.estimating.needs import Needs
from lookatmyquant.grammar.encode import encode
from lookatmyquant.machine.journal import Journal
from lookatmyquant.planning.menus import NATIVE_MENU

SMALL = {"hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
FEW = replace(SETTINGS[Effort.fast], window=32, fit_windows=8, check_windows=4, sample_rows=16, tries=4)
CALIBRATED = "--calibration ../text.txt --effort fast"
COMMANDS = [
    f"compile ../model --bpw 9 {CALIBRATED} --split-size 60KB -o a.gguf",
    "build ../plan.json -o a.gguf",
    f"ladder ../model --rungs Q8_0 {CALIBRATED} --text ../text.txt --windows 2 -o .",
    "convert ../model -o a.gguf",
    "run ../model --program rtn(4,32) -o a.lamq",
    f"measure ../model {CALIBRATED} -o a.json",
    f"measure ../model {CALIBRATED} --imatrix a.gguf",
    "plan ../profile.json --bpw 9 -o a.json",
    "eval ../model ../model.lamq --text ../text.txt",
    "generate ../model.lamq --prompt a",
    "chat ../model.lamq",
    "report ../plan.json -o a.html",
    f"bench --llama-bench {sys.executable} -o a.toml",
    "prior ../profile.json -o a.json",
]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    (text := folder / "text.txt").write_text(TEXT * 3, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, Effort.fast, FEW)
        patch.setattr("lookatmyquant.planning.layout.GGUF_MENU", ("Q4_0", "Q8_0", "F32"))
        model = save_model(folder / "model", max_position_embeddings=128, **SMALL)
        profile = lookatmyquant.measure(model, folder / "profile.json", calibration=text, effort="fast")
        lookatmyquant.plan(profile, folder / "plan.json", bpw=9)
        lookatmyquant.run(model, folder / "model.lamq", program="rtn(4, 32)")
        yield folder


@pytest.fixture(autouse=True)
def here(given, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := Path(tempfile.mkdtemp(dir=given)))
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("command", "room"),
    [(command, 0) for command in COMMANDS] + [(command, 30_000) for command in COMMANDS[:5]],  # for the tokenizer
    ids=lambda value: str(value).split()[0],
)
def test_a_full_disk_is_explained_and_costs_no_file(command, room, here, tmp_path, capsys, monkeypatch):
    resource = pytest.importorskip("resource")
    import matplotlib.font_manager  # noqa: F401 (it would spoil its own cache)

    for suffix in ("gguf", "json", "lamq", "html", "toml"):
        Path(f"a.{suffix}").write_text("old")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a .pyc file that is cut short
    before, limits = files(here), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = main(command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    last = capsys.readouterr().err.splitlines()[-1]
    assert status == 2 and "File too large" in last and ("space" in last or "room" in last)
    assert files(here) == before and not list(tmp_path.rglob(".*partial*"))


def swallowing():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)


def converting():
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        raise ImportError("as an extension module does") from None


def finalising():
    type("Doomed", (), {"__del__": lambda _: signal.raise_signal(signal.SIGTERM)})()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("library", [swallowing, converting, finalising])
def test_a_stop_ends_the_command_whatever_a_library_does_with_it(library, capsys, monkeypatch):
    def verb(**_):
        try:
            library()
            for _ in range(3000):
                time.sleep(0.01)
        finally:
            signal.raise_signal(signal.SIGTERM)
            Path("tidied").touch()

    monkeypatch.setattr(lookatmyquant, "inspect", verb)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray may have taken it in an earlier test
    assert main(["inspect", "a.gguf"]) == 130 and Path("tidied").exists()
    assert (
        capsys.readouterr().err.startswith("lamq: interrupted") and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )


def test_a_stop_during_imports_shows_no_traceback():
    program = """
import signal, sys
from lookatmyquant.cli import main
sys.addaudithook(lambda event, about: event == "import" and about[0] == "pydantic" and signal.raise_signal(15))
sys.exit(main(["inspect", "a.gguf"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 130 and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("command", ["--help", "plan ../profile.json --prior --bpw 9 -o a.json"])
def test_work_goes_on_when_nobody_reads_its_progress(command):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "lookatmyquant", *command.split()], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and Path("a.json").exists() == ("plan" in command)


def test_a_chat_that_ends_in_an_error_still_gives_its_replies(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n" + "many words " * 200))
    assert main(["chat", "../model.lamq", "--max-tokens", "2", "--json"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out) == lookatmyquant.chat("../model.lamq", "Hello", max_tokens=2).model_dump()
    assert "fills the context" in err


@pytest.mark.parametrize(
    "name", ["config.json", "Tokenizer.JSON", "README.md", "chat_template.jinja", "chat_template.json"]
)
def test_no_verb_writes_over_a_models_own_files(name, given):
    before, output = files(given / "model"), f"../model/{name}"
    for verb in (
        lambda: lookatmyquant.measure("../model", output),
        lambda: lookatmyquant.plan("../profile.json", output, bpw=9),
        lambda: lookatmyquant.plan("../profile.json", overrides=output, bpw=9),
        lambda: lookatmyquant.prior("../profile.json", output),
    ):
        with pytest.raises(InputError, match="Choose another output path"):
            verb()
    assert files(given / "model") == before
    lookatmyquant.plan("../profile.json", name, bpw=9)  # anywhere else, it is only a name


def test_two_outputs_cannot_differ_only_in_letter_case():
    with pytest.raises(InputError, match="would both be"):
        lookatmyquant.plan("../profile.json", "a.json", overrides="A.JSON", bpw=9)


def test_a_plan_for_other_shapes_is_refused_before_any_weight_is_read(tiny_model, monkeypatch):
    monkeypatch.setattr("lookatmyquant.model.stored.Stored.read", None)
    with pytest.raises(InputError, match="not the model that this plan was measured on"):
        lookatmyquant.build("../plan.json", "a.gguf", model=tiny_model)


def test_one_shortage_of_memory_does_not_choose_the_text_for_good_and_a_damaged_cache_is_made_again(tmp_path, caplog):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookatmyquant.text.writing.PROGRAM_BYTES", 10**15)
        assert lookatmyquant.measure("../model", effort="fast").calibration.origin == "built in"
    assert "Using the built-in text" in caplog.text  # though no progress is shown
    profile = lookatmyquant.measure("../model", effort="fast")
    assert profile.calibration.origin == "written by the model"
    for path in tmp_path.glob("cache/measured/*"):
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert lookatmyquant.measure("../model", effort="fast") == profile


def test_the_disk_estimate_covers_measuring_by_passes(tmp_path, monkeypatch):
    estimates, used, real = [], [], Journal.put

    def put(*arguments):
        real(*arguments)
        used.append(sum(path.stat().st_size for path in tmp_path.glob("cache/work/*/*")))

    monkeypatch.setattr(Needs, "announce", lambda self: estimates.append(self.work))
    monkeypatch.setattr(Journal, "put", put)
    lookatmyquant.measure("../model", method="probe", calibration="../text.txt", effort="fast")
    assert max(used) < estimates[0] < 4 * max(used)


def test_inspect_knows_each_native_type_as_the_grammar_spells_it():
    stored = {str(encode(kind, torch.randn(32, 32), None, 1).nodes[0].type): kind for kind in NATIVE_MENU}
    assert stored == MENU_NAMES


def test_a_name_in_a_message_cannot_drive_the_terminal(capsys):
    with progress.shown():
        progress.say("\x1b[2J")
    assert capsys.readouterr().err == "\\x1b[2J\n"


def test_a_verb_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(lookatmyquant.plan)) is lookatmyquant.plan
