"""Plans as overrides, against llama-quantize itself, and files checked against plans."""

import shlex
from itertools import cycle

import gguf
import numpy as np
import pytest
from support.bases import save_base
from support.families import save_family
from support.tiny import TEXT

import lookatmyquant
from lookatmyquant.cli import main
from lookatmyquant.errors import InputError
from lookatmyquant.formats.split import split_file
from lookatmyquant.planning import GGUF_MENU, Rewrite, load_plan
from lookatmyquant.planning.recipes.overrides import overrides_text

QUICK = [kind for kind in GGUF_MENU if not kind.startswith("IQ")]  # llama.cpp takes seconds over the others


def stored(path):
    file = gguf.GGUFReader(path)
    return {t.name: t.tensor_type.name for t in file.tensors}, file.fields["general.file_type"].contents()


@pytest.fixture(scope="module")
def profile(tiny_model):
    return lookatmyquant.measure(tiny_model, prior=True, calibration="none")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt2", "deepseek_v3"])
def test_llama_quantize_writes_the_planned_types(family, llama_cpp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_family(tmp_path / "model", family)
    base = save_base(model, tmp_path / "base.gguf") if family == "deepseek_v3" else None
    profile = lookatmyquant.measure(model, prior=True, calibration="none", base=base)
    pieces = [piece.name for piece in profile.layout.pieces if piece.name != "per_layer_model_proj.weight"]
    pins = dict(zip(pieces, cycle(QUICK)))
    plan = lookatmyquant.plan(profile, bpw=32, pin=pins, overrides="overrides.txt")
    if not base:
        lookatmyquant.convert(model, "model-16bit.gguf")
    program, _, _, *arguments = plan.overrides.command
    assert not plan.overrides.needs_imatrix
    llama_cpp(program, *arguments, 1)
    (types, _), (converted, _) = stored("model.gguf"), stored(base or "model-16bit.gguf")
    fixed = {tensor.name: tensor.fixed for tensor in profile.layout.tensors}
    assert types == fixed | pins | {name: converted[name] for name in plan.overrides.copied}
    assert not pins.keys() & set(plan.overrides.copied)
    assert 0 <= plan.bytes - (tmp_path / "model.gguf").stat().st_size <= profile.layout.extra_bytes
    assert len(lookatmyquant.inspect("model.gguf", plan=plan).notes) == (family == "gemma4")


def test_the_printed_commands_make_a_file_that_agrees(profile, llama_cpp, little_text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    profile.save("profile.json")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    budget = "--like", "Q5_K_M", "--pin", "*=Q4_K", "--pin", "blk.1.attn_k=IQ3_XXS"
    assert main(["plan", "profile.json", *budget, "--overrides", "my overrides.txt", "-o", "plan.json"]) == 0
    shown = capsys.readouterr().out
    assert "is needed" in shown and "blk.*.attn_norm.weight" in shown
    convert, importance, quantize, inspect = (shlex.split(line) for line in shown.partition("Run:\n")[2].splitlines())
    assert main(convert[1:]) == main([*importance[1:], "--calibration", "text.txt"]) == 0
    llama_cpp(*quantize)
    assert stored("model.gguf")[1] == gguf.LlamaFileType.MOSTLY_Q5_K_M
    assert main(inspect[1:]) == 0
    assert "agrees with the plan: 15 pieces" in capsys.readouterr().out

    plan = load_plan("plan.json")
    parts = split_file(tmp_path / "model.gguf", tmp_path / "split.gguf", 400_000)
    assert len(parts) > 1 and lookatmyquant.inspect(parts[0], plan=plan).pieces == 15
    edited = plan.pieces | {"blk.0.attn_q.weight": "q4_k", "blk.1.ffn_up.weight": "q8_0"}
    plan.model_copy(update={"pieces": edited}).save("edited.json")
    assert main(["inspect", str(parts[0]), "--plan", "edited.json"]) == 2
    assert capsys.readouterr().err.endswith("in 1 place:\n  blk.1.ffn_up.weight is Q4_K, not Q8_0\n")
    untied = save_family(tmp_path / "other", "mistral")
    lookatmyquant.convert(untied, "other.gguf")
    with pytest.raises(InputError, match=r"(?s)ffn_up.weight has the shape \[256, 256\].*output.weight is not in"):
        lookatmyquant.inspect("other.gguf", plan=plan)


def test_a_table_takes_no_type_that_needs_an_importance_matrix(profile, tmp_path):
    path, table = tmp_path / "overrides.txt", "token_embd.weight"
    keen = tuple(o.model_copy(update={"damage": float(o.program != "IQ2_XS")}) for o in profile.options[table])
    profile = profile.model_copy(update={"options": profile.options | {table: keen}})
    assert lookatmyquant.plan(profile, bpw=3).pieces[table] == "IQ2_XS"
    plan = lookatmyquant.plan(profile, bpw=3, overrides=path)
    assert plan.pieces[table] not in ("IQ1_S", "IQ2_XXS", "IQ2_XS") and plan.bytes <= plan.max_bytes
    plan.save(tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json").pieces == plan.pieces


def test_refusals(profile, tmp_path):
    path = tmp_path / "overrides.txt"
    rewritten = profile.model_copy(update={"rewrite": Rewrite(order=np.int32([0]), inner=1, scales={})})
    for given, options, reason in [
        (rewritten, {"bpw": 4}, "rewritten model"),
        (profile, {"max_kl": 0.1}, "--max-kl holds only"),
        (profile, {"bpw": 4, "pin": "token_embd=IQ1_S"}, "no importance matrix covers it"),
        (profile, {"bpw": 4, "output": path}, "its own name"),
        (profile, {"bpw": 4, "overrides": tmp_path / "model.gguf"}, "a model file's name"),
    ]:
        with pytest.raises(InputError, match=reason):
            lookatmyquant.plan(given, **{"overrides": path} | options)
    assert not list(tmp_path.iterdir())


def test_a_name_stays_one_literal_word():
    assert overrides_text({"blk.0.A b=(é.weight": "Q4_K"}) == r"^blk\.0\.\x41\x20b\x3d\x28\xc3\xa9\.weight$=q4_k" + "\n"
