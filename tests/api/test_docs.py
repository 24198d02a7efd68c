"""The manual's examples, run in each page's order on a tiny model, and its links."""

import io
import re
import shlex
from dataclasses import replace
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant.cli import main
from lookatmyquant.cli.parser import make_parser
from lookatmyquant.effort import SETTINGS
from lookatmyquant.grammar.word import WORDS

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

MODELS = r"\b(MODEL|FINE-TUNE|HuggingFaceTB/[\w.-]+)"
TEXTS = r"TRAIN|.*\.(txt|raw)"
SMALLER = {"--size": "400KB", "--split-size": "150KB", "--windows": "2", "--context": "64", "-c": "64", "--chunks": "2"}
SHORTER = {"ladder": "--rungs Q4_K_M --windows 2", "generate": "--max-tokens 4", "chat": "--max-tokens 4"}

ONLY_PARSED = r"^lamq bench |owner/repo| --tasks "  # minutes on an idle machine, and the hub
NOT_RUN = r"pip install |uv tool install |python start\.py pytest$"  # .ci/run does the last, which installs


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    return [(token.info, token.content) for token in tokens(page) if token.info in ("sh", "python", "toml")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "tiny"
    return save_model(folder, num_hidden_layers=1, intermediate_size=256, max_position_embeddings=128)


@pytest.fixture
def _quick(model, few_tokens, no_tiny_types, tmp_path, monkeypatch):
    for effort, few in SETTINGS.items():
        monkeypatch.setitem(SETTINGS, effort, replace(few, window=16, tuning_windows=min(4, few.tuning_windows)))
    monkeypatch.setattr("lookatmyquant.model.stack.BATCH_TOKENS", 80)
    monkeypatch.setenv("LAMQ_CACHE", str(model.with_name("cache")))  # one for all pages
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    monkeypatch.chdir(tmp_path)
    yield
    WORDS.pop("mine", None)  # the method that the grammar's page defines


def run(words, llama_cpp):
    if words[:2] == ["python", "start.py"] and words[2] == "lamq":
        words = words[2:]
    if re.match(NOT_RUN, line := shlex.join(words)):
        return
    if words[1] == "convert_hf_to_gguf.py":  # llama.cpp's builds come without it
        lookatmyquant.convert(words[2], words[-1])
    elif words[0] == "python":  # a benchmark, which takes minutes
        script, flags = (ROOT / words[1]).read_text(encoding="utf-8"), words[2:]
        if flags[:1] == ["lamq"]:
            make_parser().parse_args(flags[1:])
        else:
            assert not [flag for flag in flags if flag.startswith("--") and f'"{flag}"' not in script], line
    elif re.search(ONLY_PARSED, line):
        make_parser().parse_args(words[1:])
    else:
        for word in words:
            if re.fullmatch(TEXTS, word) and not Path(word).exists():
                Path(word).write_text(TEXT * 2, encoding="utf-8")
        program, *rest = (SMALLER.get(flag, word) for flag, word in zip(["", *words], words, strict=False))
        if program == "lamq":
            assert main([*rest, *SHORTER.get(rest[0], "").split()]) == 0, line
        else:
            llama_cpp(program, *rest)


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, model, llama_cpp):
    names = {}
    for language, text in examples(page):
        text = re.sub(MODELS, model.as_posix(), text)
        if language == "python":
            exec(text, names)
        elif language == "toml":
            Path("target.toml").write_text(text, encoding="utf-8")
        else:
            for line in text.replace("\\\n", "").splitlines():
                run(shlex.split(line, comments=True), llama_cpp)


def anchors(page):
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = (child for token in tokens(page) for child in token.children or [])
    targets = (
        urlsplit(unquote(target)) for child in inline if (target := child.attrs.get("href") or child.attrs.get("src"))
    )
    return [((page.parent / x.path).resolve() if x.path else page, x.fragment) for x in targets if not x.scheme]


def test_every_link_resolves():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_every_page_and_the_source_names_no_other():
    named = {name for path in ROOT.glob("src/**/*.py") for name in re.findall(r"docs/\S+\.md", path.read_text("utf-8"))}
    assert {ROOT / name for name in named} <= set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}
