"""Options as people type them."""

import pytest

from lookatmyquant.api.candidates import as_places
from lookatmyquant.api.devices import or_on_the_cpu
from lookatmyquant.cli.parser import make_parser
from lookatmyquant.errors import SmallGpuError
from lookatmyquant.planning.stored import VERSION


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--size 8 GB p", {"size": "8GB"}),
        ("p --size=7.5 gib --split-size 2 GB", {"size": "7.5gib", "split_size": "2GB"}),
        ("p --vram 24 GiB+12 GiB --context 32k", {"vram": "24GiB+12GiB", "context": 32768}),
        ("p --fit --context 32,000", {"fit": True, "context": 32000}),
        ("--size 8GB gb", {"size": "8GB", "profile": "gb"}),
        ("--bpw 4 gb", {"bpw": 4, "profile": "gb"}),
    ],
)
def test_units_and_contexts(typed, expected):
    assert vars(make_parser().parse_args(["plan", *typed.split()])) == {"verb": "plan", "profile": "p"} | expected


@pytest.mark.parametrize("context", ["32.768", "1,5k", "32kb"])
def test_an_unclear_context_is_refused(context, capsys):
    with pytest.raises(SystemExit, match="2"):
        make_parser().parse_args(["plan", "p", "--fit", "--context", context])
    assert "such as 32768 or 32k" in capsys.readouterr().err


def test_the_version_needs_no_verb(capsys):
    with pytest.raises(SystemExit, match="0"):
        make_parser().parse_args(["--version"])
    assert capsys.readouterr().out == f"lamq {VERSION}\n"


def test_iterators_last_as_long_as_they_are_needed(tmp_path):
    def verb(files, pin, device="auto"):
        found = [*files, *pin]
        if device == "auto":
            raise SmallGpuError("too small")
        return found

    assert or_on_the_cpu(verb)(iter("a"), pin=iter("b")) == ["a", "b"]
    (tmp_path / "a.gguf").touch()
    assert as_places(tmp_path.glob("*.gguf")) == [tmp_path / "a.gguf"]
