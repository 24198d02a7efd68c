"""The methods on one matrix: against their authors' results, and against plain loops on other shapes."""

import ast
import inspect

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.feedback import correlated, gaussians, with_feedback
from support.programs import REFERENCE, blocked_gptq, cases, output_error, problem, unblocked_sparsegpt

from lookatmyquant.codes.float_formats import FLOATS
from lookatmyquant.codes.ggml import GGML
from lookatmyquant.errors import InputError
from lookatmyquant.grammar import methods
from lookatmyquant.grammar.curvature import Curvature
from lookatmyquant.grammar.encode import encode, quantize_matrix
from lookatmyquant.grammar.inputs import SHRINKAGE
from lookatmyquant.grammar.sweep import sweep
from lookatmyquant.grammar.text import read
from lookatmyquant.grammar.triangular import factor

CASES = cases("cases.json")
TOLERANCES = {"magnitude": 0, "wanda": 0, "mxfp4": 0, "nvfp4": 1e-6, "svd_llm": 1e-4}


def rows_that_agree(ours, theirs) -> float:
    """One weight on a rounding edge changes the rest of its row, so whole rows are compared."""
    return ((ours - theirs).abs().amax(1) < 1e-5).float().mean().item()


@pytest.mark.parametrize("name", CASES)
def test_the_authors_results(name):
    data = load_file(REFERENCE / "matrix.safetensors")
    result = quantize_matrix(data["weight"], data["inputs"], CASES[name])
    tolerance = TOLERANCES.get(CASES[name].partition("(")[0], 1e-5)
    assert (result - data[name]).abs().max() <= tolerance * data["weight"].abs().max()


def test_each_method_is_at_most_ten_lines():
    functions = [n for n in ast.walk(ast.parse(inspect.getsource(methods))) if isinstance(n, ast.FunctionDef)]
    lengths = {n.name: n.end_lineno - n.lineno + 1 for n in functions if not n.name.startswith("_")}
    assert {"rtn", "gptq", "awq", "svd", "svd_llm", "slicegpt", "magnitude", "wanda", "sparsegpt"} <= lengths.keys()
    assert max(lengths.values()) <= 10


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("bits", "group"), [(2, 64), (3, 48), (4, 7), (4, 192), (4, 300), (5, None), (3, 1000)])
def test_gptq_over_several_blocks_with_any_group(bits, group, act_order):
    weight, inputs = problem(40, 420)
    inputs[:, [3, 200]], weight[::2, [3, 200]] = 0, 0.3  # unused columns, which would set the range
    h = inputs.double().T @ inputs.double()
    order = h.diagonal().argsort(descending=True, stable=True) if act_order else torch.arange(420)
    wanted = blocked_gptq(weight.double()[:, order], h[order][:, order], bits, group)[:, order.argsort()]
    assert rows_that_agree(quantize_matrix(weight, inputs, methods.gptq(bits, group, act_order)), wanted) >= 0.9


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [("0.3", {"sparsity": 0.3}), ("pattern='4:8'", {"n": 4, "m": 8}), ("pattern='1:3'", {"n": 1, "m": 3})],
)
def test_sparsegpt_over_several_blocks(arguments, settings):
    weight, inputs = problem(70, 312)
    inputs[:, [3, 200]] = 0
    wanted = unblocked_sparsegpt(weight.double(), inputs.double().T @ inputs.double(), **settings)
    assert rows_that_agree(quantize_matrix(weight, inputs, f"sparsegpt({arguments})"), wanted) >= 0.9


def test_wanda_removes_the_earlier_column_on_a_tie():
    weight, inputs = torch.ones(2, 8), torch.ones(3, 8)
    assert quantize_matrix(weight, inputs, "wanda(0.4)")[0].tolist() == [0, 0, 0, 1, 1, 1, 1, 1]
    assert quantize_matrix(weight, inputs, "wanda(pattern='1:4')")[0].tolist() == [0, 1, 1, 1] * 2


@pytest.mark.parametrize("shape", [(24, 60), (60, 24)])
def test_svd_llm_is_the_whitened_truncation(shape):
    weight, inputs = problem(*shape)
    lower = torch.linalg.cholesky(inputs.double().T @ inputs.double())
    u, s, v = torch.linalg.svd(weight.double() @ lower)
    wanted = (u[:, :5] * s[:5]) @ v[:5] @ lower.inverse()
    assert (quantize_matrix(weight, inputs, "svd_llm(5)") - wanted).abs().max() < 1e-5
    assert (quantize_matrix(weight, None, "svd(100)") - weight).abs().max() < 1e-5


@pytest.mark.parametrize("type", ["integers(3)", "gaussian(3)", "floats('e2m1')", "levels([-2, 0.5, 1])"])
@pytest.mark.parametrize("span", [1, 32, 100])
def test_the_sweep_is_an_unblocked_one(type, span):
    code, weights, (covariance, _) = read(type).value, gaussians(80, 50), correlated(80)
    wanted = with_feedback(weights, covariance, 1, lambda targets, _: code.decode(code.settle(targets, None)))
    assert rows_that_agree(code.decode(sweep(weights, factor(covariance.float()), code, span)).T, wanted.T) >= 0.9


@pytest.mark.parametrize("type", ["e8(2)", "trellis(2, 8)"])
def test_the_span_does_not_matter_to_vector_codes(type):
    code, weights, (covariance, metric) = read(type).value, gaussians(96, 64), correlated(96)
    whole, parts = (
        code.decode(code.settle(weights, metric)),
        code.decode(sweep(weights, factor(covariance.float()), code, 32)),
    )
    assert rows_that_agree(parts.T, whole.T) >= 0.9


@pytest.mark.parametrize("columns", [1, 100, 1151])
def test_the_factor_inverts_h(columns):
    covariance, wanted = correlated(columns)
    metric = factor(covariance.float())[:]
    torch.testing.assert_close(metric.feedback, wanted.feedback, atol=1e-3, rtol=0)
    torch.testing.assert_close(metric.cost, wanted.cost, atol=0, rtol=1e-3)


@pytest.mark.parametrize(("format", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_small_floats_round_as_torchs_do(format, dtype):
    code = FLOATS[format]
    levels = code.table
    x = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, gaussians(999) * 30])[:, None]
    assert torch.equal(code.decode(code.settle(x, None)), x.to(dtype).float())


def test_better_methods_leave_less_error():
    weight, inputs = problem(64, 192)

    def errors(*programs):
        return [output_error(quantize_matrix(weight, inputs, program), weight, inputs) for program in programs]

    for found in errors("qtip(2)", "quip(2)", "lloyd_max(2)", "rtn(2, None)"), errors("awq(3, 64)", "rtn(3, 64)"):
        assert found == sorted(found)


@pytest.mark.parametrize(
    ("program", "most"), [("quip(2)", 0.091), ("qtip(2)", 0.074), ("qtip(3)", 0.020), ("qtip(4)", 0.0056)]
)
def test_error_on_unit_gaussians(program, most):
    weight = gaussians(256, 256)
    assert (quantize_matrix(weight, torch.eye(256), program) - weight).square().mean() <= most


@pytest.mark.parametrize("name", GGML)
def test_a_gguf_option_is_the_program_of_its_name(name):
    weight, inputs = problem(8, 512)
    encoded = encode(name, weight, Curvature(inputs.T @ inputs, SHRINKAGE), 8)
    assert len(encoded.nodes) == 1  # the order costs nothing
    assert rows_that_agree(encoded.dense(), quantize_matrix(weight, inputs, f"{name.lower()}(tries=8)")) >= 0.7


@pytest.mark.parametrize(
    "program", ["gptq(4, 32)", "sparsegpt()", "svd_llm(4)", "awq(4, 16)", "quip()", "Q4_0", "nvfp4"]
)
@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_singular_h_and_zero_rows_are_handled(program, tokens):
    weight, inputs = problem(16, 64, tokens=4)
    weight[3], inputs[tokens:] = 0, 0
    result = quantize_matrix(weight, inputs, program)
    assert (result - weight).norm() < weight.norm()
    assert not quantize_matrix(0 * weight, inputs, program).abs().gt(1e-6).any()


def test_numpy_and_batches_give_the_same_and_nothing_is_overwritten():
    weight, inputs = problem(8, 32, tokens=60)
    before = weight.clone(), inputs.clone()
    wanted = quantize_matrix(weight, inputs, "gptq(3, 16)")
    backwards = np.flipud(weight.double().numpy()[::-1].copy())
    assert torch.equal(quantize_matrix(backwards, inputs.view(3, 20, 32).numpy(), "gptq(3, 16)"), wanted)
    assert torch.equal(quantize_matrix(torch.nn.Parameter(weight), inputs, "gptq(3, 16)"), wanted)
    assert all(map(torch.equal, before, (weight, inputs)))


@pytest.mark.parametrize(
    ("weight", "inputs", "program", "message"),
    [
        (torch.ones(4), None, "rtn", r"\[rows, columns\]"),
        (torch.ones(0, 4), None, "rtn", "not empty"),
        ("text", None, "rtn", "array"),
        (torch.full((2, 4), torch.nan), None, "rtn", "NaN or infinity in the weight"),
        (torch.ones(2, 4), torch.full((2, 4), torch.inf), "gptq", "NaN or infinity in the inputs"),
        (torch.ones(2, 4), torch.full((2, 4), 1e30), "gptq", "do not fit in float32"),
        (torch.ones(2, 4), torch.ones(4, 2), "gptq", r"\[\.\.\., 4\]"),
        (torch.ones(2, 4), None, "gptq", "Give inputs"),
        (torch.ones(2, 4), torch.ones(1, 4), "gptq(damping=0)", "singular"),
        (torch.ones(2, 4), torch.ones(1, 4), "slicegpt", "whole model"),
        (torch.ones(2, 6), torch.ones(1, 6), "wanda(pattern='2:4')", "multiple of 4"),
        (torch.ones(2, 32), torch.ones(1, 32), "Q4_K", "multiple of 256"),
        (torch.ones(2, 32), torch.ones(1, 32), "qtip", "multiple of 16 rows"),
        (torch.ones(2, 4), None, "restrict(integers(4))", "needs a scale"),
        (torch.ones(2, 4), None, "sweep(rtn)", "needs data"),
        (torch.ones(2, 4), None, "magnitude >> rtn", "already restricted"),
        (torch.ones(2, 4), None, "truncate('rank', 1)", "must follow factor"),
        (torch.ones(2, 4), None, "on('q_proj', rtn)", "No matrix is named"),
    ],
)
def test_bad_input_is_refused(weight, inputs, program, message):
    with pytest.raises(InputError, match=message):
        quantize_matrix(weight, inputs, program)
