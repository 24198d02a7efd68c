"""Properties of the words: exact verbs are exact, storage is what it says, and any composition works or is refused."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.programs import problem

from lookatmyquant.codes.hadamard import mixed
from lookatmyquant.codes.packing import pack_bits, unpack_bits
from lookatmyquant.errors import InputError
from lookatmyquant.grammar.encode import quantize_matrix
from lookatmyquant.grammar.nodes import Link, node_of
from lookatmyquant.grammar.text import read
from lookatmyquant.grammar.word import WORDS

EXACT = {
    "split": ["split(5)", "split(None)"],
    "scale": [f"split(5) >> scale({by!r})" for by in ("range", "span", "largest", "exponent", "rms")]
    + ["scale('rms', per='matrix')", "split(4) >> scale('largest', stored='e4m3')"],
    "offset": ["offset"],
    "rescale": ["rescale(0.7)"],
    "rotate": [f"rotate({index!r}, {onto})" for index in ("in", "out") for onto in ("hadamard(3)", "'principal'")],
    "factor": ["factor", "fit_to('weights') >> factor"],
    "fold": ["rescale(0.3) >> fold('scale')", "rescale(0.3) >> fold('scale') >> fold('gain')"],
}
TYPES = [
    *("integers(1)", "integers(3)", "integers(11)", "gaussian(2)", "levels([-1, 0, 2])", "e8(3)", "trellis(3, 8)"),
    *("floats('e2m1')", "floats('e4m3')", "floats('bf16')", "floats('f32')", "ggml('Q5_1', 4)", "hadamard()"),
    *("sparse(0.3)", "sparse(0.99999, stored='f16')", "sparse(pattern='2:4', stored='bf16')"),
]
seeded = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def test_every_exact_verb_has_cases():
    assert EXACT.keys() == {name for name, definition in WORDS.items() if definition.kind == "exact"}


@pytest.mark.parametrize("steps", [steps for some in EXACT.values() for steps in some])
@seeded
@given(
    st.integers(1, 40), st.integers(1, 40), st.lists(st.sampled_from(EXACT["rotate"] + EXACT["rescale"]), max_size=2)
)
def test_exact_verbs_keep_the_output(steps, rows, columns, before):
    weight, inputs = problem(rows, columns, tokens=50, seed=rows)
    program = " >> ".join(["fit_to('original')", *before * ("fold" not in steps), steps])
    torch.testing.assert_close(quantize_matrix(weight, inputs, program), weight, atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [1, 7, 64, 192, 576, 960, 1536, 2560])
def test_the_hadamard_transform_is_orthogonal_and_flat(width):
    some = torch.eye(width)[:, :: max(1, width // 50)]
    matrix = mixed(some)
    torch.testing.assert_close(matrix.T @ matrix, torch.eye(some.shape[1]), atol=1e-5, rtol=0)
    torch.testing.assert_close(mixed(matrix), some, atol=1e-5, rtol=0)
    assert matrix.abs().max() <= ((1 if width.bit_count() == 1 else 2) / width) ** 0.5 + 1e-6


@seeded
@given(st.integers(1, 16), st.lists(st.integers(0, 2**16), min_size=1, max_size=30))
def test_bits_are_packed_as_one_long_number(width, numbers):
    values = np.array(numbers) % 2**width
    data = pack_bits(values, width)
    assert int.from_bytes(data, "little") == sum(int(value) << width * i for i, value in enumerate(values))
    assert unpack_bits(data, len(values), width).tolist() == values.tolist()


@pytest.mark.parametrize("type", TYPES)
def test_a_type_stores_what_it_says_and_gives_it_back(type):
    node = node_of(problem(32, 48)[0] * 40, read(type), Link("codes"))
    data = node.packed()
    assert len(data) == node.bytes
    assert torch.equal(node.code.unpack(data, *node.shape), node.values())
    with pytest.raises((ValueError, IndexError)):
        node.code.unpack(data[:-1], *node.shape)


def random_steps(choose: random.Random, depth: int = 0) -> str:
    simple = [
        *(steps for some in EXACT.values() for steps in some),
        *("split(16)", "split(1)", "scale('range')", "scale('rms', stored='f16')", "scale('span', stored='e8m0')"),
        *("order", "order([16, 8])", "clip(0.8)", "centre", "refit", "epsilon(1e-5)", "truncate('rank', 16)"),
        *("fit_to('weights')", "fit_to('changed')", "fold('gain')", "svd(16)", "rtn(3, 5)", "gptq(3, 8, True)"),
        *(f"restrict({type})" for type in TYPES),
        *(f"scale('rms') >> restrict({type})" for type in TYPES),
    ]

    def step() -> str:
        if depth > 1 or choose.random() < 0.75:
            return choose.choice(simple)
        a, b = random_steps(choose, depth + 1), random_steps(choose, depth + 1)
        around = f"sweep({a}, 24)", f"sweep({a} >> rtn)", f"on('*', {a})", f"each('joint', {a})"
        return choose.choice([*around, f"search([{a}, clip], {b})", f"search([clip, {a}], {b}, 'group')"])

    return " >> ".join(step() for _ in range(choose.randint(1, 3 - depth)))


def test_any_composition_works_or_is_refused():
    (weight, inputs), choose, worked = problem(16, 32, tokens=100), random.Random(0), 0
    for _ in range(1000):
        program = f"fit_to('changed') >> {random_steps(choose)}"
        try:
            result = quantize_matrix(weight, inputs, program)
        except InputError:
            continue
        worked += 1
        assert (result - weight).norm() < 3 * weight.norm(), program
    assert worked > 200
