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


@pytest.fixture
def little_text(tmp_path_factory, monkeypatch):
    """`--effort fast` on a sixth of its text, with a cache of its own."""
    from lookatmyquant.effort import SETTINGS, Effort

    few = replace(SETTINGS[Effort.fast], window=64, fit_windows=16, check_windows=6, sample_rows=32, tries=8)
    monkeypatch.setitem(SETTINGS, Effort.fast, few)
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path_factory.mktemp("cache")))
