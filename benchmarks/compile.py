"""Time the command line on one model, in seconds and in T, and leave the files that it wrote in a folder.

python benchmarks/compile.py MODEL FOLDER [--like RECIPE...] [--effort EFFORT] [--ladder RUNG...]

T is one plain transformers forward pass over 64 windows of 512 tokens, in the machine's fastest float type and at its
fastest batch size. Measuring starts from an empty cache, and each compile reuses its profile. A ladder starts
from an empty cache too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from lookatmyquant.machine.resources import fastest_dtype


@torch.inference_mode()
def forward_seconds(name: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=fastest_dtype(), use_kernels=False)
    windows = torch.randint(model.config.vocab_size, (64, 512))

    def seconds(tokens: torch.Tensor, batch: int) -> float:
        start = time.perf_counter()
        for part in tokens.split(batch):
            model(part, use_cache=False)
        return time.perf_counter() - start

    seconds(windows[:1], 1)
    return seconds(windows, min((1, 2, 4), key=lambda batch: seconds(windows[:4], batch)))


def lamq(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "lookatmyquant", *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--like", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--effort", default="default")
    parser.add_argument("--ladder", nargs="+", metavar="RUNG")
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    unit, profile = forward_seconds(given.model), given.folder / f"{given.effort}.json"

    def report(step: str, seconds: float, note: str = "") -> None:
        print(f"| {step} | {seconds:.2f} | {seconds / unit:.1f} | {note} |", flush=True)

    print("| Step | Seconds | T | Result |\n|---|---|---|---|")
    report("T", unit)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAMQ_CACHE"] = cache
        measuring, _ = lamq("measure", given.model, "--effort", given.effort, "-o", profile)
        report("measure", measuring)
        for recipe in given.like:
            path = given.folder / f"{given.effort}-{recipe}.gguf"
            seconds, output = lamq(
                "compile", given.model, "--effort", given.effort, "--like", recipe, "-o", path, "--json"
            )
            built = json.loads(output)
            note = "{bytes:,} bytes; KL predicted {predicted_kl:.5f}, measured {measured_kl:.5f}".format_map(built)
            report(f"compile --like {recipe}, profile cached", seconds, note)
            report("the same plus measure", seconds + measuring)
    if given.ladder:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["LAMQ_CACHE"] = cache
            options = "--effort", given.effort, "--rungs", *given.ladder, "-o", given.folder / "ladder", "--json"
            whole, output = lamq("ladder", given.model, *options)
        note = f"{len(json.loads(output)['rungs'])} kept; {whole / (seconds + measuring):.2f} times the last compile"
        report(f"ladder of {len(given.ladder)} rungs", whole, note)
    report("plan", lamq("plan", profile, "--like", given.like[0], "-o", given.folder / "plan.json")[0])
    report("--help", lamq("--help")[0])


if __name__ == "__main__":
    main()
