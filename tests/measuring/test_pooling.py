import numpy as np
import pytest
import torch

from lookatmyquant.codes.levels import lloyd_max
from lookatmyquant.codes.trellis import ComputedTrellis
from lookatmyquant.measuring.pooling import SQUARED_ERRORS, pooled
from lookatmyquant.planning.menus import NATIVE_CODES, TRELLISES


@pytest.mark.parametrize("kind", NATIVE_CODES)
def test_the_squared_errors_are_those_of_the_codes(kind):
    code = ComputedTrellis(NATIVE_CODES[kind], height=32) if kind in TRELLISES else lloyd_max(NATIVE_CODES[kind])
    weights = torch.randn(512, 64 if kind in TRELLISES else 2048, generator=torch.Generator().manual_seed(0))
    error = (code.decode(code.settle(weights, None)) - weights).square().mean().item()
    assert error == pytest.approx(SQUARED_ERRORS[kind], rel=0.06)


def test_luck_never_puts_levels_ahead_of_a_trellis():
    random = np.random.default_rng(0)
    for _ in range(50):
        found = pooled({kind: error * random.chisquare(3) for kind, error in SQUARED_ERRORS.items()} | {"F16": 0.5})
        assert found["F16"] == 0.5
        assert all(found[f"TR{bits}"] < found[f"LM{bits}"] for bits in range(2, 7))
