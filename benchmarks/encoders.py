"""Our K and IQ4 encoders against llama-quantize with an importance matrix, on one layer of a real model.

python benchmarks/encoders.py MODEL TEXT [--layer N] [--windows N]

The model's widths must divide by 256, and llama-quantize must be on PATH. Both sides get statistics from the same
windows and the same number of threads. Our time includes factoring H and packing. llama-quantize's excludes the time
that it takes to copy the file. The error is at each matrix's output, on other windows, over that of llama-quantize.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import lookatmyquant
from lookatmyquant.codes.matmul import linear
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.formats.read import read_weights
from lookatmyquant.formats.write import gguf_layout
from lookatmyquant.grammar.curvature import Curvature, fitted_curvature
from lookatmyquant.grammar.encode import encode
from lookatmyquant.machine.resources import fastest_dtype
from lookatmyquant.model.products import Moments, strips
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import ENTRY, Batch, Stack, batched
from lookatmyquant.model.trace import trace
from lookatmyquant.text.scoring import scoring_windows

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.oracle import write_imatrix

TYPES = {"Q2_K": "Q2_K", "Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "Q6_K": "Q6_K"}
TYPES |= {"IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_XS"}


def stage_statistics(source, layer, windows):
    """For each stage: its weights' names as layer 0's, H, a damping, and inputs that neither was fitted to."""
    stack = Stack(source.config, fastest_dtype())
    stages, batches = trace(stack).stages[layer], list(map(Batch, batched(windows)))
    seen = {stage.name: [] for stage in stages}
    for stage in stages:
        stack.sites[stage.name].register_forward_pre_hook(lambda _, x, s=stage: seen[s.name].append(x[0].flatten(0, 1)))
    for step in range(ENTRY, layer + 1):
        with stack.substituted(stack.placed(stack.read(source, step))):
            batches = [stack.run(step, batch) for batch in batches]
    for stage in stages:
        inputs, moments = seen[stage.name], Moments()
        for x in (x for i, x in enumerate(inputs) if i % 4):
            moments.add(strips(x))
        h = moments.h()
        names = [name.replace(f".{layer}.", ".0.") for name in stage.linears]
        yield names, h, fitted_curvature(h, torch.cat(inputs[::8])).damping, torch.cat(inputs[4::8])


def one_layer(source, layer, folder):
    config = copy.deepcopy(source.config)
    config.num_hidden_layers = 1
    config.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    kept = [name for name in source.shapes if ".layers." not in name or f".{layer}." in name]
    save_file({name.replace(f".{layer}.", ".0."): source.tensor(name) for name in kept}, folder / "model.safetensors")
    return open_source(folder)


def llama_quantize(folder, recipe):
    floats = ["--token-embedding-type", "bf16", "--output-tensor-type", "bf16"]
    files = ["--imatrix", folder / "imatrix.gguf", folder / "16.gguf", folder / "stock.gguf"]
    start = time.perf_counter()
    command = ["llama-quantize", "--pure", *floats, *files, recipe, str(torch.get_num_threads())]
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--windows", type=int, default=48)
    parser.add_argument("--descents", type=int, default=SETTINGS[Effort.default].descents)
    given = parser.parse_args()
    whole, tries = open_source(given.model), SETTINGS[Effort.default].tries
    stages = list(stage_statistics(whole, given.layer, scoring_windows(given.text, whole.tokenizer, given.windows)))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = one_layer(whole, given.layer, folder)
        lookatmyquant.convert(folder, folder / "16.gguf")
        gguf_names = {piece.sources[0]: piece.name for piece in gguf_layout(source, source.shapes).pieces}
        write_imatrix(folder / "imatrix.gguf", {gguf_names[n]: h.diagonal() for names, h, *_ in stages for n in names})
        copying = min(llama_quantize(folder, "COPY") for _ in range(2))
        encode("Q4_K", torch.ones(1, 256), None, tries)  # loads the kernel

        print("| Type | Error, ours ÷ theirs | Worst matrix | Ours, s | llama-quantize, s |\n|---|---|---|---|---|")
        totals = torch.zeros(2)
        for kind, recipe in TYPES.items():
            seconds, ratios = torch.tensor([0, llama_quantize(folder, recipe) - copying]), []
            stock = read_weights(folder / "stock.gguf", source)
            for names, h, damping, x in stages:
                curvature = Curvature(h, damping)
                for name in names:
                    weight, start = source.tensor(name), time.perf_counter()
                    ours = encode(kind, weight, curvature, tries, descents=given.descents)
                    ours.packed()
                    seconds[0] += time.perf_counter() - start
                    both = ours.dense(), stock.tensor(name)
                    errors = [linear(x, (w - weight).to(x.dtype)).float().norm() for w in both]
                    ratios.append((errors[0] / errors[1]).item() ** 2)
            totals += seconds
            mean = statistics.geometric_mean(ratios)
            print(f"| {kind} | {mean:.2f} | {max(ratios):.2f} | {seconds[0]:.1f} | {seconds[1]:.1f} |", flush=True)
        print(f"| All | | | {totals[0]:.1f} | {totals[1]:.1f} |")


if __name__ == "__main__":
    main()
