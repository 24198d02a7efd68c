"""Writing, reading and inspecting, against the gguf package and llama-quantize."""

import json
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.oracle import decoded
from support.tiny import byte_level_tokenizer, edit_json, save_model, save_tokenizer, save_weights

from lookatmyquant.errors import InputError
from lookatmyquant.formats.contents import gguf_contents
from lookatmyquant.formats.inspection import inspect_gguf
from lookatmyquant.formats.read import read_weights
from lookatmyquant.formats.write import convert, gguf_layout, write_gguf
from lookatmyquant.model.source import Source, open_source

TYPES = gguf.GGMLQuantizationType
EMBEDDING, TABLE = "model.embed_tokens.weight", "token_embd.weight"


@pytest.fixture(scope="module")
def source(tiny_model) -> Source:
    return open_source(tiny_model)


@pytest.fixture(scope="module")
def sixteen(source, tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    convert(source, path)
    return path


def encode(source: Source, types: dict[str, str]) -> dict[str, np.ndarray]:
    slots = [slot for slot in gguf_contents(source).slots if slot.name in types]
    values = {slot.name: slot.take(source.tensor(slot.parameter)).float().numpy() for slot in slots}
    return {name: gguf.quantize(values[name], TYPES[kind]).view(np.uint8) for name, kind in types.items()}


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_types_has_the_layouts_size_and_reads_back(seed, tmp_path):
    # Odd sizes, so that tensors need padding.
    source = open_source(save_model(tmp_path, hidden_size=96, head_dim=32, vocab_size=515, attention_bias=True))
    generator = random.Random(seed)
    pieces = generator.sample([name for name, shape in source.shapes.items() if len(shape) == 2], 12)
    kinds = {name: generator.choice(["Q4_0", "Q4_1", "Q5_0", "Q8_0", "F16", "BF16"]) for name in pieces}
    types = {piece.name: kinds[piece.sources[0]] for piece in gguf_layout(source, pieces).pieces}
    encoded, path = encode(source, types), tmp_path / "a.gguf"
    write_gguf(path, source, types, encoded.items())

    layout, reader = gguf_layout(source, pieces), gguf.GGUFReader(path)
    planned = {tensor.name: tensor.fixed or types[tensor.name] for tensor in layout.tensors}
    assert {tensor.name: tensor.tensor_type.name for tensor in reader.tensors} == planned
    assert (reader.data_offset, path.stat().st_size) == (layout.header_bytes, layout.file_bytes(planned))

    expected = {name: source.tensor(name).float().numpy() for name in source.shapes}
    kinds |= {t.sources[0]: t.fixed for t in layout.tensors if t.fixed}
    expected |= {name: gguf.dequantize(gguf.quantize(expected[name], TYPES[k]), TYPES[k]) for name, k in kinds.items()}
    torch.testing.assert_close({n: w.numpy() for n, w in decoded(path, source).items()}, expected, rtol=0, atol=0)

    write_gguf(tmp_path / "b.gguf", source, types, [(n, p) for n in reversed(types) for p in np.split(encoded[n], [7])])
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()


def test_the_layout_lists_a_tied_table_once(source):
    layout = gguf_layout(source, [EMBEDDING])
    assert [(t.name, t.sources) for t in layout.pieces] == [("token_embd.weight", (EMBEDDING, "lm_head.weight"))]
    assert (layout.layers, layout.query_groups, len(layout.tensors)) == (2, 2, 20)


@pytest.mark.parametrize(
    ("label", "expected"), [(None, "MOSTLY_Q8_0"), ("Q4_K_M", "MOSTLY_Q4_K_M"), ("Q5_K", "MOSTLY_Q5_K_M")]
)
def test_file_type(label, expected, source, tmp_path):
    types = {s.name: "Q8_0" if "ffn" in s.name else "Q4_0" for s in gguf_contents(source).slots if len(s.shape) == 2}
    write_gguf(tmp_path / "a.gguf", source, types, encode(source, types).items(), label)
    assert inspect_gguf(tmp_path / "a.gguf").metadata["general.file_type"] == gguf.LlamaFileType[expected]


def test_a_missing_or_misshapen_piece_is_an_error(source, tmp_path):
    with pytest.raises(ValueError, match="never encoded"):
        write_gguf(tmp_path / "a.gguf", source, {TABLE: "Q8_0"}, [])
    with pytest.raises(ValueError, match="Q8_0"):
        write_gguf(tmp_path / "a.gguf", source, {TABLE: "Q8_0"}, encode(source, {TABLE: "Q4_0"}).items())


def test_convert_is_lossless(source, sixteen):
    assert list(inspect_gguf(sixteen).types) == ["BF16", "F32"]
    expected = {name: source.tensor(name).float() for name in source.shapes}
    torch.testing.assert_close(decoded(sixteen, source), expected, rtol=0, atol=0)


def test_convert_keeps_float32_where_float16_would_overflow(tmp_path):
    weights = load_file(save_model(tmp_path, dtype=torch.float32) / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights[EMBEDDING][0, 0] = -1e5
    save_file(weights, tmp_path / "model.safetensors")
    convert(open_source(tmp_path), tmp_path / "a.gguf")
    types = {tensor.name: tensor.type for tensor in inspect_gguf(tmp_path / "a.gguf").tensors}
    assert (types["token_embd.weight"], types["blk.0.attn_q.weight"]) == ("F32", "F16")


def test_the_card_is_carried_and_the_folder_is_not(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "private" / "Tiny-1M")
    card = "\ufeff---\nlicense: other\nlicense_name: tiny-1.0\nlanguage:\n- en\n- fr\n---\n# Tiny\n---\n"
    (folder / "README.md").write_text(card, encoding="utf-8", newline="\r\n")
    convert(open_source(folder), tmp_path / "a.gguf")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    found = [fields[f"general.{key}"].contents() for key in ("name", "license", "license.name", "languages")]
    assert found == ["Tiny-1M", "other", "tiny-1.0", ["en", "fr"]]
    assert b"private" not in (tmp_path / "a.gguf").read_bytes()


@pytest.mark.parametrize(("recipe", "error"), [("Q8_0", 0.01), ("Q4_K_M", 0.1), ("IQ4_XS", 0.1), ("Q2_K", 0.4)])
def test_llama_quantizes_files_are_read(recipe, error, source, sixteen, llama_cpp, tmp_path):
    path = tmp_path / "a.gguf"
    llama_cpp("llama-quantize", sixteen, path, recipe, 1)
    weights = decoded(path, source)
    assert weights.keys() == source.shapes.keys()
    for name, weight in weights.items():
        assert weight.dtype == torch.float32
        assert (weight - source.tensor(name)).norm() < error * weight.norm()

    inspection, reader = inspect_gguf(path), gguf.GGUFReader(path)
    assert [(t.name, t.type, t.shape, t.bytes, t.offset) for t in inspection.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.n_bytes, t.data_offset) for t in reader.tensors
    ]
    assert inspection.bits_per_weight == 8 * sum(t.n_bytes for t in reader.tensors) / source.parameters
    assert sum(total.weights for total in inspection.types.values()) == source.parameters


def test_a_head_of_its_own_is_read_for_a_tied_model(source, tmp_path):
    untied = open_source(save_model(tmp_path, tie_word_embeddings=False))
    convert(untied, tmp_path / "a.gguf")
    head = read_weights(tmp_path / "a.gguf", source).tensor("lm_head.weight")
    assert torch.equal(head, untied.tensor("lm_head.weight").float())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_hidden_layers": 1}, "extra tensor"),
        ({"num_hidden_layers": 3}, "has no blk.2"),
        ({"intermediate_size": 256}, "shape"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4}, "head_count"),
        ({"tie_word_embeddings": False}, "has no output.weight"),
    ],
)
def test_another_models_file_is_refused_at_the_call(settings, cause, sixteen, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_weights(sixteen, open_source(save_model(tmp_path, **settings)))


def test_another_vocabulary_is_refused(sixteen, tmp_path):
    save_tokenizer(tmp_path, byte_level_tokenizer())
    model = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    edit_json(tmp_path / "tokenizer.json", model=model)
    with pytest.raises(InputError, match="is 'a', not 'b'"):
        read_weights(sixteen, open_source(save_weights(tmp_path)))


def test_a_truncated_file_is_refused(source, sixteen, tmp_path):
    whole, header = sixteen.read_bytes(), inspect_gguf(sixteen).header_bytes
    for size in [0, 3, 10, 24, 1000, header - 40, header, len(whole) - 1]:
        (tmp_path / "a.gguf").write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"cut short|not a GGUF"):
            read_weights(tmp_path / "a.gguf", source)


def test_nan_in_a_file_is_refused(source, sixteen, tmp_path):
    (tmp_path / "a.gguf").write_bytes(sixteen.read_bytes()[:-4] + struct.pack("<f", float("nan")))
    with pytest.raises(InputError, match=r"output_norm\.weight"):
        decoded(tmp_path / "a.gguf", source)


def one_key(value: bytes) -> bytes:
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs", "not a GGUF"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "limit"),
        (one_key(struct.pack("<IQ", 8, 2**60)), "cut short"),
        (one_key(struct.pack("<IIQ", 9, 8, 2**60)), "limit"),
        (one_key(struct.pack("<IIQ", 9, 6, 2**60)), "cut short"),
        (one_key(struct.pack("<IIQ", 9, 9, 1) * 100), "nested"),
    ],
)
def test_a_header_that_is_not_real_is_refused(content, cause, tmp_path):
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        inspect_gguf(tmp_path / "a.gguf")


def test_random_damage_is_refused_or_harmless(source, sixteen, tmp_path):
    path, generator, refused = shutil.copyfile(sixteen, tmp_path / "a.gguf"), random.Random(0), 0
    header = sixteen.read_bytes()[: inspect_gguf(sixteen).header_bytes]
    for _ in range(600):
        damaged = bytearray(header)
        damaged[generator.randrange(-1800, 1000)] = generator.choice([0, 1, 8, 9, 255, generator.randrange(256)])
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            inspect_gguf(path).model_dump_json()
            assert {name: weight.shape for name, weight in decoded(path, source).items()} == source.shapes
        except InputError:
            refused += 1
    assert refused > 200


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.gguf"):
        with pytest.raises(InputError, match="There is no file"):
            inspect_gguf(path)


def test_inspect_reads_the_gguf_packages_files(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "other")
    writer.add_custom_alignment(64)
    writer.add_int64("negative", -5)
    writer.add_array("short", [True, False])
    writer.add_array("long", [0.5] * 100)
    writer.add_array("words", ["é"] * 100)
    writer.add_tensor("odd", np.zeros(3, np.float16))
    writer.add_tensor("stack", np.zeros((2, 3, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    inspection = inspect_gguf(tmp_path / "a.gguf")
    shown = [inspection.metadata[key] for key in ("negative", "short", "long", "words")]
    assert shown == [-5, [True, False], "[100 float32 values]", "[100 strings]"]
    assert [(t.shape, t.offset - inspection.header_bytes) for t in inspection.tensors] == [((3,), 0), ((2, 3, 4), 64)]


def test_inspecting_does_not_import_torch():
    code = "import sys, lookatmyquant.formats.inspection; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
