import json
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from support.programs import load_dense, native_tokenizer, native_weights
from support.tiny import TEXT, byte_level_tokenizer, edit_json, save_model, save_tokenizer, save_weights
from transformers import LlamaForCausalLM

import lookatmyquant
from lookatmyquant.api.candidates import open_candidate
from lookatmyquant.errors import InputError
from lookatmyquant.formats.native import read as native
from lookatmyquant.formats.native.header import KEY, inspect_native
from lookatmyquant.formats.native.read import BLANK
from lookatmyquant.formats.native.write import NativeFile
from lookatmyquant.machine.resources import CPU
from lookatmyquant.model.checkpoint import HEAD
from lookatmyquant.model.network import holding
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import ENTRY, Batch
from lookatmyquant.model.stored import Stored

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"hidden_size": 64, "intermediate_size": 96}
TOKENS = torch.randint(512, (4, 64), generator=torch.Generator().manual_seed(0))
Q = "model.layers.0.self_attn.q_proj.weight"
TABLE = "model.embed_tokens.weight:0"
OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("native"), **SMALL)
    edit_json(folder / "generation_config.json", max_new_tokens=3, min_new_tokens=3)
    return open_source(folder)


def written(source, program, path):
    return lookatmyquant.run(source.folder, path, program=program, calibration=TOKENS)


def scored(path, tokens=TOKENS):
    """The logits as `eval` works them out."""
    (weights, stack), batch = native_weights(path, CPU), Batch(tokens)
    for step in range(ENTRY, stack.head + 1):
        with holding(stack, weights, step, tokens.unique() if step == ENTRY else None):
            batch = stack.run(step, batch)
    return batch.hidden.unflatten(0, tokens.shape)


@pytest.fixture(scope="module")
def files(source, tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp("files") / "model.lamq" for name in ("rtn", "slicegpt")}
    for name, path in paths.items():
        written(source, name, path)
    return paths


@pytest.mark.parametrize(
    "program",
    [
        *("gptq(3, 40, act_order=True)", "awq(4, 32)", "svd_llm(8)", "sparsegpt(pattern='2:4')", "magnitude", "mxfp4"),
        *("nvfp4", "quip(3)", "qtip(2, 8)", "lloyd_max(5)", "IQ4_NL(4)", "F16", "slicegpt", "slicegpt >> gptq(4, 16)"),
        "rotate('in', 'principal') >> truncate('rank', keep=0.5) >> rtn",
    ],
)
def test_a_file_has_its_price_and_holds_what_the_program_made(source, program, tmp_path, monkeypatch):
    path, made, add = tmp_path / "model.lamq", {}, NativeFile.add
    monkeypatch.setattr(NativeFile, "add", lambda *arguments: made.update([arguments[1:]]) or add(*arguments))
    ran = written(source, program, path)
    sizes = {tensor.name: tensor.bytes for tensor in inspect_native(path).tensors}
    assert 8 * sum(sizes.values()) / source.parameters == ran.bits_per_weight

    model = load_dense(path)
    assert Q in made
    for name, product in made.items():
        assert sizes[name] == product.bytes
        torch.testing.assert_close(model.get_parameter(name), product.dense().squeeze(1), atol=1e-6, rtol=0)
    torch.testing.assert_close(scored(path), model(TOKENS).logits, atol=1e-4, rtol=0)
    model, dense = lookatmyquant.load(path), model
    torch.testing.assert_close(model(TOKENS).logits, dense(TOKENS).logits, atol=1e-4, rtol=0)
    generated = model.generate(TOKENS[:1, :5])  # the generation config asks for three tokens
    assert torch.equal(model.generate(TOKENS[:1, :5], use_cache=False), generated)
    assert generated.shape == (1, 8)


@pytest.mark.parametrize("file", ["rtn", "slicegpt"])
def test_opening_decodes_nothing_and_a_table_is_read_by_rows(files, file, monkeypatch):
    state, rows, read, real = load_dense(files[file]).state_dict(), torch.tensor([3, 4, 500]), [], Stored.read
    monkeypatch.setattr(native.NativeWeights, "tensor", None)
    weights, _ = native_weights(files[file], CPU)
    monkeypatch.undo()
    assert torch.equal(weights.tensor(Q, slice(5, 9)), state[Q][5:9])
    monkeypatch.setattr(Stored, "read", lambda *arguments: read.append(len(t := real(*arguments))) or t)
    for name in "model.embed_tokens.weight", HEAD:
        assert torch.equal(weights.tensor(name, rows), state[name][rows])
    assert read == [3, 3]


def test_codes_are_bit_packed_and_the_rest_keeps_its_type(files):
    tensors = {tensor.name: tensor for tensor in inspect_native(files["rtn"]).tensors}
    assert (tensors[Q].type, tensors[Q].bytes) == ("integers(4)", (64 * 64 * 4 + 64 * (32 + 4)) // 8)
    table = tensors["model.embed_tokens.weight"]
    assert (table.type, table.bytes) == ("floats('bf16')", 512 * 64 * 2)
    stored = torch.from_numpy(np.fromfile(files["rtn"], np.uint8, table.bytes, offset=table.offset))
    assert torch.equal(stored.view(torch.bfloat16).float(), load_dense(files["rtn"]).lm_head.weight.flatten())


def test_the_same_run_gives_the_same_bytes(source, files, tmp_path):
    written(source, "slicegpt", tmp_path / "again.lamq")
    assert (tmp_path / "again.lamq").read_bytes() == files["slicegpt"].read_bytes()


def test_the_tokenizer_comes_with_it(source, files, tmp_path):
    tokenizer = native_tokenizer(files["rtn"])
    assert tokenizer(TEXT).input_ids == source.tokenizer(TEXT).input_ids
    assert tokenizer.chat_template == source.tokenizer.chat_template
    open_candidate(files["rtn"], open_source(save_model(tmp_path, seed=1, **SMALL)), None)
    save_tokenizer(tmp_path, byte_level_tokenizer(400))
    for other in tmp_path, save_weights(tmp_path / "larger", vocab_size=600, **SMALL):
        with pytest.raises(InputError, match="another vocabulary"):
            open_candidate(files["rtn"], open_source(other), None)


def test_inspecting_does_not_import_torch(files):
    code = "import sys, pathlib, lookatmyquant.formats.native.header as h; h.inspect_native(pathlib.Path(sys.argv[1]))"
    command = [sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)", files["rtn"]]
    assert subprocess.run(command).returncode == 0


def test_format_1_still_opens():
    """The fixture has every type and every kind of node; the logits were saved when it was made."""
    wanted = torch.tensor(json.loads((FIXTURES / "native-1.json").read_text(encoding="utf-8")))
    found = load_dense(FIXTURES / "native-1.lamq")(torch.arange(16)[None]).logits[0, -1]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    found = scored(FIXTURES / "native-1.lamq", torch.arange(16)[None])[0, -1]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dense", [False, True])
def test_format_2_still_opens(dense):
    """The fixture has every width of trellis, buckets and a quantized cache."""
    wanted = torch.tensor(json.loads((FIXTURES / "native-2.json").read_text(encoding="utf-8")))
    with torch.no_grad():
        found = lookatmyquant.load(FIXTURES / "native-2.lamq", dense=dense)(torch.arange(0, 512, 32)[None]).logits
    torch.testing.assert_close(found[0, -1, ::32], wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: b"", "not a native file"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"GGUF" + data[4:], "not a native file"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b"integers(4)", b"gaussian(4)"), "checksum"),
        (lambda data: data.replace(b'format\\":2', b'format\\":3'), "Upgrade"),
        (lambda data: data.replace(KEY.encode(), b"x" * len(KEY)), "plain safetensors"),
    ],
)
def test_damage_is_refused(files, harm, message, tmp_path):
    (tmp_path / "bad.lamq").write_bytes(harm(files["rtn"].read_bytes()))
    with pytest.raises(InputError, match=message):
        load_dense(tmp_path / "bad.lamq")
    with pytest.raises(InputError, match=message):
        native_weights(tmp_path / "bad.lamq", CPU)


def edited(original, edit, path):
    """With a right checksum."""
    with safe_open(original, "numpy") as opened:
        manifest, names = json.loads(opened.metadata()[KEY]), opened.offset_keys()
        arrays = {name: opened.get_tensor(name).copy() for name in names}
    edit(manifest, arrays)
    text = json.dumps(manifest | {"checksum": BLANK}, separators=(",", ":"))
    checksum = zlib.crc32(text.encode() + b"".join(array.tobytes() for array in arrays.values()))
    save_file(arrays, path, {KEY: json.dumps(manifest | {"checksum": f"{checksum:08x}"})})
    return path


def with_config(**fields):
    def edit(manifest, arrays):
        text = json.dumps(json.loads(arrays["file:config.json"].tobytes()) | fields)
        arrays["file:config.json"] = np.frombuffer(text.encode(), np.uint8)

    return edit


def with_node(place, **fields):
    return lambda manifest, arrays: manifest["parameters"][Q]["nodes"][place].update(fields)


def narrower_q(manifest, arrays):
    manifest["parameters"][Q].update(shape=[64, 24])
    with_node(0, shape=[24, 64])(manifest, arrays)
    arrays[f"{Q}:0"] = arrays[f"{Q}:0"][: 24 * 64 * 2]


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("rtn", with_node(0, type="integers(3)"), "do not take"),
        ("rtn", with_node(0, type="levels([0, 1, 2, 3, 4, 5, 6, 7, 8])"), "damaged"),
        ("rtn", with_node(0, type="rtn()"), "not a type"),
        ("rtn", with_node(0, type="print(1)"), "not a word"),
        ("rtn", with_node(2, shape=[2, 32]), "do not make up"),
        ("rtn", lambda manifest, arrays: arrays[f"{Q}:2"].fill(255), "NaN"),
        ("rtn", lambda manifest, arrays: manifest["files"].append("../outside.json"), "pattern"),
        ("rtn", lambda manifest, arrays: arrays.pop(f"{Q}:1"), "not those that its manifest lists"),
        ("rtn", with_config(num_hidden_layers=3), "not those that its config describes"),
        ("rtn", with_config(model_type="own", auto_map=OWN_CODE), "never run"),
        ("rtn", lambda manifest, arrays: manifest["files"].append("own.py"), "pattern"),
        ("rtn", lambda manifest, arrays: arrays.update({TABLE: arrays[TABLE][:-2]}), "do not take"),
        ("slicegpt", with_config(num_hidden_layers=3), "not those that its config describes"),
        ("slicegpt", with_config(model_type="gpt2"), "cannot have shortcuts"),
        ("slicegpt", narrower_q, "do not agree"),
    ],
)
def test_an_inconsistent_file_is_refused_even_with_a_right_checksum(files, file, edit, message, tmp_path):
    path = edited(files[file], edit, tmp_path / "bad.lamq")
    for reader in lookatmyquant.load, load_dense, scored:
        with pytest.raises(InputError, match=message):
            reader(path)


def test_code_that_a_config_names_is_never_run(files, tmp_path, monkeypatch):
    """It is put wherever it might be looked for: on the path, in the working folder, and beside the config."""
    code, describe = f"open({str(tmp_path / 'ran')!r}, 'w').close()", native.without_weights

    def beside_the_config(folder, name):
        (folder / "own.py").write_text(code, encoding="utf-8")
        return describe(folder, name)

    (tmp_path / "own.py").write_text(code, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(native, "without_weights", beside_the_config)
    path = edited(files["rtn"], with_config(auto_map=OWN_CODE), tmp_path / "own.lamq")
    assert type(load_dense(path)) is LlamaForCausalLM
    assert torch.equal(scored(path), scored(files["rtn"]))
    assert not (tmp_path / "ran").exists()
