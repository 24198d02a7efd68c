import hashlib
from itertools import pairwise
from math import inf, nan
from statistics import NormalDist

import numpy as np
import pytest
import torch
from support.feedback import correlated, gaussians, with_feedback

from lookatmyquant.codes.levels import Levels, lloyd_max
from lookatmyquant.errors import InputError


def cells(values):
    """The probability and the mean of the unit Gaussians that round to each value."""
    normal, edges = NormalDist(), pairwise([-inf, *((a + b) / 2 for a, b in pairwise(values)), inf])
    mass, moment = np.array([(normal.cdf(b) - normal.cdf(a), normal.pdf(a) - normal.pdf(b)) for a, b in edges]).T
    return mass, moment / mass


@pytest.mark.parametrize(("bits", "published"), [(1, 0.3634), (2, 0.1175), (3, 0.03454), (4, 0.009497), (5, 0.002499)])
def test_distortion_is_that_of_maxs_table(bits, published):
    values = np.array(lloyd_max(bits).values)
    mass, means = cells(values)
    assert 1 - mass @ (2 * values * means - values**2) == pytest.approx(published, rel=3e-3)


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_level_is_the_mean_of_its_cell(bits):
    code = lloyd_max(bits)
    assert np.abs(cells(code.values)[1] - code.values).max() < 2**-16
    assert code.widths == {"levels": bits}


def test_the_levels_never_change():
    values = np.array([value for bits in range(1, 9) for value in lloyd_max(bits).values], "<f4")
    assert hashlib.sha256(values.tobytes()).hexdigest()[:16] == "a48dd085f0d30372"


@pytest.mark.parametrize("code", [Levels((-1, 0, 1)), Levels((-2.0, 0.1, 0.3, 0.9, 5.0)), lloyd_max(4)])
def test_rounds_to_the_nearest_with_and_without_feedback(code):
    weights, (covariance, metric), table = gaussians(40, 70), correlated(40), torch.tensor(code.values).float()

    def nearest(x, _):
        return table[(x[..., None] - table).abs().argmin(-1)]

    assert torch.equal(code.decode(code.settle(weights, None)), nearest(weights, 0))
    assert torch.equal(code.decode(code.settle(weights, metric)), with_feedback(weights, covariance, 1, nearest))


@pytest.mark.parametrize("values", [(), (1,), (1, 0), (0, 0), (0, nan), (0, 1e39), tuple(range(257))])
def test_bad_levels_are_refused(values):
    with pytest.raises(InputError, match="evels"):
        Levels(values)


@pytest.mark.parametrize("bits", [0, 9])
def test_bad_widths_are_refused(bits):
    with pytest.raises(InputError, match="1 to 8"):
        lloyd_max(bits)
