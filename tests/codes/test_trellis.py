import hashlib
from itertools import product

import numpy as np
import pytest
import torch
from support.feedback import correlated, damage, gaussians, with_feedback
from support.viterbi import torch_loops

from lookatmyquant.codes.trellis import Trellis
from lookatmyquant.codes.viterbi import best_path, new_search
from lookatmyquant.errors import InputError


def rounded(code, weights, metric=None):
    return code.decode(code.settle(weights, metric))


def test_the_tables_never_change():
    tables = torch.cat([Trellis(bits, state_bits).table for bits in range(1, 5) for state_bits in range(8, 17)])
    assert hashlib.sha256(tables.numpy().astype("<f4").tobytes()).hexdigest()[:16] == "41e8edc877cba8b3"


@pytest.mark.parametrize(("bits", "state_bits", "length"), [(1, 3, 9), (1, 8, 7), (2, 5, 5), (3, 7, 3), (4, 8, 3)])
def test_the_search_matches_brute_force(bits, state_bits, length):
    table, targets = gaussians(2**state_bits).numpy(), gaussians(length, seed=1).numpy()
    tails = 2 ** (state_bits - bits)
    streams = np.array(list(product(range(tails), *[range(2**bits)] * length)))
    paths = streams.copy()
    for t in range(1, length + 1):
        paths[:, t] = (paths[:, t - 1] << bits | streams[:, t]) % len(table)
    costs = ((table[paths[:, 1:]] - targets) ** 2).sum(1)
    search = new_search(table, bits, length)
    for seam in range(-1, tails):
        allowed = (seam < 0) | (paths[:, 0] == seam) & (paths[:, -1] % tails == seam)
        best_path(search, targets, seam)
        assert search.states.tolist() == paths[allowed][costs[allowed].argmin(), 1:].tolist()


@pytest.mark.parametrize(("bits", "state_bits"), [(1, 9), (2, 12), (3, 8), (3, 13), (4, 8), (4, 12), (4, 16)])
def test_the_search_matches_pytorch(bits, state_bits):
    code, weights = Trellis(bits, state_bits), gaussians(16, 64)
    runs = weights.view(-1, 256)
    ours, theirs = rounded(code, weights).view(-1, 256), torch_loops(runs, code)
    assert torch.allclose((ours - runs).square().sum(1), (theirs - runs).square().sum(1), rtol=1e-4)


@pytest.mark.parametrize(("bits", "most"), [(1, 0.272), (2, 0.0703), (3, 0.0181), (4, 0.0047)])
def test_error_and_rate_on_gaussians(bits, most):
    code, weights = Trellis(bits), gaussians(576, 192)
    fields = code.settle(weights, None)
    assert (code.decode(fields) - weights).square().mean() < most
    assert code.widths == {"steps": bits}
    assert fields["steps"].shape == weights.shape
    assert fields["steps"].max() == 2**bits - 1


@pytest.mark.parametrize(("rows", "width"), [(128, 4), (96, 8), (48, 16)])
def test_feedback_matches_least_squares(rows, width):
    code, weights, (covariance, metric) = Trellis(3, 8), gaussians(64, rows), correlated(64)
    values = rounded(code, weights, metric)
    expected = with_feedback(weights, covariance, width, lambda x, _: rounded(code, x.repeat(16 // width, 1))[:width])
    assert torch.equal(values, expected)
    assert damage(values - weights, covariance) < 0.8 * damage(rounded(code, weights) - weights, covariance)


def test_threads_and_spans_change_nothing(monkeypatch):
    code, weights = Trellis(2, 8), gaussians(48, 320)
    whole = rounded(code, weights)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    steps = torch.cat([code.settle(span, None)["steps"] for span in weights.split(code.block)])
    assert torch.equal(code.decode({"steps": steps}), whole)


def test_an_outlier_does_not_spoil_its_run():
    weights = gaussians(16, 16)
    weights[0, 5] = 1e6
    assert (rounded(Trellis(4), weights) - weights)[1:].square().mean() < 0.007


@pytest.mark.parametrize("arguments", [(0, 12), (5, 12), (2, 7), (2, 17)])
def test_bad_widths_are_refused(arguments):
    with pytest.raises(InputError, match="A trellis has"):
        Trellis(*arguments)


@pytest.mark.parametrize("shape", [(24, 16), (16, 100)])
def test_bad_shapes_are_refused(shape):
    with pytest.raises(InputError, match="multiple of 16"):
        Trellis(2).settle(gaussians(*shape), None)
