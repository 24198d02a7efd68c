from pathlib import Path

import pytest

from lookatmyquant.errors import InputError
from lookatmyquant.grammar import methods
from lookatmyquant.grammar.text import parse
from lookatmyquant.grammar.word import WORDS

METHODS = [name for name, definition in WORDS.items() if definition.kind == "method"]
PAGE = (Path(__file__).parents[2] / "docs/grammar.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", METHODS)
def test_a_method_and_its_words_round_trip(name):
    program = parse(f"{name}(rank=4)" if "svd" in name else name)
    assert parse(str(program)) == program
    assert parse(str(program.value)).steps == program.steps


def test_text_as_people_write_it():
    wanted = methods.gptq(3, None, True) >> methods.mxfp4()
    assert parse("\ufeff  GPTQ(3, group=none,\r\n act_order=true)  # first\r\n\r\n>> mxfp4\r\n") == wanted
    assert parse("q4_k") == parse("Q4_K()")


@pytest.mark.parametrize(
    ("text", "message", "pointed"),
    [
        ("split(32) >> gtpq(bits=4)", "Did you mean gptq", "gtpq"),
        ("on('é', restrict(integer(4)))", "Did you mean integers", "integer("),
        ("clip >>\n rtn(bit=4)", "Did you mean bits", "rtn"),
        ("scale('rnage')", "Did you mean range", "scale"),
        ("rotate('in', 'principle')", "such as hadamard.*Did you mean principal", "rotate"),
        ("restrict(ggml('q4k'))", "Did you mean Q4_K", "ggml"),
        ("rtn(bits=0)", "greater than or equal to 1", "rtn"),
        ("rtn(bits=True)", "valid integer", "rtn"),
        ("rtn(group=-1)", "group=-1", "rtn"),
        ("wanda(1e999)", "finite", "wanda"),
        ("wanda(1.0)", "less than 1", "wanda"),
        ("wanda(pattern='4:2')", "n:m", "wanda"),
        ("wanda(0.3, '2:4')", "only one", "wanda"),
        ("qtip(bits=7)", "1 to 4 bits", "qtip"),
        ("svd", "missing a required argument", "svd"),
        ("rtn(4, 32, 1)", "too many", "rtn"),
        ("rtn(bits=4, bits=3)", "twice", "rtn"),
        ("clip >> integers(4)", "is a type", "integers"),
        ("restrict(rtn)", "such as integers", "restrict"),
        ("search(vary(clip, 'limit', 1, 2, 3))", "limit=1.5", "vary"),
        ("search(vary(clip, 'limt', 1, 0.5, 3))", "Did you mean limit", "vary"),
        ("__import__('os').getcwd()", "only words", "__import__"),
        ("rtn(bits=2 + 2)", "only words", "2 + 2"),
        ("rtn(bits=" + "9" * 3000 + ")", "ordinary size", "999"),
        ("rtn(4) $ clip", "cannot be read", "$"),
    ],
)
def test_a_mistake_is_pointed_at(text, message, pointed):
    with pytest.raises(InputError, match=message) as caught:
        parse(text)
    *_, line, caret = str(caught.value).splitlines()
    assert line[caret.index("^") :].startswith(pointed)


@pytest.mark.parametrize(
    "text",
    [
        *("", "# nothing", None, "4", "rtn(", "rtn) >> (clip", "rtn\0", "\ud800", "rtn(**rtn)", "rtn, rtn", "hadamard"),
        *("clip >> " * 2000 + "rtn", "svd(1)>>" * 1000 + "rtn", "sweep(" * 30 + "rtn" + ")" * 30),
        *("(" * 4000 + ")" * 4000, "-" * 9000 + "1"),
    ],
    ids=lambda text: ascii(text)[:20],
)
def test_what_is_not_a_program_is_refused(text):
    with pytest.raises(InputError):
        parse(text)


def test_the_page_lists_every_word():
    assert not [name for name in WORDS if name.islower() and f"`{name}" not in PAGE]
