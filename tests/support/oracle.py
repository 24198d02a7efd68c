"""What llama.cpp makes of a GGUF file. `run` is the `llama_cpp` fixture."""

import json
from collections.abc import Callable
from pathlib import Path

import gguf
import torch


def tokens(run: Callable[..., str], model: Path, text: str) -> list[int]:
    output = run("llama-tokenize", "-m", model, "-f", _prompt(model, text), "--ids", "--no-escape", "--log-disable")
    return json.loads(output.splitlines()[0])


def logits(run: Callable[..., str], model: Path, text: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of `text`, [positions], and the logits after each, [positions, vocabulary]."""
    results = model.with_suffix(".results.gguf")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0"]
    run("llama-results", "-m", model, "-f", _prompt(model, text), "-o", results, "-t", 1, "-c", 2048, *exact)
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].long(), found["logits"].reshape(len(found["tokens"]), -1)


def _prompt(model: Path, text: str) -> Path:
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    return path
