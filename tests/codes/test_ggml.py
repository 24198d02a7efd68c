import dataclasses
import functools
import itertools

import gguf
import numpy as np
import pytest
import torch
from gguf.quants import IQ4_NL, MXFP4
from hypothesis import given, settings
from hypothesis import strategies as st

from lookatmyquant.codes.base import Metric
from lookatmyquant.codes.blocks import BlockCode
from lookatmyquant.codes.ggml import GGML
from lookatmyquant.codes.reordered import Reordered
from lookatmyquant.codes.rescaling import SCALE_WORDS, get_scales, set_scales
from lookatmyquant.codes.vectors import VectorCode
from lookatmyquant.grammar.curvature import Curvature, damped
from lookatmyquant.grammar.descent import descend, diagonal_of
from lookatmyquant.grammar.encode import encode, quantize_matrix
from lookatmyquant.grammar.sweep import sweep
from lookatmyquant.grammar.triangular import factor
from lookatmyquant.planning import GGUF_MENU

SCALAR_TYPES = [name for name, code in GGML.items() if isinstance(code, BlockCode)]
VECTOR_TYPES = [name for name, code in GGML.items() if isinstance(code, VectorCode)]
BLOCK_TYPES = SCALAR_TYPES + VECTOR_TYPES


def problem(rows=70, columns=512, seed=0):
    """Heavy-tailed weights, and an H with correlated columns of uneven size."""
    return tuple(tensor.clone() for tensor in _problem(rows, columns, seed))


@functools.cache
def _problem(rows, columns, seed):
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


@pytest.mark.parametrize("name", SCALE_WORDS)
def test_multiplying_a_blocks_scales_multiplies_its_values(name):
    packed, kind = encode(name, 50 * problem(8)[0], None, 8).packed(), gguf.GGMLQuantizationType[name]
    scales, before = get_scales(name, packed), gguf.dequantize(packed, kind)
    factors = np.random.default_rng(0).uniform(0.8, 1.2, (len(scales), 1))
    set_scales(name, packed, scales * factors)
    wanted = (before.reshape(len(scales), -1) * factors).reshape(before.shape)
    assert np.linalg.norm(gguf.dequantize(packed, kind) - wanted) < 2e-3 * np.linalg.norm(wanted)
    set_scales(name, packed, scales)
    assert np.array_equal(gguf.dequantize(packed, kind), before)


def test_every_menu_type_has_a_code():
    assert set(BLOCK_TYPES) - set(SCALE_WORDS) == {"MXFP4"}
    assert set(GGML) >= set(GGUF_MENU)


@pytest.mark.parametrize("name", GGML)
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_gguf_package_decodes_the_same_values(name, calibrated):
    weight, h = problem()
    encoded = encode(name, weight, Curvature(h, 0.03) if calibrated else None, 32)
    assert np.array_equal(decoded_by_gguf(encoded, name), encoded.dense().numpy())
    [node] = encoded.nodes  # as a native file holds it
    assert len(node.packed()) == node.bytes
    assert torch.equal(node.code.unpack(node.packed(), *node.shape), node.values())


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
@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e9, 1e25])
def test_extreme_weights_stay_finite_under_feedback(name, size):
    weight, h = problem(rows=4, columns=256)
    weight[1], weight[2, 1:], weight[3, :128] = 0.02, 0, 0
    encoded = encode(name, weight * size, Curvature(h, 0.03), 48)
    assert np.array_equal(decoded_by_gguf(encoded, name), encoded.dense().numpy())
    assert (encoded.dense().double() / size - weight).norm() < 1.5 * weight.norm()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_zeros_stay_zero_even_when_h_is(name):
    assert not encode(name, torch.zeros(3, 256), Curvature(torch.zeros(256, 256), 0.03), 8).dense().any()


def levels_of(code):
    plain = IQ4_NL.kvalues if code.shape.curved else range(code.shape.low, code.shape.high + 1)
    return torch.tensor(MXFP4.kvalues if code.shape.floating else plain)


@pytest.fixture(scope="module")
def eliminated():
    """A weight, its damped H, and how each column's error moves the best values of the others."""
    weight, h = problem(rows=16)
    h, pulls = damped(h, 0.03), []
    inverse = h.double().inverse().contiguous()
    for j in range(len(h)):
        pulls.append(inverse[:, j] / inverse[j, j])
        inverse -= torch.outer(pulls[j], inverse[j])
    return weight, h, pulls


@pytest.mark.parametrize("name", SCALAR_TYPES)
@pytest.mark.parametrize("span", [256, 512])
def test_the_sweep_equals_a_plain_unblocked_one(name, span, eliminated):
    """Given the sweep's scales, a column loop that solves for the best remaining weights picks the same levels."""
    code, (weight, h, pulls) = GGML[name], eliminated
    fields = sweep(weight.T, factor(h), code, span)
    offset = code.decode(fields | {"levels": torch.zeros_like(fields["levels"])}).double()
    scale = code.decode(fields | {"levels": torch.ones_like(fields["levels"])}).double() - offset
    levels = levels_of(code)
    ours, targets = code.decode(fields).double(), weight.T.double()
    for j in range(len(h)):
        distances = (levels[:, None] * scale[j] + offset[j] - targets[j]).abs()
        assert ((ours[j] - targets[j]).abs() <= distances.amin(0) + 0.01 * scale[j].abs()).all()  # but for ties
        targets -= torch.outer(pulls[j], targets[j] - ours[j])


def least_cost(name, targets, costs, shift):
    """Of 8 columns, in units of their scale, by trying every point with every sign."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    points = torch.from_numpy(kind.grid[0, 0]).double()
    if name.startswith("IQ1"):
        shifts = [shift] if name == "IQ1_S" else [-1, 1]
        return min(((targets - 8 * points - x) ** 2 @ costs).min() for x in shifts)
    width = points.shape[1]
    signs = torch.tensor([*itertools.product([1.0, -1.0], repeat=width)]).double()
    by_signs = [
        ((some - signs[:, None] * points) ** 2 @ weights).amin(1)
        for some, weights in zip(targets.split(width), costs.split(width), strict=True)
    ]
    totals, parity = by_signs[0], signs.prod(1)
    if width == 4:
        totals, parity = totals[:, None] + by_signs[1], parity[:, None] * parity
    return (totals if name.endswith("_S") else totals[parity > 0]).min()


@pytest.mark.parametrize("name", VECTOR_TYPES)
@pytest.mark.parametrize("span", [256, 512])
def test_each_run_takes_the_nearest_point_to_its_moved_targets(name, span):
    weight, h = problem(rows=3)
    code, h = GGML[name], damped(h, 0.03).double()
    factored = factor(h.float())
    fields = sweep(weight.T, factored, code, span)
    levels = fields["levels"].double()
    scale = code.decode(fields | {"levels": torch.ones_like(fields["levels"])}).double()
    errors = weight.T - levels * scale
    for start in range(0, 512, 56):
        run, row = slice(start, start + 8), start % 3
        shift = torch.linalg.solve(h[start:, start:], h[start:, :start] @ errors[:start, row])
        targets, costs = (weight[row, run] + shift[:8]) / scale[start, row], factored.cost[run].double()
        least = least_cost(name, targets, costs, (levels[start, row] + 4) % 8 - 4)
        assert float((targets - levels[run, row]) ** 2 @ costs) == pytest.approx(float(least), rel=2e-3)


def test_a_reordered_metric_is_that_of_the_reordered_h():
    class Spy:
        def settle(self, weights, metric):
            self.metric = metric
            return {"levels": weights}

    weight, h = problem(rows=2, columns=64)
    inner = torch.rand(4, 16, generator=torch.Generator().manual_seed(0)).argsort(1)
    order, h = (inner + 16 * torch.arange(4)[:, None]).flatten(), damped(h, 0.03)
    spy = Spy()
    assert torch.equal(Reordered(spy, inner).settle(weight.T, factor(h)[:])["levels"], weight.T)
    wanted = factor(h[order[:, None], order])[:]
    torch.testing.assert_close(spy.metric.feedback, wanted.feedback, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(spy.metric.cost, wanted.cost, atol=0, rtol=1e-3)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_descent_raises_no_rows_error_and_keeps_the_fields_storable(name):
    weight, h = problem()
    code, full = GGML[name], damped(h, 0.03)
    factored = factor(full)
    torch.testing.assert_close(diagonal_of(factored), full.diagonal())
    fields, costs = sweep(weight.T, factored, code), []
    for passes in (0, 1, 1):
        descend(fields, code, weight.T, h, full.diagonal(), passes)
        error = (code.decode(fields).T - weight).double()
        costs.append(((error @ full.double()) * error).sum(1))
    assert all((after <= 1.0001 * before).all() for before, after in itertools.pairwise(costs))
    assert costs[-1].sum() < 0.999 * costs[0].sum()
    stored = gguf.dequantize(code.pack(fields), gguf.GGMLQuantizationType[name])
    assert np.array_equal(stored, code.decode(fields).T.numpy())


@pytest.mark.parametrize("name", ["Q4_1", "IQ4_NL", "MXFP4"])
def test_descent_ends_where_no_single_level_can_improve(name):
    weight, h = problem(rows=8, columns=288)
    code, h = GGML[name], damped(h, 0.03)
    fields = code.settle(weight.T, Metric(torch.empty(0, 0), h.diagonal()))
    descend(fields, code, weight.T, h, h.diagonal(), 100)
    values = code.decode(fields)
    slopes = h @ (weight.T - values)
    for level in levels_of(code):
        move = code.decode(fields | {"levels": torch.full_like(fields["levels"], level)}) - values
        assert (2 * move * slopes <= 1.001 * move**2 * h.diagonal()[:, None] + 1e-6).all()


@pytest.mark.parametrize("name", ["Q4_1", "Q4_0"])
def test_descent_ends_at_the_least_squares_scales(name):
    weight, h = problem(rows=4, columns=96)
    code, h = GGML[name], damped(h, 0.03)
    fields = code.settle(weight.T, None)
    descend(fields, code, weight.T, h, h.diagonal(), 30)
    blocks, root = torch.eye(3).repeat_interleave(32, 0), torch.linalg.cholesky(h).T
    for row, levels, values in zip(weight, fields["levels"].T, code.decode(fields).T, strict=True):
        basis = torch.hstack([blocks * levels[:, None], blocks][: 1 + code.shape.offset])
        best = basis @ torch.linalg.lstsq(root @ basis, root @ row).solution
        assert cost(values - row, h) < 1.005 * cost(best - row, h)


@pytest.mark.parametrize("order", ["order()", "order(keep=[256, 32])", "order(keep=[256, 32, 16, 4])"])
@pytest.mark.parametrize("rounding", ["{}", "sweep({})"])
def test_a_grid_type_works_in_any_order(order, rounding):
    weight, _ = problem(rows=16)
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(2048, 512, generator=generator) * torch.rand(512, generator=generator).exp()
    rounding = rounding.format("restrict(ggml('IQ3_XXS'))")
    ordered, plain = (
        ((quantize_matrix(weight, inputs, f"fit_to('changed') >> {steps}") - weight) @ inputs.T).square().sum()
        for steps in (f"{order} >> {rounding}", rounding)
    )
    assert ordered < (1.2 if order == "order()" else 1.05) * plain  # a point cannot trade errors among equal columns


def test_mxfp4_with_tries_is_the_gguf_type_and_beats_the_plain_rule():
    weight, _ = problem()
    searched = quantize_matrix(weight, None, "MXFP4(tries=8, calibrated=False)")
    assert torch.equal(searched, encode("MXFP4", weight, None, 8).dense())
    assert (searched - weight).norm() < (quantize_matrix(weight, None, "MXFP4") - weight).norm()


@pytest.mark.parametrize("name", VECTOR_TYPES)
def test_values_are_linear_in_the_float16_scale(name):
    code = GGML[name]
    fields = code.settle(problem(rows=3)[0].T, None)
    assert fields["scale"].shape == (2, 3) and fields["scale"].dtype == torch.float16
    stored = gguf.dequantize(code.pack(fields | {"scale": -2 * fields["scale"]}), gguf.GGMLQuantizationType[name])
    assert np.array_equal(stored, -2 * code.decode(fields).T.numpy())


def tensors_in(path):
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def one_of_each(tmp_path_factory):
    """A model's folder, its 16-bit file, and a matrix of it for each type."""
    from support.tiny import save_model

    from lookatmyquant import convert

    folder = tmp_path_factory.mktemp("ggml")
    convert(save_model(folder / "model", num_hidden_layers=3), folder / "16.gguf")
    matrices = [name for name, x in tensors_in(folder / "16.gguf").items() if name.startswith("blk") and x.ndim == 2]
    return folder / "model", folder / "16.gguf", dict(zip(BLOCK_TYPES, matrices[: len(BLOCK_TYPES)], strict=True))


@pytest.fixture(scope="module")
def by_llama_quantize(llama_cpp, one_of_each):
    """Each type's weight, H and result. One run serves all, since llama.cpp is slow to set up its grids."""
    from support.oracle import write_imatrix

    _, path, matrices = one_of_each
    weights, imatrix, result = tensors_in(path), path.with_name("imatrix.gguf"), path.with_name("theirs.gguf")
    hs = {tensor: problem(columns=weights[tensor].shape[1])[1] for tensor in matrices.values()}
    write_imatrix(imatrix, {tensor: h.diagonal() for tensor, h in hs.items()})
    choices = [x for name, tensor in matrices.items() for x in ("--tensor-type", f"{tensor}={name.lower()}")]
    llama_cpp("llama-quantize", "--imatrix", imatrix, *choices, path, result, "Q8_0", 1)
    kinds, theirs = {t.name: t.tensor_type.name for t in gguf.GGUFReader(result).tensors}, tensors_in(result)
    return {kinds[tensor]: (weights[tensor], h, theirs[tensor]) for tensor, h in hs.items()}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_less_error_than_llama_quantize_with_the_same_importance(name, by_llama_quantize):
    weight, h, theirs = by_llama_quantize[name]
    diagonal = h.diagonal().diag()
    assert cost(encode(name, weight, Curvature(diagonal, 1e-3), 96).dense() - weight, diagonal) < cost(
        theirs - weight, diagonal
    )
    assert cost(encode(name, weight, Curvature(h, 0.008), 96).dense() - weight, h) < 0.5 * cost(theirs - weight, h)


def test_llama_cpp_computes_with_the_values_that_we_decode(llama_cpp, one_of_each):
    from support.oracle import logits
    from support.tiny import TEXT

    from lookatmyquant.formats.write import write_gguf
    from lookatmyquant.model.source import open_source

    folder, path, matrices = one_of_each
    weights = tensors_in(path)
    encoded = {tensor: encode(name, weights[tensor], None, 8) for name, tensor in matrices.items()}
    plain = {tensor: encode("F32", product.dense(), None, 8) for tensor, product in encoded.items()}

    def predictions(types, products):
        ours = path.with_name("ours.gguf")
        write_gguf(ours, open_source(folder), types, ((tensor, x.packed()) for tensor, x in products.items()), "Q8_0")
        return logits(llama_cpp, ours, TEXT[:200])[1].log_softmax(-1)

    wanted = predictions(dict.fromkeys(plain, "F32"), plain)
    found = predictions({tensor: name for name, tensor in matrices.items()}, encoded)
    assert (wanted.exp() * (wanted - found)).sum(-1).mean() < 2e-3  # llama.cpp rounds the inputs to 8 bits


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS"])
def test_rows_do_not_depend_on_their_neighbours_or_on_threads(name):
    weight, _ = problem(rows=200)
    code = dataclasses.replace(GGML[name], tries=8)
    whole = code.decode(code.settle(weight.T, None))
    assert torch.equal(code.decode(code.settle(weight[131:134].T, None)), whole[:, 131:134])
