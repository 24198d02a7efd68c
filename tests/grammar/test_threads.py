import pytest
import torch

from lookatmyquant import quantize_matrix


@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_XS", "IQ2_S"])
def test_kernels_give_the_same_codes_on_any_number_of_threads(kind, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    weight, inputs = torch.randn(300, 256, generator=generator), torch.randn(600, 256, generator=generator)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(quantize_matrix(weight, inputs, f"{kind}(descents=1)"))
    assert torch.equal(*results)
