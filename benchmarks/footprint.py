"""Predicted memory against what llama-server and llama-fit-params report, with the types of Q4_K_M.

python benchmarks/footprint.py [--gpu] MODEL...

A MODEL is a hub id, a folder, or the name of a tiny family in tests/support/families.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source
from lookatmyquant.planning import stock_types
from lookatmyquant.planning.memory.footprint import Footprint
from lookatmyquant.planning.memory.serving import Serving

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.families import WRITTEN, save_family
from support.served import hollow_file, reported

MIB = 2**20


def fit_params(path: Path, serving: Serving) -> str:
    """Whole MiB of weights, cache and work, for each place."""
    command = ["llama-fit-params", "-m", str(path), *serving.flags(), "--fit-print", "on"]
    return "; ".join(map(str.strip, subprocess.run(command, capture_output=True, text=True).stdout.splitlines()))


def compare(model: str, gpu: bool, folder: Path) -> None:
    source = open_source(save_family(folder / model, model) if model in WRITTEN else model)
    layout = Subject.of(source, Machine()).pieces.layout
    stock = stock_types(layout, "Q4_K_M")
    path = hollow_file(folder / "hollow.gguf", source, types := {p.name: stock[p.name] for p in layout.pieces})
    for context, cache in ((2048, "F16"), (32768, "Q8_0")):
        serving = Serving(context, 1, cache, (layout.layers + 1,) * gpu)
        theirs = reported(["llama-server", "-m", path, *serving.flags()])
        for place, ours in Footprint(layout, context, 1).named(serving, types).items():
            figures = f"{ours / MIB:.2f} | {theirs[place] / MIB:.2f} | {ours / theirs[place] - 1:+.2%}"
            print(f"| {model} | {context} | {cache} | {place} | {figures} | {fit_params(path, serving)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--gpu", action="store_true", help="with every layer on the GPU")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for name in arguments.models:
            compare(name, arguments.gpu, Path(scratch))
