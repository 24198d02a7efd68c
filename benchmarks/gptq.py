"""Time `gptq` against a blocked PyTorch column loop on the same cores, from the weight and inputs to the result.

python benchmarks/gptq.py [SIZE]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lookatmyquant.grammar.encode import quantize_matrix

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.programs import blocked_gptq, output_error, problem

RUNS = 3  # the quickest counts


def timed(method: Callable[[], Tensor]) -> tuple[float, Tensor]:
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        result = method()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def in_pytorch(weight: Tensor, inputs: Tensor, group: int | None) -> Tensor:
    return blocked_gptq(weight, inputs.T @ inputs, 4, group)


def main(size: int = 2048) -> None:
    weight, inputs = problem(size, size, tokens=2 * size)
    print(f"{size} × {size}, {len(inputs)} tokens, 4 bits, {torch.get_num_threads()} threads. H and its factor count.")
    print("group  ours, s  PyTorch, s  ratio  error: ours  PyTorch")
    for group in (128, 32, None):
        ours, found = timed(partial(quantize_matrix, weight, inputs, f"gptq(bits=4, group={group})"))
        theirs, wanted = timed(partial(in_pytorch, weight, inputs, group))
        errors = [output_error(result, weight, inputs) for result in (found, wanted)]
        print(f"{group!s:>5} {ours:8.3f} {theirs:11.3f} {theirs / ours:6.1f} {errors[0]:12.5f} {errors[1]:8.5f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
