import pytest
import torch

from lookatmyquant.grammar.rows import RowFeedback, in_runs


@pytest.mark.parametrize("rows", [40, 256, 600])
def test_feedback_across_rows_leaves_the_share_that_it_says(rows):
    generator = torch.Generator().manual_seed(rows)
    sizes = torch.rand(rows, generator=generator) + 0.5
    mixing = torch.block_diag(*(torch.randn(8, 8, generator=generator) for _ in range(rows // 8)))
    g = mixing @ torch.randn(rows, 8000, generator=generator)
    halves = [in_runs(half) @ in_runs(half).mT for half in g.chunk(2, 1)]
    feedback, left = RowFeedback.fitted(*halves, sizes)
    weights, steps = torch.randn(rows, 2000, generator=generator) * sizes[:, None], 0.1 * sizes[:, None]
    settled = torch.full_like(weights, torch.nan)

    def rounded(some, targets):
        settled[some] = (targets / steps[some]).round() * steps[some]
        return settled[some]

    feedback.settle(weights, rounded)
    ours, plain = ((g.T @ (w - weights)).square().sum() for w in (settled, (weights / steps).round() * steps))
    assert ours / plain == pytest.approx(left, rel=0.05) and left < 0.9
