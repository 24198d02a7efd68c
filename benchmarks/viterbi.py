"""Time the trellis search against a batched PyTorch one that does the same work on the same cores.

python benchmarks/viterbi.py [STATE_BITS]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lookatmyquant.codes.trellis import Trellis

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.viterbi import torch_loops

BATCHES = (16, 64, 256)  # runs that PyTorch takes at once; its quickest counts


def timed(search: Callable[[], object], weights: Tensor) -> tuple[float, object]:
    """Millions of weights a second, and the result."""
    start = time.perf_counter()
    result = search()
    return weights.numel() / (time.perf_counter() - start) / 1e6, result


def main(state_bits: int = 12) -> None:
    weights = torch.randn(4096, 256, generator=torch.Generator().manual_seed(0))
    print(f"{state_bits} state bits, {torch.get_num_threads()} threads. Speeds are millions of weights a second.")
    print("bits   numba  PyTorch  ratio    error  on the same runs: numba  PyTorch")
    for bits in range(1, 5):
        code = Trellis(bits, state_bits)
        code.settle(weights[:16], None)  # compile
        ours, fields = timed(partial(code.settle, weights, None), weights)
        errors = (code.decode(fields) - weights).square()
        runs = weights[:, :64].reshape(-1, 256)  # the first band's tiles
        results = [timed(partial(torch_loops, runs[:batch], code), runs[:batch]) for batch in BATCHES]
        theirs, values = max(speed for speed, _ in results), results[-1][1]
        our_error, their_error = errors[: 4 * len(values), :64].mean(), (values - runs[: len(values)]).square().mean()
        speeds = f"{ours:7.2f} {theirs:8.3f} {ours / theirs:6.1f}"
        print(f"{bits:4} {speeds} {errors.mean():8.5f} {our_error:24.5f} {their_error:8.5f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
