import shutil

import pytest
import torch
from safetensors.torch import load, save_file
from support.families import save_family
from support.mlx_folders import as_torch, decoded_by_mlx, mlx, save_mlx
from support.tiny import TEXT, byte_level_tokenizer, edit_json, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.formats.mlx import read_mlx
from lookatmyquant.formats.mlx_codes import quantized
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stored import Stored, list_tensors
from lookatmyquant.text.scoring import scoring_windows

SMALL = {"hidden_size": 64, "intermediate_size": 128}
EXPERTS = {"moe_intermediate_size": 64}
RECURRENT = {"num_hidden_layers": 2, "full_attention_interval": 2}
FAMILIES = {
    "mistral": SMALL | {"tie_word_embeddings": False},
    "granite": SMALL | {"mlp_bias": False, "attention_bias": False, "rope_theta": 1e4},
    "gpt2": {"n_embd": 64, "n_ctx": 2048, "layer_norm_epsilon": 1e-5},
    "gpt_oss": SMALL | {"rope_theta": 1e4},
    "gemma3_multimodal": SMALL | {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "gemma4": SMALL | {"hidden_size_per_layer_input": 64},
    "gemma4_moe": SMALL | EXPERTS | {"num_kv_shared_layers": 0},
    "qwen2": SMALL,
    "qwen3": SMALL,
    "qwen3_moe": SMALL | EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen3_5": SMALL | RECURRENT,
    "qwen3_5_moe": SMALL | EXPERTS | RECURRENT | {"shared_expert_intermediate_size": 64, "norm_topk_prob": True},
}
AFFINE = [("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_mode_decodes_to_exactly_what_mlx_gives(dtype, tmp_path):
    mx, _ = mlx()
    weight = mx.random.normal((3, 5, 256), key=mx.random.key(0)).astype(getattr(mx, dtype))
    for mode, bits, group in [*AFFINE, ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]:
        arrays = mx.quantize(weight, group, bits, mode)
        mx.save_safetensors(path := tmp_path / "a.safetensors", dict(zip("wsb", arrays, strict=False)))
        wanted = as_torch(mx.dequantize(*arrays, group_size=group, bits=bits, mode=mode))
        found = quantized(*map(list_tensors(path).get, "wsb"), weight.shape)
        assert torch.equal(found.read().float(), wanted), (mode, bits, group)
        assert torch.equal(found.read(torch.tensor([2, 0])).float(), wanted[[2, 0]])


def assert_logits_are_mlx_lms(folder, source):
    weights, tokens = read_mlx(folder, source), torch.arange(3, 43)[None] * 7
    ours = source.load(torch.float32, {name: weights.tensor(name) for name in source.shapes})(tokens).logits
    theirs = as_torch(decoded_by_mlx(folder)(mlx()[0].array(tokens.tolist())))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    for name, shape in source.shapes.items():
        rows = torch.tensor([shape[0] - 1, 0])
        assert torch.equal(weights.tensor(name, rows), weights.tensor(name)[rows])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_mlx_lms_logits(family, tmp_path):
    # mlx-lm needs the fields that published configs have, and that transformers has defaults for.
    model = save_family(tmp_path / "model", family, rms_norm_eps=1e-6, **FAMILIES[family])
    edit_json(model / "config.json", vocab_size=(source := open_source(model)).config.vocab_size)
    if family == "gpt_oss":
        edit_tensors(model, with_mxfp4_experts)
        edit_json(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_logits_are_mlx_lms(save_mlx(tmp_path / "mlx", model), source)


def with_mxfp4_experts(tensors):
    mx, _ = mlx()
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        codes, scales = mx.quantize(mx.array(tensors.pop(name).mT.float().contiguous().numpy()), mode="mxfp4")
        tensors[f"{name}_blocks"] = as_torch(codes.view(mx.uint8)).byte().unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = as_torch(scales).byte()


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    def mixed(path, _):
        return {"bits": 3, "group_size": 32} if "down_proj" in path else "k_proj" not in path

    return save_mlx(tmp_path_factory.mktemp("mlx") / "mixed", tiny_model, quant_predicate=mixed)


def test_eval_scores_a_folder_whose_layers_differ(tiny_model, folder, tmp_path, monkeypatch):
    (text := tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    source, read, most = open_source(tiny_model), Stored.read, []
    tokens = scoring_windows(text, source.tokenizer, 2, 32)
    p = source.load(torch.float32)(tokens).logits.log_softmax(-1)
    q = as_torch(decoded_by_mlx(folder)(mlx()[0].array(tokens.tolist()))).log_softmax(-1)

    def counted(self, rows=None):
        most.append((values := read(self, rows)).numel())
        return values

    monkeypatch.setattr("lookatmyquant.model.stored.BLOCK", 4096)
    monkeypatch.setattr(Stored, "read", counted)
    read_mlx(folder, source).tensor(source.table)
    assert max(most) <= 4096
    monkeypatch.undo()
    [file] = lookatmyquant.eval(tiny_model, folder, text=text, windows=2, context=32).files
    assert file.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert file.bytes == (folder / "model.safetensors").stat().st_size


def edit_tensors(folder, change):
    tensors = load((folder / "model.safetensors").read_bytes())
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_another_family_is_read_only_if_its_values_are_the_originals(tmp_path):
    source = open_source(model := save_model(tmp_path / "model", kind="olmo2", pad_token_id=0, **SMALL))
    edit_json(model / "config.json", rope_theta=source.config.rope_parameters["rope_theta"])
    assert_logits_are_mlx_lms(folder := save_mlx(tmp_path / "mlx", model, q_bits=2), source)
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(
        folder, lambda tensors: tensors.update({name: tensors[name].view(torch.int32).roll(1, 0).view(torch.uint32)})
    )
    with pytest.raises(InputError, match=f"{name} is not near"):
        read_mlx(folder, source)
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.q_norm.weight"].add_(1))
    with pytest.raises(InputError, match=r"q_norm\.weight is not near"):
        read_mlx(folder, source)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.weight")), "it has no layers.0.mlp.up_proj.weight"),
        (lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.biases")), "does not decode"),
        (lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.scales")), "does not decode"),
        (lambda f: edit_tensors(f, lambda t: t.update({f"{UP}.global_scale": torch.ones(1)})), "extra tensor"),
        (lambda f: edit_json(f / "config.json", model_type="qwen2"), "model_type is 'qwen2'"),
        (lambda f: edit_json(f / "config.json", quantization=None), "not a quantized MLX folder"),
        (lambda f: byte_level_tokenizer(400).save(str(f / "tokenizer.json")), "another vocabulary"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "damaged or cut short"),
    ],
)
def test_what_cannot_be_mapped_is_refused(damage, cause, tiny_model, folder, tmp_path):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(InputError, match=cause):
        read_mlx(copy, open_source(tiny_model))
