"""Made-up Llama layouts and profiles, which need no model."""

import math

import numpy as np
import pytest

from lookatmyquant.planning import Calibration, Effort, Layout, ModelId, Option, Profile, Tensor, fitting_types


def llama_layout(layers=2, width=256, hidden=512, vocabulary=320, groups=1, tied=True):
    table_sources = ("model.embed_tokens.weight", "lm_head.weight")
    tensors = [Tensor(name="token_embd.weight", sources=table_sources[: 1 + tied], shape=(vocabulary, width))]
    if not tied:
        tensors.append(Tensor(name="output.weight", sources=table_sources[1:], shape=(vocabulary, width)))
    tensors.append(Tensor(name="output_norm.weight", sources=("model.norm.weight",), shape=(width,), fixed="F32"))
    parts = [
        ("attn_norm", "input_layernorm", (width,)),
        ("attn_q", "self_attn.q_proj", (width, width)),
        ("attn_k", "self_attn.k_proj", (width // groups, width)),
        ("attn_v", "self_attn.v_proj", (width // groups, width)),
        ("attn_output", "self_attn.o_proj", (width, width)),
        ("ffn_norm", "post_attention_layernorm", (width,)),
        ("ffn_gate", "mlp.gate_proj", (hidden, width)),
        ("ffn_up", "mlp.up_proj", (hidden, width)),
        ("ffn_down", "mlp.down_proj", (width, hidden)),
    ]
    tensors += [
        Tensor(
            name=f"blk.{layer}.{name}.weight",
            sources=(f"model.layers.{layer}.{source}.weight",),
            shape=shape,
            fixed="F32" if len(shape) == 1 else None,
        )
        for layer in range(layers)
        for name, source, shape in parts
    ]
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return Layout(header_bytes=4096, parameters=parameters, layers=layers, query_groups=groups, tensors=tuple(tensors))


def random_profile(layout, calibrated=True):
    """Damage falls fourfold with each bit, with noise enough that some options are not worth their bytes."""
    rng = np.random.default_rng(0)

    def options(piece):
        weights, sensitivity = math.prod(piece.shape), rng.lognormal()
        for name in fitting_types(piece):
            size = piece.bytes_as(name)
            damage = sensitivity * rng.lognormal(sigma=0.3) * 4.0 ** (-8 * size / weights)
            yield Option(program=name, bytes=size, damage=damage, decode_ops=weights)

    tokens = rng.integers(300, size=(3, 8), dtype=np.int32)
    weighing = {"emphasis": {"q": np.float16(tokens[:2] % 5 - 2)}, "damping": {"q": 0.125}, "lookup": 0.2}
    return Profile(
        model=ModelId(name="example/tiny", revision=None, fingerprint="0123abcd"),
        layout=layout,
        effort=Effort.default,
        seed=0,
        options={piece.name: tuple(options(piece)) for piece in layout.pieces},
        calibration=Calibration(origin="random tokens", fit=tokens[:2], check=tokens[2:], **weighing)
        if calibrated
        else None,
    )


@pytest.fixture(scope="session")
def make_layout():
    return llama_layout


@pytest.fixture(scope="session")
def make_profile():
    return random_profile


@pytest.fixture(scope="session")
def profile():
    return random_profile(llama_layout())
