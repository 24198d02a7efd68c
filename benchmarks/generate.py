"""Time generation from packed codes beside transformers in bfloat16, on SmolLM2-1.7B's shapes with random weights.

python benchmarks/generate.py [TYPE ...] [--device cpu|cuda] [--threads N] [--tokens N] [--layers N] [--memory]

A TYPE is one for every matrix, such as "gaussian(4)", or "plan" for a mixture like that of `lamq compile --bpw 4`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from transformers import LlamaConfig, PreTrainedModel

import lookatmyquant
from lookatmyquant.grammar.nodes import IN, OUT
from lookatmyquant.grammar.text import read
from lookatmyquant.model.source import without_weights
from lookatmyquant.runtime.context import Context
from lookatmyquant.runtime.sampling import Sampler, continuation

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from runtime.planned_files import write_planned
from runtime.random_files import rotated, write_random
from support.tiny import TEXT, byte_level_tokenizer, save_tokenizer

SHAPES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "vocab_size": 49152}
SETTLING = 4  # first tokens, which read the prompt, compile and record; they count in neither speed
BUCKETS = ["TR6", "TR6", "TR5", "TR5", "TR4", "TR4", "TR4", "TR4", "TR3"]
MATRICES = {"q_proj": "TR3", "k_proj": "TR4", "v_proj": "TR5"}  # the others are TR4

Clock = Callable[[], float]


def by_transformers(model: PreTrainedModel, clock: Clock, prompt: list[int], count: int) -> list[float]:
    """When each token was ready."""
    times = []

    def note(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        tokens[0, -1].item()  # waits for a GPU
        times.append(clock())
        return tokens.new_zeros(1, dtype=torch.bool)

    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "stopping_criteria": [note]}
    model.generate(torch.tensor([prompt], device=model.device), **options)
    return times


def by_lamq(model: PreTrainedModel, clock: Clock, prompt: list[int], count: int) -> list[float]:
    return [clock() for _ in continuation(Context(model), prompt, count, Sampler(model.config.vocab_size))]


def speeds(write: Callable[[list[int], int], list[float]], options: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second in writing, and in reading the prompt."""
    prompt = list(range(3, 3 + options.prompt))
    # On a GPU, attention prepares itself anew for each length that it meets.
    write(*((prompt, SETTLING + options.tokens) if options.device == "cuda" else (prompt[:1], 2)))
    start, times = options.clock(), write(prompt, SETTLING + options.tokens)
    return options.tokens / (times[-1] - times[SETTLING - 1]), len(prompt) / (times[0] - start)


def original(folder: Path, device: str) -> PreTrainedModel:
    source, drawn = without_weights(folder, "random"), cache(lambda shape: torch.randn(shape) / shape[-1] ** 0.5)
    weights = {name: drawn(shape).bfloat16() for name, shape in source.shapes.items()}
    return source.load(torch.bfloat16, weights).to(device)


def random_file(folder: Path, text: str) -> Path:
    def kind_of(name: str, bucket: int) -> str:
        return BUCKETS[bucket] if "embed" in name else MATRICES.get(name.split(".")[-2], "TR4")

    def matrix(name: str, columns: int, rows: int) -> object:
        return rotated(read(text), columns, rows, (IN,) if "embed" in name else (IN, OUT))

    path = folder / "random.lamq"
    return write_planned(folder, path, kind_of) if text == "plan" else write_random(folder, path, matrix)


def peak_memory(path: Path, options: argparse.Namespace) -> tuple[int, int]:
    """For a fresh process: the GPU's peak bytes, and the tokens in the cache."""
    torch.set_num_threads(options.threads)
    reply = lookatmyquant.generate(path, prompt=TEXT[:400], max_tokens=SETTLING, device=options.device)
    return torch.cuda.max_memory_reserved() if options.device == "cuda" else 0, reply.prompt_tokens + reply.tokens


def show_memory(path: Path, options: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        job, peak = pool.submit(peak_memory, path, options), 0
        while not job.done():
            peak = max(peak, *(child.memory_info().rss for child in psutil.Process().children()))
            time.sleep(0.02)
    on_gpu, tokens = job.result()
    kept = tokens * options.layers * 2 * SHAPES["hidden_size"] * 4
    sizes = (
        f"file {path.stat().st_size / 1e9:.2f}, cache {kept / 1e9:.2f}, peak {peak / 1e9:.2f}, GPU {on_gpu / 1e9:.2f}"
    )
    print(f"{'':20} GB: {sizes}")


def main(options: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(options.threads)
    LlamaConfig(**SHAPES, num_hidden_layers=options.layers, tie_word_embeddings=True).save_pretrained(folder)
    save_tokenizer(folder, byte_level_tokenizer())
    place = torch.cuda.get_device_name() if options.device == "cuda" else f"{options.threads} threads"
    print(f"{place}, {options.layers} layers. Tokens a second: {options.tokens} written after {options.prompt} read.")
    print(f"{'Weights':20} {'Loop':15} {'Writing':>8} {'Ratio':>6} {'Reading':>8}")
    baseline = None
    for text in ["bfloat16", *options.types]:
        if text == "bfloat16":
            model = original(folder, options.device)
        else:
            model = lookatmyquant.load(path := random_file(folder, text), device=options.device)
        for loop, write in ("model.generate", by_transformers), ("lamq generate", by_lamq):
            writing, reading = speeds(partial(write, model, options.clock), options)
            baseline = baseline or writing
            print(f"{text:20} {loop:15} {writing:8.2f} {writing / baseline:6.2f} {reading:8.1f}", flush=True)
        del model
        if options.memory and text != "bfloat16":
            show_memory(path, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["plan", "trellis(4)", "computed_trellis(4)", "gaussian(4)"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=128, help="tokens read first")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--memory", action="store_true", help="also run `generate` in a process of its own")
    busy = {"action": "store_const", "const": time.process_time, "default": time.perf_counter, "dest": "clock"}
    parser.add_argument("--processor-time", **busy, help="in place of the wall clock, for one thread on a busy machine")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
