"""A damaged GGUF, native, MLX or sharded file, or program, is refused or works. It never gives a traceback."""

import json
import math
import os
import random
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from support.fuzz import capped_memory, damaged_bytes, damaged_json, survives
from support.tiny import edit_json, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.codes.packing import BitFields
from lookatmyquant.formats.header import MAX_STRING_BYTES, Entry, aligned, pack_header, read_header
from lookatmyquant.formats.mlx import read_mlx
from lookatmyquant.formats.native.decode import bytes_of, code_of
from lookatmyquant.formats.native.header import StoredParameter, entry
from lookatmyquant.formats.native.read import contents
from lookatmyquant.formats.read import read_weights
from lookatmyquant.grammar.text import parse
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stored import Stored, list_tensors
from lookatmyquant.runtime.loading import _matrix

FIXTURES = Path(__file__).parent / "fixtures"
SIZES = {"BF16": 2, "F16": 2, "F32": 4, "U32": 4, "U8": 1, "I64": 8, "F8_E4M3": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return open_source(save_model(tmp_path_factory.mktemp("fuzz"), hidden_size=64, intermediate_size=64))


def decodes(weights, source):
    for name, shape in source.shapes.items():
        assert (values := weights.tensor(name)).shape == shape and values.isfinite().all()


def test_split_gguf(source, tmp_path):
    parts = list(map(Path, lookatmyquant.convert(source.folder, tmp_path / "a.gguf", split_size="80KB").parts))
    originals = {part: (part.read_bytes(), read_header(part)) for part in parts}
    values = [0, 1, 70_000, -1.5, True, "", "2", [], ["a"], np.zeros(0, np.uint8), np.ones(3), np.int64(-1)]

    def rewritten(data, header, generator):
        metadata, entries = dict(header.packed), list(header.entries.values())
        if generator.random() < 0.4 or not entries:
            metadata[generator.choice([*metadata, "general.alignment"])] = generator.choice(values)
        else:
            old = entries.pop(generator.randrange(len(entries)))
            shape = generator.choice([old.shape[::-1], (1, *old.shape), (0, 32), (2**40, 0), (math.prod(old.shape),)])
            kind = GGMLQuantizationType(generator.choice(list(GGML_QUANT_SIZES)))
            name = generator.choice(["output.weight", "token_embd.weight", "rope_freqs.weight"])
            changes = [{"shape": shape}, {"type": kind}, {"type": kind}, {"name": name}, {"offset": 0}]
            entries.append(replace(old, **generator.choice(changes)))
        return pack_header(metadata, entries) + data[header.data_start :]

    def trial(generator):
        data, header = originals[part := generator.choice(parts)]
        plain = generator.random() < 0.3
        part.write_bytes(
            damaged_bytes(data, generator, header.data_start) if plain else rewritten(data, header, generator)
        )
        try:
            lookatmyquant.inspect(generator.choice(parts)).model_dump_json()
            decodes(read_weights(parts[0], source), source)
        finally:
            part.write_bytes(data)

    assert len(parts) > 2
    survives(trial, 100)


def test_a_damaged_length_in_a_large_file_is_not_followed(tmp_path):
    header = pack_header({"k": "v"}, [Entry("a", GGMLQuantizationType.F32, (2**26,), 0)])
    (path := tmp_path / "a.gguf").write_bytes(header[:24] + (MAX_STRING_BYTES + 1).to_bytes(8, "little") + header[32:])
    os.truncate(path, aligned(2**27))
    with capped_memory(), pytest.raises(InputError, match="string over the limit"):
        lookatmyquant.inspect(path)


@pytest.mark.parametrize("version", [1, 2])
def test_any_change_to_a_native_file_is_refused_or_changes_nothing(version, tmp_path):
    data = (original := FIXTURES / f"native-{version}.lamq").read_bytes()
    with contents(original) as wanted:
        pass
    for seed in range(40):
        generator = random.Random(seed)
        (path := tmp_path / "a.lamq").write_bytes(damaged_bytes(data, generator))
        with suppress(InputError):
            lookatmyquant.inspect(path)
        with capped_memory(), suppress(InputError), contents(path) as found:
            assert all(torch.equal(found.tensor(name), wanted.tensor(name)) for name in wanted.parameters)


def test_native_nodes(tmp_path):
    """Past the checksum. A kernel that read out of bounds would not agree with the plain decoder."""
    originals = []
    for version in (1, 2):
        with contents(FIXTURES / f"native-{version}.lamq") as weights:
            originals += [(weights, name) for name, each in weights.parameters.items() if len(each.shape) == 2]
    types = sorted({node.type for weights, name in originals for node in weights.parameters[name].nodes})

    def refilled(node, old, generator):
        """Bytes of the length that the node now needs, where that is known."""
        count = math.prod(node.shape)
        with suppress(ValueError):
            if isinstance(code := code_of(node.type), BitFields) and count < 2**20:
                size = sum(
                    -(-(node.shape[0] // code.columns_an_entry) * node.shape[1] * n // 8) for n in code.widths.values()
                )
                return generator.randbytes(size)
        return old

    def trial(generator):
        weights, name = generator.choice(originals)
        nodes = [node.model_dump(mode="json") for node in weights.parameters[name].nodes]
        arrays = [bytes_of(array).tobytes() for array in weights.nodes(name)]
        for _ in range(generator.choice([1, 1, 2])):
            at, roll = generator.randrange(len(nodes)), generator.random()
            if roll < 0.3:
                nodes[at] = nodes[at] | {"type": generator.choice(types)}
            elif roll < 0.55:
                other, its = generator.choice(originals)
                i = generator.randrange(len(other.parameters[its].nodes))
                nodes.insert(at + 1, other.parameters[its].nodes[i].model_dump(mode="json"))
                arrays.insert(at + 1, bytes_of(other.nodes(its)[i]).tobytes())
            elif roll < 0.7 and arrays[at]:
                arrays[at] = damaged_bytes(arrays[at], generator)
            else:
                nodes[at] = damaged_json(nodes[at], generator)
        try:
            text = json.dumps({"shape": weights.parameters[name].shape, "nodes": nodes})
            parameter = StoredParameter.model_validate_json(text, strict=True)
        except ValueError as error:
            raise InputError from error
        if generator.random() < 0.7:
            arrays = [refilled(node, old, generator) for node, old in zip(parameter.nodes, arrays, strict=True)]
        (path := tmp_path / "arrays").write_bytes(b"".join(arrays))
        starts = np.cumsum([0, *map(len, arrays)]).tolist()
        stored = {entry(name, i): Stored(path, starts[i], "U8", (len(x),)) for i, x in enumerate(arrays)}
        weights = replace(weights, path=path, parameters={name: parameter}, arrays=stored)
        matrix, x = None, torch.ones(1, parameter.shape[1])
        with suppress(InputError):
            matrix, _ = _matrix(weights, name, False)
        dense = weights.tensor(name)
        if matrix and (largest := float(dense.abs().max())) < 1e30:
            torch.testing.assert_close(matrix.dense(), dense, rtol=0, atol=1e-4 * largest)
            torch.testing.assert_close(matrix.times(x), x @ dense.T, rtol=0, atol=1e-2 * largest)

    survives(trial, 200)


def write_safetensors(path, tensors, generator):
    """One tensor changes, and the file stays whole, so that the library passes it on."""
    name = generator.choice(list(tensors))
    kind, shape = tensors[name]
    shapes = [
        shape,
        shape[::-1],
        (),
        (0,),
        (*shape[:-1], 0),
        (*shape[:-1], 3),
        (1, *shape),
        (*shape[:-1], 2 * shape[-1]),
    ]
    changed = (generator.choice(list(SIZES)), shape) if generator.random() < 0.4 else (kind, generator.choice(shapes))
    tensors = {**tensors, generator.choice([name] * 5 + ["lm_head.weight", f"{name}_scale_inv"]): changed}
    header, data = {}, b""
    for key, (kind, shape) in tensors.items():
        more = bytes([255 * (key == name and generator.random() < 0.3)]) * (SIZES[kind] * math.prod(shape))
        header[key] = {"dtype": kind, "shape": shape, "data_offsets": [len(data), len(data) + len(more)]}
        data += more
    text = json.dumps(header).encode()
    whole = len(text).to_bytes(8, "little") + text + data
    path.write_bytes(damaged_bytes(whole, generator, len(text)) if generator.random() < 0.15 else whole)


def test_mlx(source, tmp_path):
    shutil.copy(source.folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization={"bits": 4, "group_size": 32})
    tensors = {name: ("F16", shape) for name, shape in source.shapes.items()}
    for name, (rows, columns) in ((name, shape) for name, shape in source.shapes.items() if shape[1:]):
        tensors[name] = "U32", (rows, columns // 8)
        tensors |= {name.replace("weight", part): ("F16", (rows, columns // 32)) for part in ("scales", "biases")}

    def trial(generator):
        write_safetensors(tmp_path / "model.safetensors", tensors, generator)
        decodes(read_mlx(tmp_path, source), source)

    survives(trial, 60)


def test_shards(source, tmp_path):
    folder = shutil.copytree(source.folder, tmp_path / "model")
    whole = (folder / "model.safetensors").rename(folder / "a.safetensors")
    tensors = {name: (tensor.kind, tensor.shape) for name, tensor in list_tensors(whole).items()}
    index = {"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(tensors, "a.safetensors")}

    def trial(generator):
        write_safetensors(whole, tensors, generator)
        listed = damaged_json(index, generator) if generator.random() < 0.4 else index
        (folder / "model.safetensors.index.json").write_text(json.dumps(listed), encoding="utf-8")
        decodes(open_source(folder), source)

    survives(trial, 30)


def test_programs():
    texts = ["gptq(3, 40, act_order=True)", "sparsegpt(pattern='2:4')", "slicegpt", "awq(4, 32)", "qtip(2, 8)", "nvfp4"]
    texts += [str(parse(text).value) for text in texts] + ["restrict(levels([-1, 0.5, 2e3]))"]
    pieces = [*"()[],='-.é\n#*0", ">>", "None", "1e999", "9" * 12, "rtn", "integers(4)", "'in'"]

    def trial(generator):
        at = generator.randrange(len(text := generator.choice(texts)))
        program = parse(text[:at] + generator.choice(pieces) + text[at + generator.choice([0, 1, 1, 2, 5]) :])
        assert parse(str(program)) == program

    assert parse("RTN(Bits=3) >> restrict(floats('BF16'))") == parse("rtn(bits=3) >> restrict(floats('bf16'))")
    survives(trial, 400)
