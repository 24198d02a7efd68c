"""Every type of both menus, on weights and statistics that real checkpoints sometimes have."""

import numpy as np
import pytest
import torch

from lookatmyquant import InputError, quantize_matrix
from lookatmyquant.codes.rescaling import SCALE_WORDS, get_scales, set_scales
from lookatmyquant.grammar.curvature import Curvature
from lookatmyquant.grammar.encode import encode
from lookatmyquant.planning.menus import GGUF_MENU, NATIVE_CODES


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def curvatures():
    """With no text; then from no signal, one token, dead channels, one huge channel, and inputs of extreme size."""
    x, dead, huge = noise(64, 256, seed=1), torch.arange(256) % 3 > 0, torch.arange(256) == 7
    inputs = 0 * x, x[:1], x * dead, x * (1 + 1e6 * huge), x * 1e-12, x * 1e12
    return [None, *(Curvature(x.T @ x, 0.025) for x in inputs)]


@pytest.mark.parametrize("kind", [*GGUF_MENU, *NATIVE_CODES])
def test_rows_of_any_size_keep_their_size_under_any_statistics(kind, curvatures):
    weight = noise(32, 256) * torch.tensor([0, 1e-35, 1e-12, 1e-4, 1e-3, 0.02, 1, 1e4]).repeat(4)[:, None]
    weight[8:16], weight[16:24, 1:], weight[24:, :128] = weight[8:16, :1], 0, 0  # constant, one weight, half zero
    for curvature in curvatures:
        errors = (encode(kind, weight, curvature, 8).dense().double() - weight).norm(dim=1)
        most = 10 if curvature else 1.01  # feedback spends plain error to spare a huge channel
        assert (errors <= most * weight.double().norm(dim=1) + 1e-36).all()


@pytest.mark.parametrize("rule", ["range", "span", "largest", "rms"])
@pytest.mark.parametrize("kind", ["integers(4)", "e8(2)", "trellis(2)"])
def test_a_float16_scale_keeps_zeros_and_refuses_what_it_cannot_reach(rule, kind):
    weight, program = noise(16, 32), f"scale('{rule}', stored='f16') >> restrict({kind})"
    weight[0] = 0
    assert quantize_matrix(weight, None, program)[0].abs().max() < 1e-5
    with pytest.raises(InputError, match="too large for the float16"):
        quantize_matrix(weight * 1e9, None, program)


def test_a_subnormal_scale_does_not_clip():
    weight = noise(16, 32) * 0.02
    found = quantize_matrix(weight, None, "scale('range', stored='f16') >> restrict(integers(16))")
    assert (found - weight).norm() < 2e-4 * weight.norm()


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_1", "Q4_K", "IQ3_S", "TR3", "LM4"])
def test_a_type_that_would_clip_is_refused(kind):
    with pytest.raises(InputError, match="too large for the float16"):
        quantize_matrix(noise(32, 256) * 1e12, noise(8, 256), kind)


@pytest.mark.parametrize("kind", SCALE_WORDS)
def test_tuning_cannot_push_a_scale_past_float16(kind):
    packed = encode(kind, noise(2, 256) * 1e4, None, 8).packed()
    set_scales(kind, packed, get_scales(kind, packed) * np.float32(1e9))
    assert abs(get_scales(kind, packed)).max() == 65504


def test_statistics_that_overflow_are_not_blamed_on_the_damping():
    x = noise(8, 32) * 1e25
    with pytest.raises(InputError, match="squares overflow"):
        encode("Q8_0", noise(4, 32), Curvature(x.T @ x, 0.025), 8)
