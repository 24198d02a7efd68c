import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain more from two test processes than from two threads


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAMQ_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory) -> Path:
    """The folder of a seeded two-layer Llama with a tokenizer. Copy it before changing it."""
    from support.tiny import save_model  # here, so that tests with no model do not wait for transformers

    return save_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def llama_cpp() -> Callable[..., str]:
    """`llama_cpp("llama-quantize", a, b, "Q4_0")` runs the program and gives its standard output, then its log."""

    def run(program: str, *arguments: object) -> str:
        found = shutil.which(program)
        if found is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not on PATH: install llama.cpp")
        command = [found, *map(str, arguments)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", timeout=600
        )
        assert done.returncode == 0, f"{command} failed:\n{done.stderr[-3000:]}"
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def tiny_profile(tiny_model):
    import lookatmyquant

    return lookatmyquant.measure(tiny_model, effort="fast")


@pytest.fixture(scope="session")
def little_profile(tiny_model, tmp_path_factory):
    """Like `tiny_profile` on a quarter as much text, so that its plans are quick to build."""
    from support.tiny import TEXT

    import lookatmyquant

    (text := tmp_path_factory.mktemp("text") / "little.txt").write_text(TEXT * 3, encoding="utf-8")
    return lookatmyquant.measure(tiny_model, calibration=text, effort="fast")


@pytest.fixture
def said(capsys) -> Iterator[Callable[[], str]]:
    """`said()` is what the user has been told since the last call."""
    from lookatmyquant import progress

    with progress.shown():
        yield lambda: capsys.readouterr().err


@pytest.fixture
def little_text(tmp_path_factory, monkeypatch):
    """`--effort fast` on a sixth of its text, with a cache of its own."""
    from lookatmyquant.effort import SETTINGS, Effort

    few = replace(SETTINGS[Effort.fast], window=64, fit_windows=16, check_windows=6, sample_rows=32, tries=8)
    monkeypatch.setitem(SETTINGS, Effort.fast, few)
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def few_tokens(tmp_path_factory, monkeypatch):
    """The fast and default efforts on 896 tokens, with a cache of its own. For tests that need no close file."""
    from lookatmyquant.effort import SETTINGS, Effort

    few = {"window": 64, "fit_windows": 10, "check_windows": 4, "extra_windows": 0, "sample_rows": 16, "tries": 8}
    for effort in Effort.fast, Effort.default:
        monkeypatch.setitem(SETTINGS, effort, replace(SETTINGS[effort], **few))
    monkeypatch.setattr("lookatmyquant.model.stack.BATCH_TOKENS", 320)  # building compares two batches' drifts
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def no_tiny_types(tmp_path_factory, monkeypatch):
    """A menu without the six smallest IQ types, with a cache of its own. They are the slowest to measure."""
    from lookatmyquant.planning import layout

    menu = tuple(name for name in layout.GGUF_MENU if not name.startswith(("IQ1", "IQ2", "IQ3_XXS")))
    monkeypatch.setattr(layout, "GGUF_MENU", menu)
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path_factory.mktemp("cache")))
