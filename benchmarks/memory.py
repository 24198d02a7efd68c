"""Peak memory that is not file cache, and time, of the command line. Linux only.

python benchmarks/memory.py lamq ARGUMENTS...    any command
python benchmarks/memory.py layers [N]           random models of N and 10·N layers, compiled on the built-in text
python benchmarks/memory.py table                Gemma 4 E2B's tables, 262,144 rows, around narrow random layers
python benchmarks/memory.py estimate             what `compile` expects for Llama 3.1's 8B and 70B shapes here
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.estimating.needs import compiling_needs
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import without_weights

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.families import save_config, save_family

TEXT = Path(__file__).parents[1] / "src/lookatmyquant/text/texts/prose.jsonl"
LLAMA = {"vocab_size": 128_256, "num_key_value_heads": 8, "tie_word_embeddings": False}
SHAPES = {
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def watched(process, running):
    """Seconds, processor seconds and the most bytes held, sampled a hundred times a second from now on."""
    start, before, used, peak = time.perf_counter(), sum(process.cpu_times()[:4]), 0, 0
    with suppress(psutil.NoSuchProcess):
        while running():
            memory, used = process.memory_info(), sum(process.cpu_times()[:4]) - before
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
    return time.perf_counter() - start, used, peak


def command(arguments, **streams):
    process = psutil.Popen([sys.executable, "-m", "lookatmyquant", *map(str, arguments)], **streams)
    figures = watched(process, lambda: process.poll() is None)
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return figures


def lamq(*arguments):
    seconds, _, peak = command(arguments, stdout=sys.stderr)
    print(f"| {arguments[0]} | {seconds:.1f} s | {peak / 1e9:.3f} GB |", flush=True)


def layers(folder, count="4"):
    for depth in (int(count), 10 * int(count)):
        model = save_family(folder / str(depth), "llama", num_hidden_layers=depth, intermediate_size=1024)
        print(depth, "layers", end=" ")
        lamq("compile", model, "--bpw", 4.5, "--calibration", TEXT, "--effort", "fast", "-o", folder / "a.gguf")


def table(folder):
    kinds = (4 * ["sliding_attention"] + ["full_attention"]) * 7
    settings = {"num_hidden_layers": 35, "layer_types": kinds, "num_kv_shared_layers": 20}
    model = save_family(folder / "model", "gemma4", **settings)
    weights = {name: w.clone() for name, w in load_file(model / "model.safetensors").items()}
    weights |= {name: w.repeat(2**18 // len(w), 1) for name, w in weights.items() if "embed_tokens" in name}
    save_file(weights, model / "model.safetensors")
    del weights
    save_config(model, "gemma4", vocab_size=2**18, **settings)
    lamq("measure", model, "--calibration", TEXT, "--effort", "fast", "-o", folder / "profile.json")
    lamq("plan", folder / "profile.json", "--like", "Q4_K_M", "-o", folder / "plan.json")
    lamq("build", folder / "plan.json", "-o", folder / "a.gguf")
    print(json.loads((folder / "plan.json").read_text(encoding="utf-8"))["pieces"]["per_layer_token_embd.weight"])


@torch.no_grad()
def estimate(folder):
    save_family(folder, "llama")
    for name, shape in SHAPES.items():
        save_config(folder, "llama", **shape)
        subject = Subject.of(source := without_weights(folder, name), Machine())
        for effort in (Effort.fast, Effort.default):
            needs = compiling_needs(
                subject, SETTINGS[effort], SETTINGS[effort].tokens, source.parameters * 6 // 10, True
            )
            sizes = (f"{size / 1e9:.1f} GB |" for size in (needs.memory, needs.work, needs.output))
            print(f"| {name} | {effort} | {needs.seconds / 3600:.1f} h |", *sizes)


if __name__ == "__main__":
    what, *rest = sys.argv[1:] or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LAMQ_CACHE"] = os.environ.get("LAMQ_CACHE", scratch) if what == "lamq" else scratch
        if what == "lamq":
            lamq(*rest)
        else:
            {"layers": layers, "table": table, "estimate": estimate}[what](Path(scratch), *rest)
