import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lookatmyquant.grammar.curvature import Curvature, damped, fitted_curvature, importance_order


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([7, 48, 96, 256, 768]), st.integers(0, 99))
def test_the_order_keeps_runs_together_and_puts_the_important_first(columns, seed):
    importance = randn(columns, seed=seed).abs()
    order = importance_order(importance, (256, 32, 16))
    assert sorted(order.tolist()) == list(range(columns))
    sizes = [size for size in (256, 32, 16, 1) if columns % size == 0]
    for outer, size in zip([columns, *sizes], sizes, strict=False):
        assert ((order // size).view(-1, size).diff() == 0).all()
        assert (importance[order].view(-1, outer // size, size).sum(-1).diff() <= 1e-4).all()


def test_solve_is_the_damped_inverse():
    x, rows = randn(600, 256), randn(5, 256, seed=1)
    wanted = rows @ damped(x.T @ x, 0.125).inverse()
    torch.testing.assert_close(Curvature(x.T @ x, 0.125).solve(rows), wanted, atol=1e-6, rtol=1e-3)


def test_damping_is_heavy_when_h_overfits_and_light_when_it_does_not():
    noise = randn(4300, 256)
    assert fitted_curvature(noise[:300].T @ noise[:300], noise[300:]).damping >= 0.5
    x = randn(12_000, 32) @ randn(32, 256, seed=1) + 0.1 * randn(12_000, 256, seed=2)
    assert fitted_curvature(x[:10_000].T @ x[:10_000], x[10_000:]).damping <= 0.03


def test_h_that_rounding_made_indefinite_still_factors():
    x = randn(8, 256).bfloat16() + 20
    _, h = Curvature((x.T @ x).float(), 1e-4).sorted_factor()
    assert h.upper.isfinite().all() and (h.cost > 0).all()


def test_damping_goes_by_a_typical_live_column():
    sizes = torch.tensor([0, 0, 0, 0, 0, 1, 2, 2, 2000.0])
    added = damped(sizes.diag(), 0.5).diagonal() - sizes
    assert (
        added[:-1].tolist() == pytest.approx([1] * 8, rel=0.02) and damped(torch.zeros(3, 3), 0.5).diagonal().min() > 0
    )


@pytest.mark.parametrize("signal", [0, 0.5, 10])
def test_agreement_is_the_share_that_is_signal(signal):
    common = signal * randn(64, 256)
    share = Curvature(torch.eye(256), 0.03).agreement(common + randn(64, 256, seed=1), common + randn(64, 256, seed=2))
    assert share == pytest.approx(signal**2 / (signal**2 + 0.5), abs=0.03)
