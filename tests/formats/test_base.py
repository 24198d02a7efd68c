"""Matching a base to a model, against llama.cpp and against bases whose layout is known."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.bases import save_base
from support.families import reference, save_family
from support.tiny import TEXT, save_model

from lookatmyquant import progress
from lookatmyquant.errors import InputError
from lookatmyquant.formats.bases.mapping import KEY
from lookatmyquant.formats.contents import gguf_contents
from lookatmyquant.formats.read import read_weights
from lookatmyquant.formats.write import convert, gguf_layout, write_gguf
from lookatmyquant.model.checkpoint import HEAD
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stored import Stored

UP, DOWN, TABLE = "blk.0.ffn_up.weight", "blk.0.ffn_down.weight", "token_embd.weight"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("granite"), "granite", attention_bias=True)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


@pytest.fixture
def gpt_oss(tmp_path):
    return save_family(tmp_path / "model", "gpt_oss")


def values(path):
    return {t.name: np.array(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}


def round_trip(model, base):
    """Our 16-bit file has the base's values, and reads back as the model with and without the base."""
    source, path = open_source(model, base=base), base.with_name("ours.gguf")
    convert(source, path)
    torch.testing.assert_close(values(path), values(base), rtol=2**-8, atol=1e-7)
    for opened in (source, open_source(model)):
        weights = read_weights(path, opened)
        for name in {*source.shapes, HEAD}:
            torch.testing.assert_close(weights.tensor(name), source.tensor(name).float(), rtol=2**-8, atol=1e-5)
    return {slot.name: slot for slot in gguf_contents(source).slots}


def unmatched(slots):
    return [name for name, slot in slots.items() if not slot.sources]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("granite", {}),
        ("granite", {"kind": "F32"}),
        ("deepseek", {}),
        ("deepseek", {"split_kv": False}),
        ("gpt_oss", {}),
    ],
)
def test_llama_cpp_computes_what_transformers_does(model, options, request, llama_cpp, tmp_path):
    folder = request.getfixturevalue(model)
    assert not unmatched(round_trip(folder, save_base(folder, tmp_path / "base.gguf", **options)))
    tokens, logits = oracle.logits(llama_cpp, tmp_path / "ours.gguf", TEXT[:400])
    p = reference(folder, "granite")(tokens[None]).logits[0].log_softmax(-1)
    assert (p.exp() * (p - logits.log_softmax(-1))).sum(-1).mean() < 1e-3


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_moe", "gpt2"])
def test_what_a_familys_file_says_is_found_from_values(family, tmp_path):
    own = open_source(save_family(tmp_path / "model", family))
    convert(own, tmp_path / "base.gguf")
    found = round_trip(own.folder, tmp_path / "base.gguf")
    for slot in (slot for slot in gguf_contents(own).slots if slot.parameter in own.shapes):
        assert (found[slot.name].sources, found[slot.name].change) == (slot.sources, slot.change)
        if not slot.fixed and slot.name != "per_layer_model_proj.weight":  # which llama-quantize leaves alone
            for field in ("fixed", "transposed", "rows", "columns"):
                np.testing.assert_array_equal(getattr(found[slot.name], field), getattr(slot, field))


def test_the_metadata_keeps_its_bytes(granite, tmp_path):
    def more(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(f"odd.{kind}", 7)
        writer.add_array("odd.halves", [b"\xe2\x82", b"\xac"])

    save_base(granite, tmp_path / "base.gguf", "BF16", more=more, split_max_tensors=12)
    convert(open_source(granite, base=tmp_path / "base-00002-of-00003.gguf"), tmp_path / "ours.gguf")
    theirs, ours = (
        {key: b"".join(part.tobytes() for part in field.parts) for key, field in gguf.GGUFReader(path).fields.items()}
        for path in (tmp_path / "base-00001-of-00003.gguf", tmp_path / "ours.gguf")
    )
    differing = {key for key in theirs | ours if theirs.get(key) != ours.get(key) and not key.startswith("GGUF.")}
    assert differing == {
        "split.no",
        "split.count",
        "split.tensors.count",
        KEY,
        "tokenizer.chat_template",
    }  # it had none
    assert len(ours[KEY]) < 1000
    round_trip(
        granite, save_base(granite, tmp_path / "wide.gguf", more=lambda writer: writer.add_custom_alignment(4096))
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_rows_and_columns_is_found_under_any_name(seed, tmp_path):
    """Among rows and whole tensors that are zero or repeated, and from float32 weights that the base rounds."""
    torch.manual_seed(seed)
    model = save_family(tmp_path / "model", "granite", torch.float32, seed, num_hidden_layers=1)
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    for matrix in (matrix for matrix in weights.values() if matrix.ndim == 2):
        picks = torch.randperm(len(matrix))
        matrix[picks[:40]] = 0
        matrix[picks[40:60]] = matrix[picks[70]].clone()
        matrix[picks[60:70]] *= 1e-9
    for copy, original in [("mlp.up_proj", "mlp.gate_proj"), ("input_layernorm", "post_attention_layernorm")]:
        weights[f"model.layers.0.{copy}.weight"] = weights[f"model.layers.0.{original}.weight"].clone()
    save_file(weights, model / "model.safetensors")

    def edit(tensors):
        for number, name in enumerate([name for name in tensors if name.startswith("blk.")]):
            tensor = tensors.pop(name)
            for axis in (axis for axis in range(tensor.ndim) if torch.rand(1) < 0.6):
                tensor = tensor.index_select(axis, torch.randperm(tensor.shape[axis]))
            changed = tensor + seed % 2 if tensor.ndim == 1 else tensor.T if torch.rand(1) < 0.3 else tensor
            tensors[f"blk.0.tensor{number}.weight"] = changed

    slots = round_trip(model, save_base(model, tmp_path / "base.gguf", ["F16", "BF16"][seed // 2], edit=edit))
    assert not unmatched(slots) and len({slot.parameter for slot in slots.values()}) == len(weights)
    assert all(len(set(slot.rows)) == len(slot.rows) for slot in slots.values() if slot.rows is not None)


def test_fused_parameters_are_divided(tmp_path):
    """Queries, keys and values that alternate by head, with their biases; and gate and up that alternate by row."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "intermediate_size": 96}
    for kind, settings in {"gpt_neox": {}, "gpt_oss": experts}.items():
        source, tensors = open_source(save_model(tmp_path / kind, kind=kind, **settings)), {}
        for name in source.shapes:
            tensor, layer = source.tensor(name).float(), "".join(filter(str.isdigit, name))[:1]
            pieces = [tensor.mT if name in source.transposed else tensor]
            if "query_key_value" in name:
                pieces = [part.flatten(0, 1) for part in tensor.unflatten(0, (4, 3, 64)).unbind(1)]
            elif "gate_up" in name:
                pieces = [pieces[0][:, 0::2], pieces[0][:, 1::2]]
            for piece in pieces:
                end = "bias" if "bias" in name else "weight"
                tensors[f"{f'blk.{layer}.' * bool(layer)}t{len(tensors)}.{end}"] = piece.contiguous().numpy()
        base = oracle.write_file(tmp_path / "base.gguf", {"general.architecture": "new", "new.block_count": 2}, tensors)
        slots = round_trip(source.folder, base)
        assert not unmatched(slots)
        assert not any(slot.fixed for name, slot in slots.items() if len(slot.shape) > 1 and "bias" not in name)


@pytest.mark.parametrize("rows", [500, 544])
def test_a_table_may_be_trimmed_or_padded_and_stored_twice(rows, granite, tmp_path):
    def edit(tensors):
        tensors[TABLE] = tensors["output.weight"] = torch.cat([tensors[TABLE], torch.zeros(32, 256)])[:rows]

    slots = round_trip(granite, save_base(granite, tmp_path / "base.gguf", edit=edit))
    assert (slots[TABLE].sources, slots["output.weight"].sources) == (("model.embed_tokens.weight",), (HEAD,))


def test_what_cannot_be_matched_is_copied_and_never_scored_once_changed(granite, llama_cpp, tmp_path, capsys):
    def edit(tensors):
        tensors[UP], tensors[DOWN] = 1.125 * tensors[UP], tensors[DOWN] / 1.125

    with progress.shown():
        slots = round_trip(granite, base := save_base(granite, tmp_path / "base.gguf", edit=edit))
    assert {name: slots[name].kept_type for name in unmatched(slots)} == {UP: "F16", DOWN: "F16"}
    assert f"taken as exact: {DOWN}, {UP}" in capsys.readouterr().err
    llama_cpp("llama-quantize", tmp_path / "ours.gguf", tmp_path / "stock.gguf", "Q8_0", 1)
    for source in (open_source(granite), open_source(granite, base=base)):
        with pytest.raises(InputError, match="differs from the base's and matches no parameter"):
            read_weights(tmp_path / "stock.gguf", source)


def test_a_layer_for_drafting_has_a_safe_type(granite, tmp_path, capsys):
    def more(writer):
        writer.add_block_count(3)
        writer.add_nextn_predict_layers(1)

    name, matrix = "blk.2.nextn.eh_proj.weight", torch.randn(256, 512)
    base = save_base(granite, tmp_path / "base.gguf", edit=lambda tensors: tensors.update({name: matrix}), more=more)
    with progress.shown():
        write_gguf(tmp_path / "a.gguf", source := open_source(granite, base=base), {}, [])
    assert {t.name: t.fixed for t in gguf_layout(source, source.shapes).tensors}[name] == "Q8_0"
    assert name in capsys.readouterr().err and read_weights(tmp_path / "a.gguf", open_source(granite))
    np.testing.assert_allclose(values(tmp_path / "a.gguf")[name], matrix, atol=0.03)


def tuned(tensor):
    tensor += 0.02 * tensor.std() * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("model", "edit", "cause"),
    [
        ("granite", lambda t: tuned(t["blk.1.attn_q.weight"]), "blk.1.attn_q.weight is like .* fine-tune"),
        ("granite", lambda t: tuned(t["output_norm.weight"]), "output_norm.weight is like"),
        ("granite", lambda t: tuned(t[TABLE][5]), "token_embd.weight is like"),
        ("granite", lambda t: t[UP][5, 5].add_(1), "damaged"),
        ("granite", lambda t: t[UP].zero_(), "damaged"),
        ("granite", lambda t: t[UP][5, 5].fill_(torch.nan), "NaN"),
        ("granite", lambda t: t.pop(UP), "no tensor for model.layers.0.mlp.up_proj"),
        ("granite", lambda t: [tensor.normal_() for tensor in t.values()], "most of its weights"),
        ("granite", lambda t: t.update({"blk.2.ffn_up.weight": t[UP]}), "beyond the last layer"),
        ("granite", lambda t: t.clear(), "not a whole language model"),
        ("deepseek", lambda t: tuned(t["blk.1.ffn_up_exps.weight"][1]), "ffn_up_exps.weight is like"),
        ("deepseek", lambda t: tuned(t["blk.0.attn_k_b.weight"]), "attn_k_b.weight is like"),
        ("deepseek", lambda t: t.pop("output.weight"), "no tensor for lm_head"),
    ],
)
def test_a_base_that_differs_is_refused(model, edit, cause, request, tmp_path):
    folder = request.getfixturevalue(model)
    with pytest.raises(InputError, match=cause):
        gguf_contents(open_source(folder, base=save_base(folder, tmp_path / "base.gguf", edit=edit)))


def test_another_models_base_or_file_is_refused(granite, deepseek, llama_cpp, tmp_path):
    base, deeper = (
        save_base(granite, tmp_path / "base.gguf"),
        save_family(tmp_path / "b", "granite", num_hidden_layers=3),
    )
    llama_cpp("llama-quantize", base, tmp_path / "small.gguf", "Q8_0", 1)
    (tmp_path / "short.gguf").write_bytes(base.read_bytes()[:-5000])
    for model, path, cause in [
        (granite, tmp_path / "small.gguf", "quantized: it holds Q8_0"),
        (granite, tmp_path / "short.gguf", "cut short"),
        (deepseek, base, "is not a base for"),
        (deeper, base, "2 layers, not 3"),
    ]:
        with pytest.raises(InputError, match=cause):
            gguf_contents(open_source(model, base=path))
    convert(open_source(granite, base=base), ours := tmp_path / "ours.gguf")
    with pytest.raises(InputError, match="is not a file of"):
        read_weights(ours, open_source(deeper))
    damaged = bytearray(ours.read_bytes())
    damaged[damaged.index(KEY.encode()) + 200] ^= 1
    ours.write_bytes(damaged)
    for path in (ours, base):
        with pytest.raises(InputError, match="--base"):
            read_weights(path, open_source(granite))


@pytest.mark.parametrize(
    ("model", "most"), [("granite", 1.05), ("deepseek", 1.3)]
)  # two of its four experts are samples
def test_matching_and_the_fingerprint_share_one_reading(model, most, request, tmp_path, monkeypatch):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    expected, source = open_source(folder).fingerprint, open_source(folder, base=save_base(folder, tmp_path / "a.gguf"))
    read, real = [], Stored.read

    def counted(self, *arguments):
        tensor = real(self, *arguments)
        read.append(tensor.nbytes * (self.path.suffix == ".safetensors"))
        return tensor

    monkeypatch.setattr(Stored, "read", counted)
    assert gguf_contents(source) and source.fingerprint == expected
    assert 0.99 < sum(read) / (folder / "model.safetensors").stat().st_size < most
