import math
import re
import shlex

import pytest
import yaml
from markdown_it import MarkdownIt

from lookatmyquant.formats.inspection import Total
from lookatmyquant.reporting.card import Card, picks
from lookatmyquant.reporting.curve import Point, kl_at
from lookatmyquant.reporting.ladder import Rung, StockFile, Trial, Verdict

GIB = 2**30
ODD = "a_b _c_ *d* [e](f) <b>g</b> `h` | $i$ {{ j }} &amp; www.k.org :smile: 'l\" \\\n---\n```\n# m\x1b"


def rung(name, size, kl):
    score = {"windows": 4, "kl_error": kl / 20, "kl_99": 1, "perplexity": 9, "original_perplexity": 8, "top1": 0.9}
    types = {"Q4_K": Total(tensors=1, weights=size, bytes=size, bits_per_weight=8)}
    stored = {"bytes": size, "bits_per_weight": 8, "types": types, "named_share": 1}
    memory = {4096: size + GIB // 2, 32768: size + 4 * GIB}
    return Rung(name=name, files=[f"m-{name}.gguf"], kl=kl, memory=memory, **score, **stored)


def test_names_stay_text(tmp_path):
    trial = Trial(name="Q4_K_M", bytes=GIB, kl=0.1, stock_kl=0.2, error=0.01, lost=False)
    stock = [StockFile(name="Q4_K_M", bytes=GIB, kl=0.2)]
    verdict = Verdict(passed=True, by_llama_quantize=True, windows=4, trials=[trial], stock=stock)
    fields, command = {"license": ODD, "language": ["en", "no"], "license_link": {"a": 1}}, ["lamq", ODD]
    rungs = [rung("Q4_K_M", GIB, 0.1)]
    Card(ODD, "abc", fields, rungs, {"Q2_K": ODD}, verdict, [ODD], command, command).write(tmp_path)
    front, body = re.fullmatch(r"---\n(.*?)\n---\n(.*)", (tmp_path / "README.md").read_text("utf-8"), re.S).groups()
    spelled = ODD.replace("\n", "\\n").replace("\x1b", "\\x1b")
    assert yaml.safe_load(front) == {
        **{"license": ODD, "language": ["en", "no"], "base_model": spelled, "base_model_relation": "quantized"},
        "tags": ["gguf", "llama.cpp", "lookatmyquant"],
    }
    blocks = MarkdownIt().enable("table").parse(body)
    texts = [part.content for block in blocks for part in block.children or () if part.type == "text"]
    assert sum(spelled in text for text in texts) == 4  # the title, the model, the reason and the scoring text
    assert [shlex.split(block.content) for block in blocks if block.type == "fence"] == [["lamq", spelled]] * 2
    assert sum(block.type == "table_open" for block in blocks) == 5
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_each_memory_gets_the_largest_file_that_fits_with_its_cache():
    found = picks([rung("Q2_K", 2 * GIB, 0.3), rung("Q4_K_M", 4 * GIB, 0.1), rung("Q8_0", 8 * GIB, 0.01)])
    assert found == {
        **{4: ["Q2_K", None], 6: ["Q4_K_M", None], 8: ["Q4_K_M", "Q2_K"]},
        **{12: ["Q8_0", "Q4_K_M"], 16: ["Q8_0", "Q8_0"]},
    }


def test_the_curve_is_straight_in_log_kl_and_passes_over_beaten_files():
    points = [Point(3000, 0.01), Point(1000, 1.0), Point(2000, 1.5)]
    assert [kl_at(points, size) for size in (995, 2000, 2990)] == pytest.approx([1, 0.1, 0.01])
    assert math.isnan(kl_at(points, 900)) and math.isnan(kl_at(points, 3001))
