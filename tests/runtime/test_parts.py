"""Files as `lamq compile` lays them out, against the dense decoder."""

import pytest
import torch
from runtime import planned_files
from runtime.planned_files import coded, write_planned
from runtime.test_runtime import around, assert_near, check, drawn
from support.families import save_family

import lookatmyquant
from lookatmyquant.grammar.nodes import Product
from lookatmyquant.grammar.types import computed_trellis, integers
from lookatmyquant.runtime import cpu
from lookatmyquant.runtime.weight import PackedWeight

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 4096 + 8}
KINDS = ["TR6", "BF16", "TR5", "F32", "LM3", "TR2"]
TOKENS = torch.randint(3, 4096, (2, 12), generator=torch.Generator().manual_seed(0))


def kind_of(name, i):
    return KINDS[i % len(KINDS)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("parts"), "llama", **SMALL)
    return write_planned(folder, folder / "a.lamq", kind_of)


@pytest.mark.parametrize("bits", range(1, 7))
def test_a_computed_trellis_in_bands_of_32_agrees_with_the_decoder(bits, device):
    torch.manual_seed(bits)
    codes, outer = drawn(computed_trellis(bits, 32), 304, 96), coded("LM4", 304, 96, centred=True).nodes[1:]
    check(Product((codes, *outer)), device)
    check(Product((codes, around("scale", 2, 96, group=152))), device)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4", {"hidden_size_per_layer_input": 16, "global_head_dim": 32}),
        ("qwen3_moe", {"moe_intermediate_size": 32}),
        ("gpt_oss", {}),
    ],
)
def test_tables_and_experts_are_never_decoded(family, settings, device, tmp_path, caplog, monkeypatch):
    path = write_planned(save_family(tmp_path, family, **SMALL | settings), tmp_path / "a.lamq", kind_of)
    model, dense = lookatmyquant.load(path, device=device), lookatmyquant.load(path, dense=True)
    large = {name: weight for name, weight in model.named_parameters() if weight.numel() >= 1024}
    assert all(isinstance(weight, PackedWeight) for weight in large.values())
    assert all(torch.allclose(model.state_dict()[n].cpu(), dense.get_parameter(n), atol=1e-5) for n in [*large][:6])
    assert "No kernel" not in caplog.text
    monkeypatch.setattr(PackedWeight, "decoded", None)
    for tokens in TOKENS, TOKENS[:1, :1]:
        assert_near(model(tokens.to(device)).logits, dense(tokens).logits, 1e-4)
    written = model.generate(TOKENS[:1].to(device), max_new_tokens=3)
    assert torch.equal(written.cpu(), dense.generate(TOKENS[:1], max_new_tokens=3))


def test_every_row_is_found_and_the_head_turns_its_input_once(file, monkeypatch):
    model, wanted = lookatmyquant.load(file), lookatmyquant.load(file, dense=True).lm_head.weight
    table, every, turned, calls = model.lm_head.weight.matrix, torch.randperm(len(wanted)), cpu.turned, []
    assert len(table.parts) == 5
    assert_near(table.rows(every), wanted[every])
    assert_near(table._from_every_part(table.places[every]), wanted[every])  # as on a GPU
    assert table.rows(every[:0]).shape == (0, 64)
    for token in -1, len(wanted):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(torch.tensor([[token]]))
    monkeypatch.setattr(cpu, "turned", lambda *arguments: calls.append(1) or turned(*arguments))
    assert_near(model.lm_head(x := torch.randn(1, 64)), x @ wanted.T)
    assert len(calls) == 1


def test_only_the_part_that_has_no_kernel_is_decoded(file, tmp_path, caplog, monkeypatch):
    def odd(kind, columns, rows, centred):
        if kind != "TR5":
            return coded(kind, columns, rows, centred)
        return Product((drawn(integers(2), columns, rows), around("scale", columns // 2, rows, group=2)))

    monkeypatch.setattr(planned_files, "coded", odd)
    model = lookatmyquant.load(path := write_planned(file.parent, tmp_path / "a.lamq", kind_of))
    assert "(1 of type integers), so they are decoded and take 0.1 MB" in caplog.text
    assert isinstance(model.lm_head.weight, PackedWeight)
    assert_near(model(TOKENS).logits, lookatmyquant.load(path, dense=True)(TOKENS).logits, 1e-4)
