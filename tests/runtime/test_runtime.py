"""The runtime against the dense decoder. One file, so that one process compiles the kernels."""

import copy
import hashlib
import io
import json
import logging
import os
from pathlib import Path

import pytest
import torch
from runtime.random_files import rotated, write_random
from support.families import save_family
from support.feedback import gaussians
from support.programs import load_dense, native_tokenizer
from support.tiny import edit_json, save_model
from support.viterbi import torch_loops
from transformers import AutoModelForCausalLM

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.cli import main
from lookatmyquant.codes.trellis import ComputedTrellis, Trellis
from lookatmyquant.grammar.nodes import IN, OUT, Link, Node, Product, node_of
from lookatmyquant.grammar.types import computed_trellis, floats, gaussian, integers, levels, trellis
from lookatmyquant.runtime import context, cpu, layout, team
from lookatmyquant.runtime.context import Context
from lookatmyquant.runtime.matrix import matrix_of
from lookatmyquant.runtime.sampling import Sampler
from lookatmyquant.runtime.weight import PackedWeight

SMALL = {"hidden_size": 64, "intermediate_size": 96}
TOKENS = torch.randint(3, 500, (2, 24), generator=torch.Generator().manual_seed(0))
Q = "model.layers.0.self_attn.q_proj.weight"


def assert_near(found, wanted, error=1e-5):
    assert found.shape == wanted.shape
    assert (found.cpu() - wanted).norm() <= error * wanted.norm()


def drawn(type, *shape):
    """Codes of which every one is as likely."""
    code = type.value
    if not hasattr(code, "widths"):
        return node_of(torch.randn(shape), type, Link("codes"))
    [(field, bits)] = code.widths.items()
    return Node(Link("codes"), type, shape, {field: torch.randint(min(2**bits, len(code.table)), shape).int()})


def around(role, *shape, **link):
    return node_of(torch.randn(shape), floats("f32"), Link(role, **link))


def packed(product):
    core, *outer = product.nodes
    data = core.packed()
    codes = layout.arranged(core.code, layout.shape_of(core.code, *core.shape), len(data), data.__getitem__)
    return matrix_of(codes, [(node.link, node.values()) for node in outer])


def check(product, device):
    matrix, wanted = packed(product).to(torch.device(device)), product.dense()
    assert_near(matrix.dense(), wanted)
    for count in 1, 2, 11:
        x = torch.randn(count, wanted.shape[1])
        assert_near(matrix.times(x.to(device)), x @ wanted.T)
    if not matrix.mixes_rows:
        chosen = torch.tensor([len(wanted) - 1, 0, 0, len(wanted) // 2])
        assert_near(matrix.rows(chosen.to(device)), wanted[chosen])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("type", "columns", "rows"),
    [
        *((trellis(bits), 1040, 128) for bits in range(1, 5)),
        *((computed_trellis(bits), 272, 64) for bits in range(1, 5)),
        *[(trellis(3, 16), 528, 96), (trellis(4, 8), 48, 48), (trellis(2, 13), 16, 16)],
        *((gaussian(bits), 301, 131) for bits in range(1, 9)),
        *[(integers(13), 33, 7), (floats("e4m3"), 5, 1), (floats("bf16"), 258, 70), (floats("f16"), 258, 70)],
    ],
    ids=str,
)
def test_the_kernels_agree_with_the_decoder(type, columns, rows, device, monkeypatch):
    monkeypatch.setattr(layout, "READ_BYTES", 1)
    monkeypatch.setattr(cpu, "BLOCK", 50 * columns)
    check(Product((drawn(type, columns, rows),)), device)


@pytest.mark.parametrize(
    "outer",
    [
        lambda: [around("zero", 8, 80, group=40), around("scale", 8, 80, group=40), around("order", 304, 1)],
        lambda: [around("scale", 19, 80, group=16), around("scale", 1, 1), around("scale", 304, 1)],
        lambda: [around("zero", 1, 80, group=304), around("scale", 1, 80, group=304), around("scale", 1, 80)],
        lambda: [around("scale", 3, 1, group=128), around("basis", 400, 304), around("basis", 99, 80, axis=OUT)],
        lambda: [*rotated(gaussian(4), 304, 80).nodes[1:], around("scale", 304, 1), around("scale", 1, 80)],
    ],
)
def test_the_nodes_around_the_codes_act_as_in_the_decoder(outer, device):
    check(Product((drawn(gaussian(4), 304, 80), *outer())), device)


@pytest.mark.parametrize(("columns", "rows"), [(1, 2), (35, 96), (2048, 3)])
def test_a_hadamard_transform_may_have_any_width(columns, rows, device):
    check(Product((drawn(gaussian(4), columns, rows), *rotated(gaussian(4), columns, rows).nodes[1:])), device)


@pytest.mark.parametrize(
    "outer",
    [
        lambda: [around("scale", 38, 80, group=8)],
        lambda: [around("zero", 1, 80)],
        lambda: [around("zero", 2, 80, group=152), around("scale", 4, 80, group=76)],
        lambda: [around("order", 304, 1), around("scale", 2, 80, group=152)],
    ],
)
def test_other_arrangements_have_no_kernel(outer):
    assert packed(Product((drawn(integers(4), 304, 80), *outer()))) is None


@pytest.mark.parametrize("openmp", [team._START, 0], ids=["openmp", "python"])
def test_threads_change_nothing(openmp, monkeypatch):
    monkeypatch.setattr(team, "_START", openmp)
    matrix, x, before = packed(Product((drawn(trellis(3), 64, 320),))), torch.randn(1, 64), torch.get_num_threads()
    wanted = matrix.times(x), matrix.dense()
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, (matrix.times(x), matrix.dense()), wanted))
    finally:
        torch.set_num_threads(before)


def test_a_code_beyond_the_levels_is_refused():
    with pytest.raises(ValueError, match="beyond its 3 levels"):
        packed(Product((Node(Link("codes"), levels((0, 1, 2)), (4, 4), {"levels": torch.eye(4).int() * 3}),)))


@pytest.mark.parametrize("bits", range(1, 5))
def test_the_computed_trellis_rounds_as_well_as_the_other(bits):
    runs = gaussians(12, 256)
    computed, other = ((torch_loops(runs, code(bits)) - runs).square().mean() for code in (ComputedTrellis, Trellis))
    assert computed < 1.08 * other


def test_the_computed_tables_never_change():
    tables = torch.cat([ComputedTrellis(bits).table for bits in range(1, 5)])
    assert hashlib.sha256(tables.numpy().astype("<f4").tobytes()).hexdigest()[:16] == "3a1e34ba44d4a883"


def mixture(name, columns, rows):
    """As a plan would have it: several codes, and tables that are not rotated across their rows."""
    type = trellis(4) if "mlp" in name else computed_trellis(3)
    table = any(part in name for part in ("embed", "wte", "wpe"))
    return rotated(gaussian(5) if table or rows % 16 or columns % 16 else type, columns, rows, (IN, OUT)[: 2 - table])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("runtime") / "model", max_position_embeddings=128, **SMALL)


@pytest.fixture(scope="module")
def file(folder):
    return write_random(folder, folder.parent / "model.lamq", mixture)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "qwen3_5"])
def test_a_family_gives_the_decoded_logits_step_by_step(family, device, tmp_path, caplog):
    folder = save_family(tmp_path / "model", family, **({"n_embd": 64} if family == "gpt2" else SMALL))
    path = write_random(folder, tmp_path / "a.lamq", mixture)
    model, tokens = lookatmyquant.load(path, device=device), TOKENS[0].tolist()
    wanted, steps = load_dense(path)(TOKENS[:1]).logits[0], Context(model)
    assert all(isinstance(weight, PackedWeight) for weight in model.parameters() if weight.ndim == 2)
    assert "No kernel" not in caplog.text
    for length in 20, 21, 22, 23:
        assert_near(steps.logits(tokens[:length], 24), wanted[length - 1], 2e-4)


def test_a_context_reads_only_what_is_new(file, device, monkeypatch):
    monkeypatch.setattr(context, "CHUNK", 7)
    model, dense, counts = lookatmyquant.load(file, device=device), load_dense(file), []
    model.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    steps, (one, other) = Context(model), TOKENS.tolist()
    for tokens in one[:10], one[:15], one[:15], other[:16], other[:17], other[:18], other[:19], other:
        assert_near(steps.logits(tokens, 24), dense(torch.tensor([tokens])).logits[0, -1], 1e-4)
    # On a GPU, one single step is run, one is recorded, and the rest replay it.
    assert counts == [7, 3, 5, 7, 7, 1, 7, 7, 2, *[1] * (2 if device == "cuda" else 3), 5]


def test_a_step_that_cannot_be_recorded_still_runs(device, tmp_path):
    """A dynamic rotation reads the position back from the device."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    path = write_random(save_model(tmp_path / "model", rope_parameters=rope, **SMALL), tmp_path / "a.lamq", mixture)
    steps, wanted = Context(lookatmyquant.load(path, device=device)), load_dense(path)(TOKENS[:1]).logits[0]
    for length in 3, 4, 5, 6:
        assert_near(steps.logits(TOKENS[0, :length].tolist(), 24), wanted[length - 1], 1e-4)


def test_a_packed_model_serves_as_a_plain_one(file, device, tmp_path):
    model, dense = lookatmyquant.load(file).to(device), lookatmyquant.load(file, dense=True)
    tokens, wanted = TOKENS.to(device), dense(TOKENS).logits
    assert model.dtype == torch.float32 and model.lm_head.weight is model.model.embed_tokens.weight
    assert isinstance(model.lm_head.weight, PackedWeight) and not isinstance(dense.lm_head.weight, PackedWeight)
    assert_near(model(tokens).logits, wanted)
    assert torch.equal(model.generate(tokens, max_new_tokens=4).cpu(), dense.generate(TOKENS, max_new_tokens=4))
    assert_near(model.get_parameter(Q)[3:9] * 2, dense.get_parameter(Q)[3:9] * 2)
    assert_near(copy.deepcopy(model).to(torch.bfloat16)(tokens).logits.float(), wanted, 0.05)
    with torch.inference_mode():
        assert_near(model(tokens).logits, wanted)

    inputs = [m.model.embed_tokens(t).requires_grad_() for m, t in ((model, tokens), (dense, TOKENS))]
    for m, x in zip((model, dense), inputs, strict=True):
        m(inputs_embeds=x).logits.square().sum().backward()
    assert_near(inputs[0].grad, inputs[1].grad, 1e-4)

    model.save_pretrained(tmp_path)
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)(TOKENS).logits, wanted)
    with pytest.raises(TypeError, match="dense=True"):
        model.get_parameter(Q).zero_()


@pytest.mark.parametrize("token", [-1, 512])
def test_a_token_outside_the_table_is_an_error(file, token):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        lookatmyquant.load(file)(torch.tensor([[token]]))


def test_what_has_no_kernel_is_decoded_with_a_warning(folder, tmp_path, caplog):
    def matrix(name, columns, rows):
        if "v_proj" in name:
            return Product((drawn(integers(2), columns, rows), around("scale", columns // 2, rows, group=2)))
        return rotated(trellis(2), columns, rows)  # a table whose rows are mixed cannot be looked up

    path = write_random(folder, tmp_path / "a.lamq", matrix)
    with caplog.at_level(logging.WARNING):
        assert_near(lookatmyquant.load(path)(TOKENS).logits, load_dense(path)(TOKENS).logits)
    assert "(1 of type trellis, 2 of type integers), so they are decoded" in caplog.text


def test_format_1_still_opens(device):
    fixtures = Path(__file__).parents[1] / "formats/fixtures"
    wanted = torch.tensor(json.loads((fixtures / "native-1.json").read_text(encoding="utf-8")))
    found = lookatmyquant.load(fixtures / "native-1.lamq", device=device)(torch.arange(16, device=device)[None])
    torch.testing.assert_close(found.logits[0, -1].cpu(), wanted, atol=1e-4, rtol=0)


def greedy(file, tokens, count):
    """transformers' own continuation, from decoded weights."""
    written = load_dense(file).generate(torch.tensor([tokens]), max_new_tokens=count)[0, len(tokens) :]
    return native_tokenizer(file).decode(written, skip_special_tokens=True)


def test_generate_streams_what_transformers_writes(file, device):
    pieces, tokens = [], native_tokenizer(file).encode("The keeper")
    reply = lookatmyquant.generate(file, prompt="The keeper", max_tokens=12, device=device, stream=pieces.append)
    assert reply.text == "".join(pieces) == greedy(file, tokens, 12) and len(pieces) > 1
    assert (reply.prompt_tokens, reply.tokens, reply.stop) == (len(tokens), 12, "max_tokens")

    options = {"prompt": "The", "max_tokens": 8, "temperature": 1.0, "top_p": 0.9, "device": device}
    first, again, other = (lookatmyquant.generate(file, **options, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_sampling_follows_the_temperature_and_top_p():
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05, 9]).log() / 2
    sampler = Sampler(4, temperature=0.5, top_p=0.9, generator=torch.Generator().manual_seed(0))
    shares = torch.tensor([sampler(logits) for _ in range(600)]).bincount() / 600
    torch.testing.assert_close(shares, torch.tensor([0.5, 0.3, 0.15]) / 0.95, atol=0.05, rtol=0)


@pytest.fixture
def script(monkeypatch):
    """Makes the model write these tokens over and over."""

    def install(tokens):
        coming = iter(tokens * 200)
        monkeypatch.setattr(Sampler, "__call__", lambda *_: next(coming))

    return install


def test_writing_stops_at_the_end_of_the_text_or_of_the_context(file, script):
    script([70, 71, 2])
    assert lookatmyquant.generate(file, prompt="a").model_dump(include={"tokens", "stop"}) == {
        "tokens": 2,
        "stop": "end",
    }
    reply = lookatmyquant.generate(file, prompt="\0" * 126)
    assert (reply.prompt_tokens + reply.tokens, reply.stop) == (128, "context")


def test_chat_answers_each_line_and_remembers(file, device, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffHello\r\n\nAgain"))
    assert main(["chat", str(file), "--system", "Be", "--max-tokens", "5", "--device", device, "--json"]) == 0
    history, tokenizer = [{"role": "system", "content": "Be"}], native_tokenizer(file)
    for message, reply in zip(["Hello", "Again"], json.loads(capsys.readouterr().out)["replies"], strict=True):
        history.append({"role": "user", "content": message})
        tokens = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
        assert reply["prompt_tokens"] == len(tokens)
        assert reply["text"] == greedy(file, tokens, 5)
        history.append({"role": "assistant", "content": reply["text"]})


@pytest.mark.parametrize("verb", [["generate", "--prompt", "a"], ["chat"]])
def test_a_model_cannot_drive_the_terminal(file, verb, script, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    script([*native_tokenizer(file).encode("\x1b[2J\r\x9b\x07\u202e\t👩‍🚀\né"), 2])
    assert main([*verb, str(file)]) == 0
    assert capsys.readouterr().out == "\\x1b[2J\\r\\x9b\\x07\\u202e\t👩‍🚀\né\n"


def test_a_reader_that_stops_early_ends_the_writing(file, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        monkeypatch.setattr("sys.stdout", closed)
        assert main(["generate", str(file), "--prompt", "a"]) == 0
    assert all(line.startswith("Compiling") for line in capsys.readouterr().err.splitlines())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.gguf"], "runs in llama.cpp"),
        (["missing.lamq"], "no file"),
        (["--max-tokens", "0"], "--max-tokens must"),
        (["--temperature", "nan"], "--temperature must"),
        (["--top-p", "0"], "--top-p must"),
        (["--device", "tpu"], "not a device"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "\udcff"], "not valid text"),
        (["--prompt", "\1" * 128], "fills the context of 128"),
    ],
)
def test_bad_input_gets_status_2_before_any_weight_is_read(file, arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("lookatmyquant.api.talking.packed_model", None)
    assert main(["generate", "--prompt", "a", *arguments, *[str(file)] * (len(arguments) - 1)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no') }}", "fails")]
)
def test_chat_needs_a_template_that_works(template, message, tmp_path):
    edit_json(save_model(tmp_path / "model", **SMALL) / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InputError, match=message):
        lookatmyquant.chat(write_random(tmp_path / "model", tmp_path / "a.lamq", mixture), "Hello")
