"""One program on a whole model."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from support.families import save_family
from support.programs import REFERENCE, cases
from support.tiny import save_weights

import lookatmyquant
from lookatmyquant.api.results import Ran
from lookatmyquant.building.passes import Passes
from lookatmyquant.errors import InputError
from lookatmyquant.grammar import methods
from lookatmyquant.grammar.text import parse
from lookatmyquant.machine.journal import scratch
from lookatmyquant.model.network import Nouns, holding
from lookatmyquant.model.source import open_source

PROGRAMS = cases("model_cases.json")
INPUTS = load_file(REFERENCE / "model_inputs.safetensors")
TOKENS = INPUTS["calibration_ids"]
SMALL = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 128, "dtype": torch.float32}


def logits(model):
    return model(INPUTS["eval_ids"]).logits


class Result(NamedTuple):
    ran: Ran
    model: torch.nn.Module


def run(program, source=None, calibration=TOKENS, **options):
    with tempfile.TemporaryDirectory() as folder:
        model, path = source.folder if source else REFERENCE / "tiny_llama", Path(folder, "a.lamq")
        ran = lookatmyquant.run(model, path, program=program, calibration=calibration, **options)
        return Result(ran, lookatmyquant.load(path))


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """Unlike the reference model: tied, with biases, and with fewer value heads than query heads."""
    return open_source(save_weights(tmp_path_factory.mktemp("grouped"), attention_bias=True, mlp_bias=True, **SMALL))


def test_gptq_gives_the_authors_weights():
    model, wanted = run(PROGRAMS["gptq"]).model, load_file(REFERENCE / "model_gptq.safetensors")
    assert (logits(model) - wanted.pop("logits")).abs().max() < 1e-4
    for name, weight in wanted.items():
        assert (model.get_parameter(name) - weight).abs().max() < 1e-4 * weight.abs().max()


def test_slicegpt_gives_the_authors_logits():
    wanted = load_file(REFERENCE / "model_slicegpt.safetensors")
    assert (logits(run(PROGRAMS["slicegpt"]).model) - wanted["logits"]).abs().max() < 1e-4
    assert (logits(run("slicegpt(keep=1)").model) - wanted["logits_before_slicing"]).abs().max() < 1e-4


def test_awq_gives_the_authors_scales_limits_and_weights():
    wanted, steps = load_file(REFERENCE / "model_awq.safetensors"), methods.awq(4, 32).steps
    original, final = open_source(REFERENCE / "tiny_llama").load(torch.float32), run(PROGRAMS["awq"]).model
    scaled, clipped = (run(" >> ".join(map(str, steps[:count]))).model for count in (3, 4))
    assert (logits(final) - wanted["logits"]).norm() < 0.02 * wanted["logits"].norm()

    agreeing = []
    for name, parameter in final.named_parameters():
        module, before = name.removesuffix(".weight"), scaled.get_parameter(name)
        if f"scale.{module}" in wanted:
            found = (before / original.get_parameter(name)).nanmedian(0).values
            torch.testing.assert_close(found, wanted[f"scale.{module}"], rtol=1e-5, atol=0)
        if name in wanted:
            wrong = (parameter - wanted[name]).abs() > 1e-4 * wanted[name].abs().max()
            if (limit := wanted.get(f"clip.{module}")) is not None:
                groups = clipped.get_parameter(name).unflatten(1, (-1, 32))
                same = (groups.abs().amax(2) / limit - 1).abs() < 1e-4
                both_sides = groups.amax(2) == -groups.amin(2)
                wrong = wrong.view_as(groups)[same & ~both_sides]
                agreeing.append(same.flatten())
            assert not wrong.any(), name
    assert len(torch.cat(agreeing)) == 2816
    assert torch.cat(agreeing).float().mean() >= 0.97


@pytest.mark.parametrize(
    "steps",
    [
        "each('joint', rescale(0.8) >> fold('scale'))",
        "on(['?_proj'], fold('gain')) >> rescale >> rotate('in', hadamard) >> factor >> split(7) >> scale('range')",
        "each('point', fold('gain') >> rotate('stream', 'principal'))",
        "each('point', fold('gain')) >> each('point', rotate('stream', hadamard)) >> on('*', rescale)",
    ],
)
def test_exact_verbs_keep_the_logits(steps, grouped):
    for source in grouped, open_source(REFERENCE / "tiny_llama"):
        found = logits(run(f"fit_to('changed') >> {steps}", source).model)
        torch.testing.assert_close(found, logits(source.load(torch.float32)), atol=2e-4, rtol=0)


def test_awq_leaves_the_output_projection_unscaled_where_heads_share_values(grouped):
    model = run("fit_to('original') >> each('joint', rescale >> fold('scale'))", grouped).model
    for name, same in ("self_attn.o_proj", True), ("mlp.down_proj", False):
        name = f"model.layers.1.{name}.weight"
        assert torch.equal(model.get_parameter(name), grouped.tensor(name)) == same


@pytest.mark.parametrize("kind", ["phi3", "gpt_neox"])
def test_awq_runs_where_queries_and_keys_have_other_names(kind, tmp_path):
    source = open_source(save_weights(tmp_path, kind, pad_token_id=0, **SMALL))
    wanted = logits(source.load(torch.float32))
    assert (logits(run("awq(8, 32)", source).model) - wanted).norm() < 0.05 * wanted.norm()


def test_the_cross_term_brings_the_model_closer(grouped):
    wanted = grouped.load(torch.float32)(TOKENS).logits
    plain, refitted = (
        (run(f"fit_to('changed') >> {first} >> sweep(rtn(2, None))", grouped).model(TOKENS).logits - wanted).norm()
        for first in ("split(None)", "refit")
    )
    assert refitted < plain


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite"])
@torch.no_grad()
def test_refit_makes_up_for_a_layers_drift_only_once(family, tmp_path):
    """Gemma and Granite change a block's output before they add it to the stream."""
    source = open_source(save_family(tmp_path, family, **SMALL))
    nouns = Nouns(source)
    with scratch() as journal, holding(nouns.stack, source, 0) as held:
        seen = Passes(nouns, nouns.stack, {"original": source, "changed": source}, [TOKENS], journal).seen(0)
        crosses = [seen(s)["changed"].cross(held[s.name].T) for s in nouns.trace.stages[0]]
    assert [cross is not None for cross in crosses] == [True, False, True, False]


def test_a_layer_that_is_the_first_to_ask_for_data_sees_the_changes_before_it(grouped):
    late = run("on('0.*', rtn(2, None)) >> on('1.*', gptq(3, 32))", grouped).model
    early = run("on('0.*', fit_to('changed') >> rescale(0) >> rtn(2, None)) >> on('1.*', gptq(3, 32))", grouped).model
    assert torch.equal(logits(late), logits(early))


@pytest.mark.parametrize("first", ["on('embed_tokens', centre)", "centre", "on('embed_tokens', clip(0.5))"])
def test_tables_that_are_larger_than_a_layer_are_rewritten_as_if_whole(first, tmp_path):
    source = open_source(save_weights(tmp_path, **SMALL | {"vocab_size": 2000}))
    turn = "each('point', fold('gain') >> rotate('stream', 'principal'))"
    plain, turned = (run(f"fit_to('changed') >> each('point', {first}){then}", source) for then in ("", f" >> {turn}"))
    table = source.tensor("model.embed_tokens.weight")
    limit = table.abs().amax(0) / 2
    wanted = table.clamp(-limit, limit) if "clip" in first else table - table.mean(1, keepdim=True)
    torch.testing.assert_close(plain.model.model.embed_tokens.weight, wanted)
    torch.testing.assert_close(plain.model.lm_head.weight, table - table.mean(0) * (first == "centre"))
    torch.testing.assert_close(logits(turned.model), logits(plain.model), atol=2e-4, rtol=0)
    stream = turned.model.model.embed_tokens(TOKENS).flatten(0, 1)
    h = stream.T @ stream
    assert (h - h.diagonal().diag()).abs().max() < 1e-4 * h.max()


def test_show_gives_each_step_with_its_bits():
    ran = run("gptq(4, 32, act_order=True)", show=True).ran
    shown = ran.steps
    assert [text.partition("\n")[0] for text in shown[1:]] == list(map(str, parse(ran.program).steps))
    assert "codes[q_proj.out 64, input_layernorm.out′ = group 2 × place 32]  integers(4)  16,384 bits" in shown[-1]
    assert run("rtn(4, 32)").ran.matrix_bits_per_weight == 4 + (32 + 4) / 32


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("rtn >> slicegpt", "only fit_to may come before"),
        ("on('qproj', rtn)", "Did you mean q_proj"),
        ("on('*', rtn, but='qproj')", "Did you mean q_proj"),
        ("on('lm_head', rtn)", "No matrix is named"),
        ("slicegpt(0.1)", "nothing of the 64"),
        ("each('point', rotate('stream', hadamard))", "fold.'gain'. before"),
        ("each('point', rtn)", "afterwards"),
        ("each('point', factor)", "afterwards"),
        ("each('point', search([epsilon(0.1)]))", "afterwards"),
        ("truncate('stream', 8)", "inside each"),
        ("fit_to('original') >> rescale >> fold('scale')", "no neighbour"),
        ("fit_to('original') >> on('q_proj', rescale >> fold('scale'))", "share an index"),
        ("Q4_K", "q_proj.*multiple of 256"),
    ],
)
def test_programs_that_do_not_fit_are_refused(program, message, grouped):
    with pytest.raises(InputError, match=message):
        run(program, grouped)


@pytest.mark.parametrize("tokens", ["none", TOKENS[0], TOKENS.float(), TOKENS + 100, TOKENS[:0]])
def test_bad_tokens_are_refused(tokens, grouped):
    with pytest.raises(InputError, match="alibration"):
        run("gptq", grouped, tokens)


@pytest.mark.parametrize(
    ("kind", "program", "message"),
    [
        ("mamba", "rtn", "not the weight of a plain linear"),
        ("mixtral", "rtn", "stacks of experts"),
        ("gemma", "slicegpt", "needs Llama's layers"),
        ("gpt2", "slicegpt", "needs Llama's layers"),
    ],
)
def test_other_structures_are_refused(kind, program, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(program, open_source(save_weights(tmp_path, kind, **SMALL)))


@pytest.mark.parametrize("kind", ["mistral", "qwen2", "qwen3"])
def test_llamas_relatives_can_be_rewritten(kind, tmp_path):
    source = open_source(save_weights(tmp_path, kind, **SMALL))
    steps = "each('point', fold('gain') >> rotate('stream', 'principal')) >> each('joint', rescale >> fold('scale'))"
    found = logits(run(f"fit_to('changed') >> {steps}", source).model)
    torch.testing.assert_close(found, logits(source.load(torch.float32)), atol=2e-4, rtol=0)
