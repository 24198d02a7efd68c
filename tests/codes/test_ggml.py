import dataclasses

import gguf
import numpy as np
import pytest
import torch
from gguf.quants import IQ4_NL
from hypothesis import given, settings
from hypothesis import strategies as st

from lookatmyquant.codes.blocks import BlockCode
from lookatmyquant.codes.ggml import GGML
from lookatmyquant.grammar.curvature import Curvature, damped
from lookatmyquant.grammar.encode import encode
from lookatmyquant.grammar.sweep import sweep
from lookatmyquant.grammar.triangular import factor
from lookatmyquant.planning import GGUF_MENU

BLOCK_TYPES = [name for name, code in GGML.items() if isinstance(code, BlockCode)]


def problem(rows=70, columns=512, seed=0):
    """Heavy-tailed weights, and an H with correlated columns of uneven size."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, columns, generator=generator) * torch.rand(rows, columns, generator=generator).exp()
    x = torch.randn(4 * columns, columns, generator=generator)
    x += torch.randn(4 * columns, 24, generator=generator) @ torch.randn(24, columns, generator=generator) / 2
    x *= (torch.randn(columns, generator=generator) / 2).exp()
    return weight / 50, x.T @ x


def cost(error, h):
    return ((error @ h) * error).sum().item()


def decoded_by_gguf(encoded, name):
    return gguf.dequantize(encoded.packed(), gguf.GGMLQuantizationType[name])


def test_every_menu_type_has_a_code():
    assert set(GGML) == set(GGUF_MENU)


@pytest.mark.parametrize("name", GGML)
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_gguf_package_decodes_the_same_values(name, calibrated):
    weight, h = problem()
    encoded = encode(name, weight, Curvature(h, 0.03) if calibrated else None, 16)
    assert np.array_equal(decoded_by_gguf(encoded, name), encoded.dense().numpy())


@pytest.mark.parametrize("name", BLOCK_TYPES)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 130), power=st.integers(-12, 4), shift=st.sampled_from([0, 0, 3, -3]), seed=st.integers(0, 99)
)
def test_any_size_of_weight_stays_finite_and_no_worse_than_zero(name, rows, power, shift, seed):
    weight = (torch.randn(rows, 256, generator=torch.Generator().manual_seed(seed)) + shift) * 10.0**power
    weight[0, :64], weight[-1, 64:128] = 0, weight[-1, 64].item()  # a zero group and a constant one
    encoded = encode(name, weight, None, 8)
    assert np.array_equal(decoded_by_gguf(encoded, name), encoded.dense().numpy())
    assert (encoded.dense() - weight).norm() <= (0.5 if power >= -3 else 1.0001) * weight.norm()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_zeros_stay_zero_even_when_h_is(name):
    assert not encode(name, torch.zeros(3, 256), Curvature(torch.zeros(256, 256), 0.03), 8).dense().any()


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("span", [256, 512])
def test_the_sweep_equals_a_plain_unblocked_one(name, span):
    """Given the sweep's scales, a column loop that solves for the best remaining weights picks the same levels."""
    weight, h = problem(rows=16)
    code, h = GGML[name], damped(h, 0.03)
    fields = sweep(weight.T, factor(h), code, span)
    offset = code.decode(fields | {"levels": torch.zeros_like(fields["levels"])}).double()
    scale = code.decode(fields | {"levels": torch.ones_like(fields["levels"])}).double() - offset
    levels = torch.tensor(IQ4_NL.kvalues if code.shape.curved else range(code.shape.low, code.shape.high + 1))
    ours, targets, inverse = code.decode(fields).double(), weight.T.double(), h.double().inverse()
    for j in range(len(h)):
        distances = (levels[:, None] * scale[j] + offset[j] - targets[j]).abs()
        assert ((ours[j] - targets[j]).abs() <= distances.amin(0) + 0.01 * scale[j].abs()).all()  # but for ties
        targets -= torch.outer(inverse[:, j] / inverse[j, j], targets[j] - ours[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_less_error_than_llama_quantize_with_the_same_importance(name, llama_cpp, tiny_model, tmp_path):
    from support.oracle import write_imatrix

    from lookatmyquant import convert

    convert(tiny_model, tmp_path / "16.gguf")
    tensor, (_, h) = "blk.0.ffn_down.weight", problem()
    write_imatrix(tmp_path / "imatrix.gguf", {tensor: h.diagonal()})
    choice = ["--imatrix", tmp_path / "imatrix.gguf", "--tensor-type", f"blk.0.ffn_down={name.lower()}"]
    llama_cpp("llama-quantize", *choice, tmp_path / "16.gguf", tmp_path / "q.gguf", "Q8_0", 1)
    weight, theirs = (
        next(
            torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(p).tensors if t.name == tensor
        )
        for p in (tmp_path / "16.gguf", tmp_path / "q.gguf")
    )
    diagonal = h.diagonal().diag()
    assert cost(encode(name, weight, Curvature(diagonal, 1e-3), 96).dense() - weight, diagonal) < cost(
        theirs - weight, diagonal
    )
    assert cost(encode(name, weight, Curvature(h, 0.008), 96).dense() - weight, h) < 0.5 * cost(theirs - weight, h)


def test_rows_do_not_depend_on_their_neighbours_or_on_threads():
    weight, _ = problem(rows=200)
    code = dataclasses.replace(GGML["Q4_K"], tries=8)
    whole = code.decode(code.settle(weight.T, None))
    assert torch.equal(code.decode(code.settle(weight[131:134].T, None)), whole[:, 131:134])
