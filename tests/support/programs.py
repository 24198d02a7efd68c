"""The reference cases, and the published column loops written the slow and obvious way."""

import json
from pathlib import Path

import torch
from torch import Tensor

import lookatmyquant
from lookatmyquant.formats.native.read import contents, stack_of

REFERENCE = Path(__file__).parents[1] / "reference"


def cases(name: str) -> dict[str, str]:
    """Each case's program."""
    return {case["name"]: case["program"] for case in json.loads((REFERENCE / name).read_text(encoding="utf-8"))}


def problem(rows: int, columns: int, tokens: int = 600, seed: int = 0) -> tuple[Tensor, Tensor]:
    """A weight, and correlated inputs of uneven size."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (rows, columns), (tokens, columns), (tokens, 8), (8, columns), (columns,)
    weight, noise, causes, effects, sizes = (torch.randn(shape, generator=generator) for shape in shapes)
    return weight / 20, (noise + causes @ effects / 2) * (sizes / 2).exp()


def inverse_factor(h: Tensor) -> Tensor:
    damped = h + 0.01 * h.diagonal().mean() * torch.eye(len(h), dtype=h.dtype)
    return torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)


def grid(weights: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    low, high = weights.amin(1).clamp(max=0), weights.amax(1).clamp(min=0)
    step = (high - low) / (2**bits - 1)
    return step, (-low / step).round()


def used(weight: Tensor, h: Tensor) -> Tensor:
    return weight * (h.diagonal() != 0)


def blocked_gptq(weight: Tensor, h: Tensor, bits: int, group: int | None) -> Tensor:
    """Columns one by one inside a block of 128, and one product for those after it."""
    step, zero = grid(weight, bits)
    weight, upper = used(weight, h), inverse_factor(h)
    for start in range(0, len(h), 128):
        block = weight[:, start : start + 128].clone()
        misses = torch.zeros_like(block)
        for i, j in enumerate(range(start, start + block.shape[1])):
            if group and j % group == 0:
                step, zero = grid(weight[:, j : j + group], bits)
            rounded = step * (((block[:, i] / step).round() + zero).clamp(0, 2**bits - 1) - zero)
            misses[:, i] = (block[:, i] - rounded) / upper[j, j]
            block[:, i + 1 :].addr_(misses[:, i], upper[j, j + 1 : start + 128], alpha=-1)
            block[:, i] = rounded
        weight[:, start : start + 128] = block
        weight[:, start + 128 :].addmm_(misses, upper[start : start + 128, start + 128 :], alpha=-1)
    return weight


def unblocked_sparsegpt(weight: Tensor, h: Tensor, sparsity: float = 0, n: int = 0, m: int = 128) -> Tensor:
    weight, upper = used(weight, h), inverse_factor(h)
    for j in range(len(h)):
        if j % m == 0:
            scores = (weight[:, j : j + m] / upper.diagonal()[j : j + m]).square()
            if n:
                gone = scores.argsort(1).argsort(1) < n
            else:
                gone = scores <= scores.flatten().sort().values[int(scores.numel() * sparsity)]
        lost = weight[:, j] * gone[:, j % m]
        weight[:, j + 1 :] -= torch.outer(lost / upper[j, j], upper[j, j + 1 :])
        weight[:, j] -= lost
    return weight


def output_error(result: Tensor, weight: Tensor, inputs: Tensor) -> float:
    """As a share of the output's energy."""
    return ((inputs @ (result - weight).T).square().sum() / (inputs @ weight.T).square().sum()).item()


def load_dense(path):
    return lookatmyquant.load(path, dense=True)


def native_tokenizer(path):
    with contents(path) as weights:
        return weights.source.tokenizer


def native_weights(path, device):
    """A file's weights, and the model that they go into."""
    with contents(path) as weights:
        return weights, stack_of(weights.source, device, weights.shortcuts, weights.cache)
