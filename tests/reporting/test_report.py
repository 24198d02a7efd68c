"""`lamq report`, on made-up profiles. Drawing a page takes a second, so most tests stop at its figures."""

import html
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from planning.conftest import llama_layout, random_profile

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.planning import Layout, Tensor, stock_bytes, stock_types
from lookatmyquant.planning.caches import Cache
from lookatmyquant.planning.layout import Coding
from lookatmyquant.reporting.comparison import best_by_size, bits, compare, uniform
from lookatmyquant.reporting.kinds import by_kind, parts, sensitivity, spending
from lookatmyquant.reporting.trades import totals, trades

ODD = '</script><img src=x>$\\a{"&模'  # markup, matplotlib's maths, and a letter that its fonts lack
DRIVER = """<script>
const $ = (id) => document.getElementById(id), seen = {};
const look = () => ({
  step: $("step").valueAsNumber, size: $("step-size").textContent, kl: $("step-kl").textContent,
  change: $("change").textContent, mark: $("here").getBoundingClientRect().x, button: $("play").textContent,
  titles: [...document.querySelectorAll(".map i")].map((cell) => cell.title),
  colours: [...document.querySelectorAll(".map i")].map((cell) => getComputedStyle(cell).backgroundColor),
});
document.documentElement.style.width = "360px";
seen.opened = look();
for (const step of [0, 1]) {
  $("step").value = step;
  $("step").dispatchEvent(new Event("input"));
  seen[step] = look();
}
$("play").click();
seen.playing = look();
document.querySelector("details").open = true;
setTimeout(() => {
  Object.assign(seen, {
    played: look(), title: document.querySelector("h1").textContent, images: document.images.length,
    labels: [...document.querySelectorAll("svg text")].map((text) => text.textContent),
    width: document.body.scrollWidth, requests: performance.getEntriesByType("resource").length,
  });
  document.body.textContent = JSON.stringify(seen);
  console.log("driven");
}, 20000);
</script>"""


@pytest.fixture(scope="module")
def gguf():
    return random_profile(llama_layout(layers=3, width=256, hidden=768, vocabulary=1024, groups=4))


@pytest.fixture(scope="module")
def native():
    """Two layers with four experts each, and a third for drafting that no plan changes."""
    table = "model.embed_tokens.weight"
    ours = [
        Tensor(name=f"{table}#{i}", sources=(table,), shape=(rows, 256), native=Coding(parts=1, table=True))
        for i, rows in enumerate([256, 256, 512])
    ]
    theirs = [Tensor(name="token_embd.weight", sources=(table,), shape=(1024, 256))]
    for layer in range(2):
        odd, experts = f"model.layers.{layer}.{ODD}.weight", f"model.layers.{layer}.mlp.experts.gate_up_proj"
        ours.append(Tensor(name=odd, sources=(odd,), shape=(256, 256), native=Coding(parts=1)))
        ours += [
            Tensor(name=f"{experts}#{i}", sources=(experts,), shape=(2, 128, 256), native=Coding(parts=2))
            for i in range(2)
        ]
        theirs.append(Tensor(name=f"blk.{layer}.attn_q.weight", sources=(odd,), shape=(256, 256)))
        theirs += [
            Tensor(name=f"blk.{layer}.ffn_{half}_exps.weight", sources=(experts,), shape=(4, 64, 256))
            for half in ("gate", "up")
        ]
    draft = Tensor(name="blk.2.attn_q.weight", sources=(f"mtp.layers.0.{ODD}.weight",), shape=(256, 256), fixed="Q8_0")
    common = {"header_bytes": 4096, "parameters": sum(t.weights for t in ours), "layers": 2, "query_groups": 1}
    caches = [Cache(side=s, layers=(n,), heads=1, width=8, window=None) for n in range(2) for s in ("keys", "values")]
    layout = Layout(
        **common, tensors=ours, native=True, caches=caches, original=Layout(**common, tensors=[*theirs, draft])
    )
    damages = {
        cache.name: {kind: 10.0**-i * 4.0 ** -cache.bytes_as(kind) * (kind != "F16") for kind in cache.types(True)}
        for i, cache in enumerate(caches)
    }
    return random_profile(layout).model_copy(update={"caches": damages})


def compared(profile, **budget):
    return compare(lookatmyquant.plan(profile, **budget), profile)


def words(path):
    """What a reader sees."""
    page = re.sub(r"<(style|script).*?</\1>", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def in_chromium(page, folder):
    """What DRIVER saw, and all that the page wrote to the console, where refused requests and errors go too."""
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH: install it")
    (driven := folder / "driven.html").write_text(page.read_text(encoding="utf-8") + DRIVER, encoding="utf-8")
    offline = "--disable-background-networking --disable-component-update --no-first-run --no-proxy-server"
    flags = f"--headless --no-sandbox --disable-gpu {offline} --enable-logging=stderr --virtual-time-budget=30000"
    command = [program, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'own'}"]
    command += ["--window-size=500,800", "--dump-dom", driven.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=120, check=True)
    console = re.findall(r':CONSOLE[^"]*"(.*)", source', done.stderr)
    assert console == ["driven"]
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout, re.DOTALL)[1]))


def test_the_replay_runs_in_chromium_and_names_stay_text(native, tmp_path):
    named = native.model_copy(update={"model": native.model.model_copy(update={"name": ODD})})
    plan = lookatmyquant.plan(named, bpw=4, target="laptop")
    result = lookatmyquant.report(plan, page := tmp_path / "page.html")
    assert (result.bytes, result.predicted_kl) == (plan.bytes, pytest.approx(plan.predicted_kl))
    seen, start = in_chromium(page, tmp_path), compare(plan, native).start
    assert seen["title"] == ODD and seen["labels"].count(ODD) == 2
    assert not seen["images"] and not seen["requests"] and seen["width"] <= 360
    first, second, last = seen["0"], seen["1"], seen["opened"]
    assert set(last["titles"]) == {f"{name}: {kind}" for name, kind in plan.pieces.items()}
    assert set(first["titles"]) == {f"{name}: {kind}" for name, kind in start.types.items()}
    assert sum(a != b for a, b in zip(first["colours"], second["colours"], strict=True)) == 1
    assert first["mark"] < second["mark"] < last["mark"] and "→" in second["change"]
    assert float(first["kl"]) == pytest.approx(start.damage, rel=0.01) and float(last["kl"]) < float(first["kl"])
    assert seen["playing"]["button"] == "Pause" and seen["played"] == last
    text = words(page)
    assert "starts from the uniform plan" in text and "Every KL on this page is predicted" in text
    assert "Mixed (this plan)" in text and "513–1,024" in text and "edited" not in text


def test_the_command_draws_a_large_edited_plan_without_torch_or_private_details(tmp_path):
    profile = random_profile(llama_layout(layers=80, width=96, hidden=160, groups=3))
    profile = profile.model_copy(update={"guessed": "the profile of /private/other"})
    document = json.loads(lookatmyquant.plan(profile, like="Q3_K_M").model_dump_json())
    document["pieces"]["token_embd.weight"] = " f32"
    document["model"] |= {"name": "/private/models/mine", "base": {"path": "/private/base.gguf", "fingerprint": "0"}}
    document["calibration"]["origin"] = "private.txt"
    (tmp_path / "plan.json").write_text(json.dumps(document), encoding="utf-8-sig")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True")  # a user's own settings do not reach the page
    command = [sys.executable, "-X", "importtime", "-m", "lookatmyquant", "report", "plan.json", "-o", "a.HTML"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "numba"}
    assert done.stdout.startswith("Wrote a.HTML") and "stock Q3_K_M" in done.stdout
    page, text = (tmp_path / "a.HTML").read_text(encoding="utf-8"), words(tmp_path / "a.HTML")
    assert "<h1>mine</h1>" in page and "private" not in page and document["calibration"]["fit"]["base64"] not in page
    assert set(re.findall(r"https?://([^/]*)", page)) == {"www.w3.org"}  # SVG's namespaces
    assert 'title="token_embd.weight: F32"' in page and page.count("data-piece=") == 561
    assert all(each in text for each in ("has been edited", "over its ceiling", "priced with our rounding"))
    assert "This plan is above the line" in text and "not measured on this model" in text


def test_without_calibration_or_any_change_the_page_claims_no_kl_and_no_replay(tmp_path):
    profile = random_profile(llama_layout(), calibrated=False)
    plan = lookatmyquant.plan(profile, like="F16", pin="*=F16")
    result = lookatmyquant.report(plan, page := tmp_path / "page.html")
    text = words(page)
    assert result.predicted_kl is None and "only rank the options" in text and "Damage against size" in text
    assert "Predicted KL Unknown" in text and text.lower().count("predicted kl") == 1
    assert "nothing to replay" in text and "<script" not in page.read_text(encoding="utf-8")


def test_bad_input_is_refused_and_replaces_nothing(gguf, tmp_path):
    (page := tmp_path / "page.html").write_text("earlier")
    plan, name = lookatmyquant.plan(gguf, bpw=5), "blk.0.attn_q.weight"
    fewer = gguf.model_copy(update={"options": gguf.options | {name: gguf.options[name][:1]}})
    many = [Tensor(name=f"kind{i}.weight", sources=(), shape=(32, 256)) for i in range(65)]
    wide = random_profile(gguf.layout.model_copy(update={"tensors": tuple(many)}))
    for given, message in [
        (Path(__file__).parents[1] / "planning/fixtures/plan-1.json", "`lamq plan PROFILE --like Q5_K_M -o PLAN`"),
        (plan.model_copy(update={"pieces": plan.pieces | {name: "Q9"}}), "not a type"),
        (plan.model_copy(update={"measured": fewer.packed()}), f"did not measure {name}"),
        (lookatmyquant.plan(wide, bpw=5), "this plan has 65"),
    ]:
        with pytest.raises(InputError, match=message):
            lookatmyquant.report(given, page)
    with pytest.raises(InputError, match=r"Name it plan\.html"):
        lookatmyquant.report(plan, tmp_path / "plan.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("budget", [{"like": "q4_k"}, {"like": "IQ2_M"}, {"bpw": 3.3}, {"max_kl": 0.001}])
def test_every_step_from_stock_is_a_real_layout_within_the_larger_size(gguf, budget):
    seen, layout = compared(gguf, **budget), gguf.layout
    assert seen.start is seen.stock and not seen.edited
    assert seen.stock.name == seen.plan.like or not any(
        abs(file.bytes - seen.ours.bytes) < abs(seen.stock.bytes - seen.ours.bytes) for file in seen.stocks
    )
    types, ordered = stock_types(layout, seen.stock.name), trades(seen)
    for trade, (size, damage) in zip([None, *ordered], totals(seen, ordered), strict=True):
        if trade:
            assert types[trade.name] == trade.before
            types[trade.name] = trade.after
        assert size == layout.file_bytes(types) <= max(seen.plan.bytes, stock_bytes(layout, seen.stock.name))
        assert damage == pytest.approx(sum(menu[types[name]] for name, menu in gguf.damages.items()))
    assert seen.plan.pieces.items() <= types.items() and damage == pytest.approx(seen.plan.predicted_kl)
    assert sum(row.change for row in spending(seen, by_kind(layout))) == seen.ours.bytes - seen.stock.bytes


def test_the_curve_is_that_of_trying_every_plan(gguf):
    layout = gguf.layout.model_copy(update={"tensors": gguf.layout.pieces[:3]})
    profile = random_profile(layout)
    plans = [
        (layout.fixed_bytes + sum(option.bytes for option in choice), sum(option.damage for option in choice))
        for choice in itertools.product(*profile.options.values())
    ]
    for size, damage in best_by_size(profile, 200_000).items():
        assert damage == pytest.approx(min(each for taken, each in plans if taken <= size), rel=0.02)


def test_sensitivity_is_damage_per_weight_against_the_mean(native):
    found, layout = sensitivity(native, by_kind(native.layout)), native.layout
    mean = sum(menu["LM4"] for menu in native.damages.values()) / layout.parameters
    experts = sum(native.damages[f"model.layers.1.mlp.experts.gate_up_proj#{i}"]["LM4"] for i in range(2))
    assert found.cells["mlp.experts.gate_up_proj", 1] == pytest.approx(experts / (4 * 128 * 256) / mean)
    assert list(found.kinds) == [ODD, "mlp.experts.gate_up_proj", "embed_tokens"]


@pytest.mark.parametrize("bpw", [2.4, 3.5, 5.9])
def test_the_uniform_plan_is_even_and_fills_its_size(native, bpw):
    layout, size = native.layout, 4096 + int(bpw * native.layout.parameters / 8)
    [file] = uniform(native, [size])
    assert {int(bits(piece, file.types[piece.name])) for piece in layout.pieces} <= {int(bpw), int(bpw) + 1}
    assert size - 256 * 256 // 8 < file.bytes == layout.file_bytes(file.types) <= size


def test_a_native_plan_is_set_against_the_stock_tensors_that_hold_the_same_weights(native):
    seen, kinds = (
        compared(native, like="Q4_0", pin={"*experts*#0": "LM8", "*experts*#1": "TR2"}),
        by_kind(native.layout),
    )
    assert (seen.stock.name, seen.start.name, seen.stocks) == ("Q4_0", "uniform", [])
    rows = spending(seen, kinds)
    assert [8 * row.theirs / row.weights for row in rows] == [4.5, 4.5, 6.5625]
    assert [row.weights for row in rows] == [2 * 256 * 256, 2 * 4 * 128 * 256, 1024 * 256]
    groups = parts(seen, kinds)["experts"]
    assert [(part.label, int(part.bits), part.type) for part in groups] == [("1–2", 8, "LM8"), ("3–4", 2, "TR2")]
    alone = native.model_copy(update={"layout": native.layout.model_copy(update={"original": None})})
    seen = compared(alone, bpw=4)
    assert seen.stock is None and sum(row.change for row in spending(seen, kinds)) == seen.ours.bytes - seen.start.bytes


def test_a_rewrite_keeps_its_stock_layouts_unless_it_pads():
    def rewritten(width):
        layout = llama_layout(width=width).with_extra(64).model_copy(update={"original": llama_layout(width=224)})
        return compared(random_profile(layout), like="Q5_K_M")

    same, padded = rewritten(224), rewritten(256)
    assert same.stock.bytes == padded.stock.bytes == stock_bytes(llama_layout(width=224), "Q5_K_M")
    assert same.start is same.stock and totals(same, trades(same))[-1][0] == same.plan.bytes
    assert math.isnan(padded.stock.damage) and not padded.stocks and padded.start.name == "uniform"


def test_a_recipe_with_types_off_our_menu_is_compared_in_bytes_only(gguf):
    seen = compared(gguf, like="TQ2_0")
    assert (seen.stock.name, seen.start.name) == ("TQ2_0", "uniform") and seen.stocks and seen.stock not in seen.stocks


def test_an_edited_cache_is_priced_as_it_stands(native):
    plan = lookatmyquant.plan(native, bpw=4)
    edited = plan.model_copy(update={"cache": {"cache.0.keys": "kv3"}})
    seen = compare(edited, native)
    assert seen.edited and seen.predicted_kl == pytest.approx(plan.predicted_kl + native.caches["cache.0.keys"]["KV3"])
    assert compare(edited, native.model_copy(update={"caches": {}})).cache_damage is None
