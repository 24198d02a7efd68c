"""KL against size for one model: llama.cpp's stock recipes, our files of the same sizes, and anyone else's.

python benchmarks/compare.py MODEL FOLDER --calibration calibration.txt --text wiki.test.raw:16 mixed.txt:26
    [--recipes RECIPE...] [--public FILE...] [--their-encoder] [--label NAME] [-- options for lamq compile]

The stock files are made by llama-quantize, from an importance matrix of the whole calibration file. Ours never see that
file, unless it is passed on after `--`. Everything is scored by the code behind `lamq eval`, on the first N windows of
each TEXT:N. Every file and score is kept in FOLDER, so the same command carries on after a restart. Needs
llama-quantize on PATH.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

import lookatmyquant
from lookatmyquant import progress
from lookatmyquant.api.publishing.stock import llama_quantize
from lookatmyquant.files import replacing
from lookatmyquant.formats.read import read_weights
from lookatmyquant.machine.resources import open_machine
from lookatmyquant.model.source import open_source
from lookatmyquant.reporting.curve import Point, draw, kl_at
from lookatmyquant.score.kl import scoring, summary
from lookatmyquant.text.scoring import scoring_windows

RECIPES = ["IQ2_XXS", "IQ2_M", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"]
STOCK = "llama.cpp"


def lamq(path, *arguments):
    """`arguments` write `path`, which appears only once it is whole."""
    if not path.exists():
        subprocess.run(
            [sys.executable, "-m", "lookatmyquant", *map(str, arguments), path], check=True, stdout=sys.stderr
        )
    return path


def stock_file(path, original, imatrix, recipe, like=None):
    """With `like`, every tensor gets the type that it has in that file."""
    if not path.exists():
        types = {t.name: t.type for t in lookatmyquant.inspect(like).tensors if t.type != "F32"} if like else {}
        with replacing(path) as partial:
            llama_quantize(original, imatrix, recipe, partial, types)
    return path


def make_files(given, options):
    """By the name of the curve that each belongs to."""
    folder, model = given.folder, given.model
    original = lamq(folder / "original.gguf", "convert", model, "-o")
    imatrix = lamq(folder / "imatrix.gguf", "measure", model, "--calibration", given.calibration, "--imatrix")
    files = {STOCK: [], given.label: [], "public": given.public}
    for recipe in given.recipes:
        files[STOCK].append(stock_file(folder / f"stock-{recipe}.gguf", original, imatrix, recipe))
        ours = lamq(folder / f"{given.label}-{recipe}.gguf", "compile", model, "--like", recipe, *options, "-o")
        files[given.label].append(ours)
        if given.their_encoder:
            path = stock_file(ours.with_stem(f"{ours.stem}-types"), original, imatrix, "Q8_0", like=ours)
            files.setdefault("our types, llama.cpp's encoder", []).append(path)
    return {curve: paths for curve, paths in files.items() if paths}


@torch.no_grad()
def score_files(given, paths):
    """For each path, its KL on each text."""
    store = given.folder / "scores.json"
    scores = json.loads(store.read_text(encoding="utf-8")) if store.exists() else {}
    keys = {path: f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths}
    if missing := [path for path in paths if not scores.get(keys[path], {}).keys() >= set(given.text)]:
        source, named = open_source(given.model), {text: text.rpartition(":") for text in given.text}
        texts = {text: scoring_windows(Path(file), source.tokenizer, int(n)) for text, (file, _, n) in named.items()}
        with open_machine("auto", None, None) as machine, scoring(source, texts, machine) as scorer:
            for path in missing:
                results = scorer.compare(read_weights(path, source))
                scores.setdefault(keys[path], {}).update({text: summary(r).kl for text, r in results.items()})
                with replacing(store) as partial:
                    partial.write_text(json.dumps(scores, indent=1), encoding="utf-8")
    return {path: scores[keys[path]] for path in paths}


def report(given, files, scores):
    def points(curve, text):
        return [Point(path.stat().st_size, scores[path][text]) for path in files[curve]]

    names = [Path(text.rpartition(":")[0]).name for text in given.text]
    print("| File | Bytes |", *(f"KL, {name} | Gain |" for name in names), "\n|---|---|" + "---|---|" * len(names))
    for path, kl in scores.items():
        size = path.stat().st_size
        cells = (f"{kl[text]:.5f} | {kl_at(points(STOCK, text), size) / kl[text]:.2f} |" for text in given.text)
        print(f"| {path.name} | {size:,} |", *cells)
    titles = {text: f"{given.model}: {name}" for text, name in zip(given.text, names, strict=True)}
    panels = {title: {curve: points(curve, text) for curve in files} for text, title in titles.items()}
    draw(given.folder / "curve.png", panels, loose=["public"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calibration", type=Path, required=True, help="for llama.cpp's importance matrix")
    parser.add_argument("--text", nargs="+", required=True, metavar="TEXT:N")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--public", nargs="+", type=Path, default=[], help="other GGUF files of the model")
    parser.add_argument("--their-encoder", action="store_true", help="also build our plans with llama-quantize")
    parser.add_argument("--label", default="ours", help="names our files, so that several settings can share a folder")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given = parser.parse_args(sys.argv[1:split])
    given.folder.mkdir(exist_ok=True)
    files = make_files(given, sys.argv[split + 1 :])
    with progress.shown():
        report(given, files, score_files(given, [path for paths in files.values() for path in paths]))


if __name__ == "__main__":
    main()
