"""FP8 and MXFP4 checkpoints, against transformers' decoders and the gguf package's."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file
from support.families import save_family
from support.tiny import edit_json, save_weights
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lookatmyquant.errors import InputError
from lookatmyquant.model import stored
from lookatmyquant.model.source import open_source

UP = "model.layers.0.mlp.up_proj.weight"


def compressed(**weights) -> dict:
    scheme = {"type": "float", "num_bits": 8, "group_size": None} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


def replace(folder, packing, tensors, *gone) -> None:
    kept = {key: value for key, value in load((folder / "model.safetensors").read_bytes()).items() if key not in gone}
    save_file(kept | tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=packing)


def assert_reads(folder, name, expected) -> None:
    source = open_source(folder)
    for rows in (slice(None), slice(1, 200), torch.tensor([0, len(expected) // 2, len(expected) - 1])):
        assert torch.equal(source.tensor(name, rows), expected.bfloat16()[rows])
    assert torch.equal(source.load(torch.bfloat16).get_parameter(name), expected.bfloat16())


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(stored, "BLOCK", 20_000)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("packing", "suffix", "scales", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (3, 2), (128, 128)),
        ({"quant_method": "fp8"}, "_scale_inv", (), None),
        ({"quant_method": "fp8"}, "_scale", (1,), None),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (288, 1), None),
        (compressed(strategy="channel"), "_scale", (288, 1), None),
        (compressed(strategy="block", block_structure=[128, 96]), "_scale", (3, 3), (128, 96)),
    ],
)
def test_fp8(packing, suffix, scales, block, tmp_path):
    save_weights(tmp_path, intermediate_size=288, num_hidden_layers=1)  # the last block is cut short
    codes, scales = (50 * torch.randn(288, 256)).to(torch.float8_e4m3fn), torch.rand(scales) / 100
    replace(tmp_path, packing, {UP: codes, UP + suffix: scales, UP.replace("weight", "input_scale"): torch.ones(())})
    assert_reads(tmp_path, UP, _dequantize_fp8_weight(codes, scales, block, torch.float32))


def test_fp8_experts_each_have_their_own_scales(tmp_path):
    keys = [f"model.layers.1.mlp.experts.{i}.{part}_proj.weight" for i in range(4) for part in ("gate", "up")]
    codes, scales = (50 * torch.randn(8, 256, 256)).to(torch.float8_e4m3fn), torch.rand(8, 2, 2)
    tensors = {key: codes[i].clone() for i, key in enumerate(keys)}
    tensors |= {f"{key}_scale_inv": scales[i].clone() for i, key in enumerate(keys)}
    replace(save_family(tmp_path, "deepseek_v3"), {"quant_method": "fp8", "weight_block_size": [128, 128]}, tensors)
    expected = _dequantize_fp8_weight(codes, scales, (128, 128), torch.float32)
    assert_reads(tmp_path, "model.layers.1.mlp.experts.gate_up_proj", expected.reshape(4, 512, 256))


def test_mxfp4_as_gpt_oss_stores_it(tmp_path):
    save_weights(tmp_path, "gpt_oss", num_local_experts=4, intermediate_size=128, num_hidden_layers=1)
    name = "model.layers.0.mlp.experts.gate_up_proj"  # square, so only the values show a missing transpose
    blocks, scales = torch.randint(256, (4, 256, 8, 16)).byte(), torch.randint(115, 130, (4, 256, 8)).byte()
    replace(tmp_path, {"quant_method": "mxfp4"}, {f"{name}_blocks": blocks, f"{name}_scales": scales}, name)
    assert_reads(tmp_path, name, convert_moe_packed_tensors(blocks, scales))
    assert open_source(tmp_path).transposed == {name, name.replace("gate_up", "down")}


def test_mxfp4_as_compressed_tensors_stores_it(tmp_path):
    kind = gguf.GGMLQuantizationType.MXFP4
    blocks = gguf.quantize(torch.randn(512, 256).numpy(), kind).reshape(512, 8, 17)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1).reshape(512, 256)  # ggml's order
    packed, scales = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4), torch.tensor(blocks[..., 0].copy())
    save_weights(tmp_path, num_hidden_layers=1)
    replace(tmp_path, compressed(num_bits=4, group_size=32), {f"{UP}_packed": packed, f"{UP}_scale": scales}, UP)
    assert_reads(tmp_path, UP, torch.tensor(gguf.dequantize(blocks.reshape(512, -1), kind)))


def test_the_fingerprint_covers_the_scales(tmp_path):
    save_weights(tmp_path, num_hidden_layers=1)
    seen = set()
    for scale in (1.0, 2.0):
        tensors = {UP: torch.ones(512, 256).to(torch.float8_e4m3fn), f"{UP}_scale": torch.tensor(scale)}
        replace(tmp_path, {"quant_method": "fp8"}, tensors)
        seen.add(open_source(tmp_path).fingerprint)
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("packing", "scales", "cause"),
    [
        ({"quant_method": "fp8"}, None, "with its scales"),
        ({"quant_method": "fp8"}, (3, 2), "does not fit"),
        ({"quant_method": "fp8"}, (1, 1, 1), "does not fit"),
        ({"quant_method": "awq"}, (), "already quantized"),
        ({"bits": 4}, (), "already quantized"),
        ("fp8", (), "already quantized"),
        (compressed(type="int"), (), "already quantized"),
        (compressed(num_bits=4, group_size=16), (), "already quantized"),
        (compressed() | {"transform_config": {"config_groups": {}}}, (), "already quantized"),
    ],
)
def test_other_packings_are_refused(packing, scales, cause, tmp_path):
    tensors = {UP: torch.ones(512, 256).to(torch.float8_e4m3fn)}
    save_weights(tmp_path, num_hidden_layers=1)
    replace(tmp_path, packing, tensors if scales is None else tensors | {f"{UP}_scale": torch.ones(scales)})
    with pytest.raises(InputError, match=cause):
        open_source(tmp_path)
