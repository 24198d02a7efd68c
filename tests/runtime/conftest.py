import pytest
import torch

from lookatmyquant.runtime.devices import has_kernels

NO_GPU = not (torch.cuda.is_available() and has_kernels(torch.device("cuda")))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(NO_GPU, reason="needs CUDA and Triton"))])
def device(request) -> str:
    return request.param
