import hashlib

import pytest
import torch
from support.feedback import correlated, damage, gaussians, with_feedback

from lookatmyquant.codes.e8 import E8, codebook
from lookatmyquant.errors import InputError


def rounded(code, weights, metric=None):
    return code.decode(code.settle(weights, metric))


def test_the_codebook_is_distinct_points_of_e8():
    points = codebook(4) + 0.25
    assert len(points.unique(dim=0)) == 2**16
    assert ((points % 1 == 0).all(1) | (points % 1 == 0.5).all(1)).all()
    assert (points.sum(1) % 2 == 0).all()


@pytest.mark.parametrize(
    ("bits", "digest"), [(2, "745bad98d114db28"), (3, "acde33a82460d696"), (4, "3747ce00b7c838d0")]
)
def test_the_values_never_change(bits, digest):
    code, entries = E8(bits), torch.arange(2**16, dtype=torch.int32)[None]
    fields = {name: entries * (1 + 2 * i) % 2**width for i, (name, width) in enumerate(code.widths.items())}
    assert hashlib.sha256(code.decode(fields).numpy().astype("<f4").tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize("spread", [0, 0.3, 1, 4])
def test_the_search_matches_brute_force(spread):
    points, weights = E8().decode({"points": torch.arange(2**16)[None]}), gaussians(8, 150) * spread
    least = torch.cdist(weights.T.double(), points.T.double()).amin(1)
    assert torch.allclose((rounded(E8(), weights) - weights).norm(dim=0).double(), least, atol=1e-5)


@pytest.mark.parametrize(("bits", "most"), [(2, 0.0895), (3, 0.032), (4, 0.0086)])
def test_error_and_rate_on_gaussians(bits, most):
    code, weights = E8(bits), gaussians(1024, 1000)
    fields = code.settle(weights, None)
    assert (code.decode(fields) - weights).square().mean() < most
    assert sum(fields[name].numel() * width for name, width in code.widths.items()) == bits * weights.numel()
    assert all(0 <= fields[name].min() <= fields[name].max() < 2**width for name, width in code.widths.items())


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_feedback_matches_least_squares(bits):
    code, weights, (covariance, metric) = E8(bits), gaussians(64, 70), correlated(64)
    values = rounded(code, weights, metric)
    assert torch.equal(values, with_feedback(weights, covariance, 8, lambda x, _: rounded(code, x)))
    assert damage(values - weights, covariance) < 0.7 * damage(rounded(code, weights) - weights, covariance)


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="2, 3 or 4"):
        E8(5)
    with pytest.raises(InputError, match="multiple of 8"):
        E8().settle(gaussians(12, 4), None)
