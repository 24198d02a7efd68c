"""What llama.cpp makes of a GGUF file. `run` is the `llama_cpp` fixture."""

import json
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import torch

from lookatmyquant.formats.header import Entry, aligned, pack_header
from lookatmyquant.formats.read import read_weights
from lookatmyquant.machine.resources import Machine
from lookatmyquant.model.source import open_source
from lookatmyquant.score.kl import scoring

from .families import reference
from .tiny import TEXT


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


def both_kls(run: Callable[..., str], path: Path, model: Path, family: str, share=1.0) -> tuple[float, float]:
    """Of a file from its original: by our scorer, and from llama.cpp's logits. On the `share` that agrees best."""
    ids, found = logits(run, path, TEXT)
    p, source = reference(model, family)(ids[None]).logits[0].log_softmax(-1), open_source(model)
    with scoring(source, {"text": ids[None]}, Machine()) as scorer:
        [window] = scorer.compare(read_weights(path, source))["text"]
    theirs = (p.exp() * (p - found.log_softmax(-1))).sum(-1)
    kept = (window.kl - theirs).abs().argsort()[: round(share * len(theirs))]
    return window.kl[kept].mean().item(), theirs[kept].mean().item()


def decoded(path: Path, source) -> dict[str, torch.Tensor]:
    """A file's weights as our reader gives them, for comparing with the above."""
    weights = read_weights(path, source)
    return {name: weights.tensor(name) for name in source.shapes}


def tensors(path: Path) -> dict[str, np.ndarray]:
    """Those of a file in F16 and F32, as the gguf package reads them."""
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def write_file(path: Path, metadata: dict, arrays: dict[str, np.ndarray]) -> Path:
    entries, data = [], bytearray()
    for name, array in arrays.items():
        entries.append(Entry(name, gguf.GGMLQuantizationType[f"F{8 * array.itemsize}"], array.shape, len(data)))
        data += array.tobytes().ljust(aligned(array.nbytes), b"\0")
    path.write_bytes(pack_header(metadata, entries) + data)
    return path


def _prompt(model: Path, text: str) -> Path:
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    return path


def write_imatrix(path: Path, importance: dict[str, torch.Tensor]) -> None:
    """An importance matrix for llama-quantize, from each tensor's Σx² by column."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["test"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, sums in importance.items():
        writer.add_tensor(f"{name}.in_sum2", (sums / sums.mean()).float().numpy()[None])
        writer.add_tensor(f"{name}.counts", torch.ones(1, 1).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
