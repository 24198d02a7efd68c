"""Stock layouts against llama-quantize itself."""

import math
import re
import subprocess

import gguf
import numpy as np
import pytest
from support import oracle
from support.bases import save_base
from support.families import TOKENIZERS, WRITTEN, save_config, save_family
from support.published import PUBLISHED
from support.tiny import save_model

from lookatmyquant.errors import InputError
from lookatmyquant.formats.contents import gguf_contents
from lookatmyquant.formats.write import convert, gguf_layout
from lookatmyquant.model.source import open_source, without_weights
from lookatmyquant.planning import RECIPES, Tensor, stock_bytes, stock_types

HEADS = 12
REPORT_LINE = re.compile(r"\] (\S+) +- \[.*type = +(\w+), size = .*?(?:\((\w+)\))?$", re.MULTILINE)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_metadata(layout):
    settings = {
        "block_count": layout.layers,
        "context_length": 64,
        "embedding_length": HEADS * 64,
        "feed_forward_length": 256,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS // layout.query_groups,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    return {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in settings.items()}


def write_zeros(layout, metadata, path):
    # A type depends on the length of the rows and not on their number, so two keep the file small.
    shapes = {tensor: (2, 2, tensor.shape[-1])[-len(tensor.shape) :] for tensor in layout.tensors}
    zeros = {
        t.name: np.zeros(shape, np.float32 if t.fixed in ("F16", "F32") else np.float16) for t, shape in shapes.items()
    }
    return oracle.write_file(path, metadata, zeros)


def write_importance(layout, path):
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["ones"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for piece in layout.pieces:
        experts = math.prod(piece.shape[:-2])
        writer.add_tensor(f"{piece.name}.in_sum2", np.ones((experts, piece.shape[-1]), np.float32))
        writer.add_tensor(f"{piece.name}.counts", np.ones((experts, 1), np.float32))
    finish(writer)
    return path


def assert_types_match(layout, llama_cpp, folder, metadata=None):
    model = write_zeros(layout, metadata or llama_metadata(layout), folder / "model.gguf")
    # The types depend only on whether there is an importance matrix.
    importance = write_importance(layout.model_copy(update={"tensors": layout.pieces[:1]}), folder / "importance.gguf")
    for recipe in RECIPES:
        arguments = ("llama-quantize", "--dry-run", "--imatrix", importance, model, recipe)
        try:
            ours = stock_types(layout, recipe)
        except InputError:
            with pytest.raises(AssertionError, match="no tensor type fallback"):
                llama_cpp(*arguments)
        else:
            report = REPORT_LINE.findall(llama_cpp(*arguments))
            assert ours == {name: (new or old).upper() for name, old, new in report}, recipe


@pytest.mark.parametrize(
    ("layers", "width", "hidden", "groups", "tied"),
    [
        (32, 256, 512, 4, False),
        (30, 256, 512, 3, True),
        (35, 256, 512, 1, False),
        (3, 256, 512, 4, True),
        (30, 576, 1536, 3, True),
        (32, 960, 2560, 4, False),
        (18, 384, 640, 1, False),
        (16, 256, 80, 1, True),
        (8, 80, 256, 1, False),
        (80, 256, 512, 4, False),
        (80, 256, 512, 3, True),
        (80, 384, 512, 3, True),
        (80, 256, 512, 1, False),
    ],
)
def test_every_recipe_has_llama_cpps_types(make_layout, llama_cpp, tmp_path, layers, width, hidden, groups, tied):
    layout = make_layout(layers=layers, width=width, hidden=hidden, groups=groups, tied=tied)
    assert_types_match(layout, llama_cpp, tmp_path)


def test_tensors_beyond_the_llama_set(make_layout, llama_cpp, tmp_path):
    layout = make_layout(layers=16, groups=4)
    kept = [t.model_copy(update={"name": t.name.replace("attn_v", "attn_qkv")}) for t in layout.tensors]
    extras = [
        Tensor(name="rope_freqs.weight", sources=(), shape=(32,), fixed="F32"),
        Tensor(name="position_embd.weight", sources=(), shape=(64, 256), fixed="F32"),
        Tensor(name="blk.0.attn_q.bias", sources=(), shape=(256,), fixed="F32"),
        Tensor(name="blk.0.ssm_alpha.weight", sources=(), shape=(4, 256)),
    ]
    layout = layout.model_copy(update={"tensors": (*kept, *extras)})
    assert_types_match(layout, llama_cpp, tmp_path)


def layout_of(source):
    return gguf_layout(source, [name for name, shape in source.shapes.items() if len(shape) > 1])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *PUBLISHED.values(),
        ("qwen2", {"num_hidden_layers": 80, "num_key_value_heads": 4}),
        ("qwen3", {"num_hidden_layers": 80}),
        ("qwen3_moe", {"num_hidden_layers": 17, "num_experts": 8}),
        ("gpt2", {"n_layer": 12}),
    ],
    ids=[*PUBLISHED, "qwen2 of 80 layers", "qwen3 of 80 layers", "eight experts", "gpt2"],
)
def test_every_family_has_llama_cpps_types(family, settings, llama_cpp, tmp_path):
    TOKENIZERS["gpt2"](tmp_path)
    save_config(tmp_path, family, **settings | {"vocab_size": 512})
    source = without_weights(tmp_path, family)
    assert_types_match(layout_of(source), llama_cpp, tmp_path, gguf_contents(source).metadata)


@pytest.mark.parametrize("family", WRITTEN[2:])
def test_every_familys_size(family, llama_cpp, tmp_path):
    source = open_source(save_family(tmp_path / "model", family))
    convert(source, tmp_path / "model.gguf")
    for recipe in ("Q4_K_M", "MXFP4_MOE"):
        llama_cpp("llama-quantize", tmp_path / "model.gguf", tmp_path / "out.gguf", recipe, 1)
        assert (tmp_path / "out.gguf").stat().st_size == stock_bytes(layout_of(source), recipe), recipe


@pytest.mark.parametrize(("family", "split_kv"), [("granite", True), ("deepseek_v3", True), ("deepseek_v3", False)])
def test_a_base_has_llama_cpps_types_and_size(family, split_kv, llama_cpp, tmp_path):
    model = save_family(tmp_path / "model", family)
    source = open_source(model, base=save_base(model, tmp_path / "base.gguf", split_kv=split_kv))
    assert_types_match(layout_of(source), llama_cpp, tmp_path, gguf_contents(source).metadata)
    llama_cpp("llama-quantize", source.base, tmp_path / "out.gguf", "Q4_0", 1)
    assert (tmp_path / "out.gguf").stat().st_size == stock_bytes(layout_of(source), "Q4_0")


def test_the_recipes_are_those_that_llama_quantize_lists(llama_cpp):
    with pytest.raises(AssertionError):  # help is a failing exit; the fixture still handles a missing program
        llama_cpp("llama-quantize", "--help")
    usage = subprocess.run(["llama-quantize", "--help"], capture_output=True, encoding="utf-8").stdout
    listed = re.findall(r"^ +(?:\d+ +or +)?([A-Z]\w+) +:", usage, re.MULTILINE)
    assert set(listed) == set(RECIPES)


def test_smollm2_sizes(make_layout):
    """The sizes of llama-quantize's files of SmolLM2-135M-Instruct are ours plus one header."""
    layout = make_layout(layers=30, width=576, hidden=1536, vocabulary=49152, groups=3)
    sizes = {"Q2_K": 88_201_760, "IQ4_XS": 90_897_440, "Q4_K_M": 105_454_112, "Q6_K": 138_382_880}
    assert len({size - stock_bytes(layout, recipe) for recipe, size in sizes.items()}) == 1


@pytest.mark.parametrize(("width", "tied"), [(256, True), (96, False)])
def test_sizes_of_real_files(llama_cpp, tmp_path, width, tied):
    settings = {"hidden_size": width, "intermediate_size": 256, "tie_word_embeddings": tied, "vocab_size": 4096}
    source = open_source(save_model(tmp_path / "model", **settings))
    layout = gguf_layout(source, [name for name, shape in source.shapes.items() if len(shape) == 2])
    model, out = tmp_path / "model.gguf", tmp_path / "out.gguf"
    convert(source, model)
    importance = write_importance(layout, tmp_path / "importance.gguf")
    # The codebooks of the smallest IQ types take seconds to set up; the test of types covers them.
    for recipe in ("TQ2_0", "Q2_K", "Q3_K_L", "IQ4_XS", "Q4_K_M", "Q5_1", "Q8_0", "BF16", "F32", "COPY"):
        for options in ((), ("--imatrix", importance)):
            llama_cpp("llama-quantize", *options, model, out, recipe, 1)
            # Those keys take a few hundred bytes, which is under 0.1% of any file over half a megabyte.
            assert 0 <= out.stat().st_size - stock_bytes(layout, recipe) <= (500 if options else 0), recipe
