"""KL against size for one model: llama.cpp's stock recipes, our files of the same sizes, and anyone else's.

python benchmarks/compare.py MODEL FOLDER --calibration calibration.txt --text wiki.test.raw:16 mixed.txt:26
    [--recipes RECIPE...] [--public FILE...] [--their-encoder] [--label NAME] [-- options for lamq compile]

The stock files are made by llama-quantize, from an importance matrix of the whole calibration file. Ours never see that
file, unless it is passed on after `--`. Everything is scored by the code behind `lamq eval`, on the first N windows of
each TEXT:N. Every file and score is kept in FOLDER, so the same command carries on after a restart. Needs
llama-quantize on PATH, and matplotlib.
"""

import argparse
import json
import math
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.figure import Figure

import lookatmyquant
from lookatmyquant import progress
from lookatmyquant.files import replacing
from lookatmyquant.formats.read import read_weights
from lookatmyquant.machine.resources import open_machine
from lookatmyquant.model.source import open_source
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


def llama_quantize(path, original, imatrix, recipe, like=None):
    """With `like`, every tensor gets the type that it has in that file."""
    if not path.exists():
        types = {t.name: t.type for t in lookatmyquant.inspect(like).tensors if t.type != "F32"} if like else {}
        options = [word for name, kind in types.items() for word in ("--tensor-type", f"^{name}$={kind}")]
        with replacing(path) as partial:
            command = ["llama-quantize", "--imatrix", imatrix, *options, original, partial, recipe]
            subprocess.run([*command, str(torch.get_num_threads())], check=True, stdout=sys.stderr)
    return path


def make_files(given, options):
    """By the name of the curve that each belongs to."""
    folder, model = given.folder, given.model
    original = lamq(folder / "original.gguf", "convert", model, "-o")
    imatrix = lamq(folder / "imatrix.gguf", "measure", model, "--calibration", given.calibration, "--imatrix")
    files = {STOCK: [], given.label: [], "public": given.public}
    for recipe in given.recipes:
        files[STOCK].append(llama_quantize(folder / f"stock-{recipe}.gguf", original, imatrix, recipe))
        ours = lamq(folder / f"{given.label}-{recipe}.gguf", "compile", model, "--like", recipe, *options, "-o")
        files[given.label].append(ours)
        if given.their_encoder:
            path = llama_quantize(ours.with_stem(f"{ours.stem}-types"), original, imatrix, "Q8_0", like=ours)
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


def stock_kl(points, size):
    """Between the best stock files, on a line in (bytes, log KL). Being up to 1% smaller than one earns nothing."""
    best = [(x, y) for x, y in sorted(points) if all(y < other for at, other in points if at < x)]
    near = [y for x, y in best if 0.99 * x <= size <= x]
    between = [y * (v / y) ** ((size - x) / (u - x)) for (x, y), (u, v) in pairwise(best) if x <= size <= u]
    return next(iter(near + between), math.nan)


def report(given, files, scores):
    def points(curve, text):
        return sorted((path.stat().st_size, scores[path][text]) for path in files[curve])

    names = [Path(text.rpartition(":")[0]).name for text in given.text]
    print("| File | Bytes |", *(f"KL, {name} | Gain |" for name in names), "\n|---|---|" + "---|---|" * len(names))
    for path, kl in scores.items():
        size = path.stat().st_size
        cells = (f"{kl[text]:.5f} | {stock_kl(points(STOCK, text), size) / kl[text]:.2f} |" for text in given.text)
        print(f"| {path.name} | {size:,} |", *cells)
    figure = Figure(figsize=(5 * len(names), 4), layout="constrained")
    for axes, text, name in zip(figure.subplots(1, len(names), squeeze=False)[0], given.text, names, strict=True):
        for curve in files:
            sizes, kls = zip(*points(curve, text), strict=True)
            axes.semilogy([size / 1e6 for size in sizes], kls, "s" if curve == "public" else "o-", label=curve)
        axes.set(xlabel="File size, MB", ylabel="KL from the original, nats a token", title=name)
        axes.grid(which="both", alpha=0.3)
        axes.legend()
    figure.suptitle(given.model)
    figure.savefig(given.folder / "curve.png", dpi=120)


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
