"""A batched PyTorch Viterbi search with back-pointers: the trellis kernel's oracle, and its baseline for speed."""

import torch
from torch import Tensor

from lookatmyquant.codes.trellis import Trellis


def torch_paths(targets: Tensor, table: Tensor, bits: int, seams: Tensor | None) -> Tensor:
    """The states [runs, length] of the cheapest paths, which start and end in the tails `seams` if given."""
    runs, length = targets.shape
    tails = len(table) >> bits
    costs = torch.zeros(runs, tails)
    if seams is not None:
        costs.fill_(torch.inf).scatter_(1, seams[:, None], 0)
    tops = torch.empty(length, runs, tails, dtype=torch.uint8)
    for t in range(length):
        misses = (table - targets[:, t, None]).view(runs, tails, -1)
        costs, tops[t] = torch.addcmul(costs[:, :, None], misses, misses).view(runs, -1, tails).min(1)
    tail = costs.argmin(1) if seams is None else seams
    states = torch.empty(runs, length, dtype=torch.int64)
    for t in reversed(range(length)):
        states[:, t] = tops[t].gather(1, tail[:, None])[:, 0].long() * tails + tail
        tail = states[:, t] >> bits
    return states


def torch_loops(runs: Tensor, code: Trellis) -> Tensor:
    """The values [runs, 256] of tail-biting paths, joined where a free path through the runs' two ends goes."""
    window = torch.cat([runs[:, -code.reach :], runs[:, : code.reach]], 1)
    seams = torch_paths(window, code.table, code.bits, None)[:, code.reach] >> code.bits
    return code.table[torch_paths(runs, code.table, code.bits, seams)]
