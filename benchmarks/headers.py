"""The processor time of `lamq inspect` on sparse files of about 100 GB with realistic headers. Needs Linux or macOS.

python benchmarks/headers.py
"""

import json
import math
import os
import random
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGMLQuantizationType

from lookatmyquant.formats.header import Entry, aligned, pack_header
from lookatmyquant.formats.native.header import FORMAT, KEY

TOKENS, MERGES = 262_144, 514_906  # as Gemma 4 has
RUNS = 3


def shapes(layers: int, width: int, inner: int, experts: tuple[int, ...] = ()) -> dict[str, tuple[int, ...]]:
    layer = {
        **dict.fromkeys(["attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (1024, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (*experts, inner, width)),
        "ffn_down": (*experts, width, inner),
    }
    layered = {f"blk.{i}.{name}.weight": shape for i in range(layers) for name, shape in layer.items()}
    return {"token_embd.weight": (TOKENS, width), **layered}


def gguf_file(path: Path, tensors: dict[str, tuple[int, ...]]) -> None:
    generator = random.Random(0)
    words = ["".join(generator.choices("▁etaoinshré語", k=generator.randint(2, 10))) for _ in range(TOKENS)]
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.scores": np.zeros(TOKENS, np.float32),
        "tokenizer.ggml.token_type": np.ones(TOKENS, np.int32),
        "tokenizer.ggml.merges": [f"{word[:2]} {word[2:]}" for word in generator.choices(words, k=MERGES)],
    }
    entries, end = [], 0
    for name, shape in tensors.items():
        entries.append(Entry(name, GGMLQuantizationType["Q4_K" if shape[1:] else "F32"], shape, end))
        end += aligned(entries[-1].bytes)
    hollow(path, pack_header(metadata, entries), end)


def native_file(path: Path, tensors: dict[str, tuple[int, ...]]) -> None:
    """Each matrix, and each expert, is a part of three nodes, as the native menu writes it."""
    parameters, sizes = {}, {"file:tokenizer.json": 33_000_000}
    for name, shape in tensors.items():
        rows, columns = shape[-2:] if shape[1:] else (*shape, 1)
        trellis = [
            ("codes", "computed_trellis(4, height=32)", [columns, rows], columns * rows // 2),
            ("scale", "floats('f16')", [1, rows], 2 * rows),
            ("hadamard", "hadamard(seed=0)", [columns, 1], columns // 8),
        ]
        nodes = trellis * math.prod(shape[:-2]) if shape[1:] else [("codes", "floats('f32')", [1, rows], 4 * rows)]
        listed = [dict(zip(("role", "type", "shape"), node, strict=False)) for node in nodes]
        parameters[name] = {"shape": shape, "nodes": listed}
        sizes |= {f"{name}:{i}": node[-1] for i, node in enumerate(nodes)}
    manifest = {"format": FORMAT, "checksum": "0" * 8, "model": "large", "program": "--bpw 4"}
    manifest |= {"original_parameters": 1, "files": ["tokenizer.json"], "parameters": parameters}
    header = {"__metadata__": {KEY: json.dumps(manifest)}} | {
        name: {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
        for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True)
    }
    text = json.dumps(header).encode()
    hollow(path, len(text).to_bytes(8, "little") + text, sum(sizes.values()))


def hollow(path: Path, header: bytes, data_bytes: int) -> None:
    path.write_bytes(header)
    os.truncate(path, len(header) + data_bytes)


def seconds(*arguments: object) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", "lookatmyquant", *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    dense, experts = shapes(126, 10240, 43008), shapes(94, 4096, 1536, (128,))
    files = {"dense.gguf": dense, "dense.lamq": dense, "experts.lamq": experts}
    print(f"| File | GB | Tensors | Seconds, median of {RUNS} |\n|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        for name, tensors in files.items():
            (gguf_file if name.endswith(".gguf") else native_file)(path := Path(scratch, name), tensors)
            taken = np.median([seconds("inspect", path) for _ in range(RUNS)])
            print(f"| {name} | {path.stat().st_size / 1e9:.0f} | {len(tensors):,} | {taken:.2f} |", flush=True)
