import numpy as np
import pytest

from lookatmyquant.api.publishing.canary import Scored, judged
from lookatmyquant.score.values import Score

SCORE = Score(windows=16, kl=0, kl_error=0, kl_99=0, perplexity=1, original_perplexity=1, top1=1)


def verdict(size, kl, seed=0):
    """Windows differ tenfold in how hard they are, and each file adds 10% of noise of its own to each."""
    rng = np.random.default_rng(seed)
    hard = rng.lognormal(sigma=0.7, size=16)

    def scored(size, kl):
        return Scored(bytes=size, score=SCORE, windows=kl * hard / hard.sum() * rng.lognormal(sigma=0.1, size=16))

    stock = {"Q3_K_M": scored(3000, 0.16), "Q4_K_M": scored(5000, 0.01)}
    return judged({"Q4_K_M": scored(size, kl)}, stock, 8000, True)


def test_a_tie_rarely_loses_and_a_loss_smaller_than_the_spread_between_windows_is_found():
    ties = [verdict(4000, 0.04, seed).trials[0] for seed in range(200)]
    spread = np.std([np.log(trial.kl / trial.stock_kl) for trial in ties])
    assert np.mean([trial.error for trial in ties]) == pytest.approx(spread, rel=0.2)
    assert np.mean([trial.lost for trial in ties]) < 0.08
    assert np.mean([verdict(4000, 0.048, seed).passed for seed in range(200)]) < 0.08


@pytest.mark.parametrize(
    ("size", "kl", "passed"), [(2750, 0.2, True), (2000, 0.28, False), (6000, 0.008, True), (6000, 0.014, False)]
)
def test_beyond_its_ends_the_curve_rises_only_a_little_or_is_level(size, kl, passed):
    assert verdict(size, kl).passed == passed
