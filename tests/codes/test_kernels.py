import importlib
import sys
import tempfile

import pytest
import torch

from lookatmyquant import progress
from lookatmyquant.codes.threads import in_parallel

MAIN = """
from lookatmyquant.codes.kernels import kernel
from .middle import NUMBER

@kernel("counting")
def number():
    return NUMBER
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Imports a package afresh, as a new run would, with this constant two imports away from its kernel."""
    (package := tmp_path / "codes").mkdir()
    (package / "main.py").write_text(MAIN, encoding="utf-8")
    (package / "middle.py").write_text("from .far import NUMBER\n", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")

    def forget():
        for name in ("codes", "codes.main", "codes.middle", "codes.far"):
            sys.modules.pop(name, None)

    def run(number):
        (package / "far.py").write_text(f"NUMBER = {number}\n", encoding="utf-8")
        forget()
        importlib.invalidate_caches()
        with progress.shown():
            return importlib.import_module("codes.main").number()

    yield run
    forget()


def test_a_kernel_is_announced_once_and_again_when_what_it_imports_changes(installed, capsys):
    for number, announced in (1, True), (1, False), (2, True):
        assert installed(number) == number
        assert ("Compiling a kernel for counting" in capsys.readouterr().err) == announced


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_a_read_only_package_keeps_its_kernels_in_the_users_cache(installed, tmp_path, monkeypatch, capsys):
    (tmp_path / "codes/__pycache__").touch()  # stops even root from writing there
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert installed(1) == installed(1) == 1
    assert capsys.readouterr().err.count("Compiling") == 1 and list(tmp_path.glob("home/**/*.nbc"))


def test_with_nowhere_to_keep_a_kernel_it_runs_and_says_so(installed, monkeypatch, capsys):
    def refuse(**_):
        raise PermissionError

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # numba's test of a folder
    assert installed(1) == 1 and "set NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_every_thread_can_announce(monkeypatch, capsys):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with progress.shown():
        in_parallel(lambda start, _: progress.say(f"from {start}"), 2)
    assert sorted(capsys.readouterr().err.splitlines()) == ["from 0", "from 1"]
