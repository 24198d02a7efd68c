import pytest
import torch
from support.feedback import correlated, gaussians, with_feedback

from lookatmyquant.codes.scalar import settle_columns

FP4 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.parametrize("group", [1, 12, 60])
@pytest.mark.parametrize("rows", [1, 130])
def test_integer_grid_with_feedback_matches_least_squares(group, rows):
    weights, (covariance, metric) = gaussians(60, rows), correlated(60)
    scale = 0.3 + gaussians(60 // group, rows, seed=1).abs() / 10
    zero = (8 + gaussians(60 // group, rows, seed=2)).round()

    def nearest(x, column):
        step, point = scale[column // group], zero[column // group]
        return step * (((x / step).round() + point).clamp(0, 15) - point)

    codes = settle_columns(weights, metric, torch.arange(16), scale, zero)
    values = scale.repeat_interleave(group, 0) * (codes - zero.repeat_interleave(group, 0))
    assert torch.equal(values, with_feedback(weights, covariance, 1, nearest))


@pytest.mark.parametrize("zero", [2.0, 3.0])
def test_halves_round_to_even_before_the_zero_point_is_added(zero):
    x = torch.arange(-12, 13)[:, None] / 2
    codes = settle_columns(x * 3, None, torch.arange(8), torch.tensor([[3.0]]), torch.tensor([[zero]]))
    assert torch.equal(codes.float(), (x.round() + zero).clamp(0, 7))


def test_fractional_zero_point():
    x = gaussians(50, 3) * 3
    codes = settle_columns(x, None, torch.arange(8), zero=torch.tensor([[3.5]]))
    assert torch.equal(codes.float(), (x + 3.5).round().clamp(0, 7))


def test_ties_between_small_floats_go_to_the_even_one():
    middles = ((FP4[:-1] + FP4[1:]) / 2)[:, None]
    values = FP4[settle_columns(middles, None, FP4).int()].flatten().tolist()
    assert values == [-4, -4, -2, -2, -1, -1, 0, 0, 1, 1, 2, 2, 4, 4]


def test_float8_levels_round_as_torch_does():
    levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().unique()
    x = (gaussians(100, 70) * 20).bfloat16().float()
    assert torch.equal(levels[settle_columns(x, None, levels).int()], x.to(torch.float8_e4m3fn).float())


def test_more_than_256_levels():
    x = gaussians(9, 5) * 1000
    codes = settle_columns(x, None, torch.arange(-2048, 2048))
    assert torch.equal(codes, x.round().clamp(-2048, 2047).int() + 2048)


@pytest.mark.parametrize("levels", [FP4, torch.arange(15)])
def test_a_scale_of_zero_gives_a_valid_index(levels):
    weights = gaussians(8, 4) * torch.tensor([0, 1, 0, 1])
    assert settle_columns(weights, correlated(8)[1], levels, torch.zeros(1, 4)).max() < 15


def test_uneven_groups_are_refused():
    with pytest.raises(ValueError, match="evenly"):
        settle_columns(gaussians(10, 2), None, FP4, torch.ones(3, 2))
