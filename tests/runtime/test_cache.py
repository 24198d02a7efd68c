"""The packed cache against the scorer, which rounds whole windows and keeps no cache."""

import copy
from types import SimpleNamespace

import pytest
import torch
from runtime.planned_files import write_planned
from support.families import save_family
from support.programs import native_tokenizer, native_weights
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.codes import cache as codes
from lookatmyquant.codes.packing import pack_bits
from lookatmyquant.machine.resources import CPU
from lookatmyquant.model.source import without_weights
from lookatmyquant.model.stack import ENTRY, Batch, Stack
from lookatmyquant.model.trace import trace
from lookatmyquant.planning.caches import by_reader
from lookatmyquant.planning.menus import NATIVE_CACHES
from lookatmyquant.runtime import cache, cpu
from lookatmyquant.runtime.context import Context

TOKENS = torch.randint(3, 500, (2, 20), generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
FAMILIES = {
    "llama": SMALL,
    "gpt2": {"n_embd": 64},
    "gemma4": SMALL | {"global_head_dim": 32, "hidden_size_per_layer_input": 16, "sliding_window": 8},
    "qwen3_5": SMALL | {"head_dim": 64, "num_hidden_layers": 2, "full_attention_interval": 2},
    "gpt_oss": SMALL | {"sliding_window": 8},
    "deepseek_v3": {"hidden_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 2},
}


def make(folder, family):
    """A file, and what its plan says of each cache."""
    config = without_weights(save_family(folder, family, **FAMILIES[family]), family).config
    caches = trace(Stack(config, torch.float32)).caches
    types = dict(zip((cache.name for cache in caches), ["KV3", "KV2", "F16", "KV4"], strict=False))
    path = write_planned(folder, folder / "a.lamq", lambda *_: "LM4", by_reader(caches, types))
    return path, [(cache, types[cache.name]) for cache in caches]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return make(tmp_path_factory.mktemp("cache"), "llama")[0]


@torch.no_grad()
def scored(path, tokens):
    """The logits that `eval` compares, and those that it would with an exact cache."""
    weights, stack = native_weights(path, CPU)
    for each in stack, stack.like(torch.float32, {}):
        batch = Batch(tokens)
        for step in range(ENTRY, each.head + 1):
            with each.substituted(each.placed(each.read(weights, step))):
                batch = each.run(step, batch)
        yield batch.hidden.view(*tokens.shape, -1)


def assert_as_scored(found, wanted, exact):
    """An entry on the edge between two levels may fall either way, so the measure is the cache's own effect."""
    assert (found.cpu() - wanted).norm() < 0.1 * (exact - wanted).norm()


@pytest.mark.parametrize("bits", NATIVE_CACHES.values())
@pytest.mark.parametrize("width", [5, 64])
def test_vectors_are_packed_with_no_gaps(bits, width, monkeypatch):
    monkeypatch.setattr(codes, "PIECE", 1000)
    x = torch.randn(2, 3, 50, width, generator=torch.Generator().manual_seed(bits)).index_fill(2, torch.tensor(7), 0)
    data, (places, scale) = codes.packed(x, bits), codes.encoded(x, bits)
    assert data[1, 2, 49].numpy().tobytes() == pack_bits(places[1, 2, 49].numpy(), bits).tobytes() + bytes(
        scale[1, 2, 49].numpy().data
    )
    for unpacked in codes.unpacked, cpu.unpacked:
        torch.testing.assert_close(unpacked(data, width, bits), codes.levels(bits, CPU)[0][places] * scale)


@pytest.mark.parametrize("window", [None, 5])
def test_attention_sees_rounded_vectors_but_for_the_first_after_any_padding(window, monkeypatch):
    monkeypatch.setattr("lookatmyquant.model.attention.SCORES", 40)
    query, key, value = torch.randn(3, 3, 4, 14, 8, generator=torch.Generator().manual_seed(0))
    key, value, pads, places = key[:, :2], value[:, :2], [0, 2, 6], torch.arange(14)
    visible = (places <= places[:, None]) & (places > places[:, None] - (window or 14))
    mask = visible & (places >= torch.tensor(pads).view(3, 1, 1, 1))
    layer = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
    layer.__class__, module, found = cache._packed_kind(type(layer)), SimpleNamespace(cache_bits=(3, 2)), []
    for some in slice(0, 4), slice(4, 8), slice(8, 9), slice(9, 14):
        seen = mask[:, :, some, layer.get_mask_sizes(1)[1] : some.stop]
        new = layer.update(key[:, :, some], value[:, :, some])
        found.append(cache._attention(module, query[:, :, some], *new, seen, cache_layer=layer)[0])
    for row, pad in enumerate(pads):
        kept = codes.rounded(key[row, :, pad:], "KV3"), codes.rounded(value[row, :, pad:], "KV2")
        wanted = torch.nn.functional.scaled_dot_product_attention(
            query[row, :, pad:], *kept, visible[pad:, pad:], enable_gqa=True
        )
        torch.testing.assert_close(torch.cat(found, 1)[row, pad:], wanted.transpose(0, 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_scored_logits_from_a_cache_of_the_planned_size(family, device, tmp_path):
    path, caches = make(tmp_path, family)
    model, tokens, (wanted, exact) = lookatmyquant.load(path, device=device), TOKENS.to(device), scored(path, TOKENS)
    assert_as_scored(model(tokens, use_cache=False).logits, wanted, exact)
    found, kept = [], None
    for some in tokens.split([5, 1, 10, 1, 1, 2], 1):
        output = model(some, cache=kept, use_cache=True)
        found, kept = [*found, output.logits], output.cache
    assert_as_scored(torch.cat(found, 1), wanted, exact)
    for planned, kind in caches:
        held = getattr(kept.layers[planned.layers[0]], planned.side)
        positions = planned.window - 1 if planned.window else 20
        assert held[0].nbytes == planned.bytes_as(kind, positions) * (2 if kind == "F16" else 1)
        assert all(kept.layers[reader].keys is None for reader in planned.layers[1:])
    steps = Context(model)
    found = torch.stack([steps.logits(TOKENS[0, :length].tolist(), 20) for length in (12, 13, 20)])
    assert_as_scored(found, wanted[0, [11, 12, 19]], exact[0, [11, 12, 19]])


@pytest.mark.parametrize("dense", [False, True])
def test_generate_gives_the_scored_logits_in_a_padded_batch(file, dense):
    model, mask = copy.deepcopy(lookatmyquant.load(file, dense=dense)), torch.arange(8) >= torch.tensor([[0], [3]])
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    written = model.generate(TOKENS[:, :8], attention_mask=mask.long(), **options)
    assert written.cache.layers[0].keys.dtype == torch.uint8
    wanted, exact = (logits[0, -5:] for logits in scored(file, written.sequences[1:, 3:-1]))
    assert_as_scored(torch.stack(written.logits)[:, 1], wanted, exact)


def test_a_cache_can_be_reordered_cropped_and_copied(file):
    model, kept, (wanted, exact) = lookatmyquant.load(file), DynamicCache(), scored(file, TOKENS)
    model(TOKENS[:, :4], cache=kept)
    kept.batch_repeat_interleave(2)
    kept.reorder_cache(torch.tensor([2, 1, 0, 3]))
    kept.batch_select_indices(torch.tensor([0, 1]))
    kept.crop(-2)
    found = model(TOKENS.flip(0)[:, 2:6], cache=copy.deepcopy(kept)).logits
    assert_as_scored(found.flip(0), wanted[:, 2:6], exact[:, 2:6])
    kept.reset()
    assert_as_scored(model(TOKENS[1:], cache=kept).logits, wanted[1:], exact[1:])


def test_the_commands_write_with_the_files_cache(file):
    tokenizer, message = native_tokenizer(file), [{"role": "user", "content": "Hello"}]
    model = lookatmyquant.load(file, dense=True)

    def greedy(tokens):
        written = model.generate(torch.tensor([tokens]), max_new_tokens=8, use_cache=False)
        return tokenizer.decode(written[0, len(tokens) :], skip_special_tokens=True)

    reply = lookatmyquant.generate(file, prompt="The keeper", max_tokens=8, device="cpu")
    assert reply.text == greedy(tokenizer.encode("The keeper"))
    [reply] = lookatmyquant.chat(file, "Hello", max_tokens=8, device="cpu").replies
    assert reply.text == greedy(tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=False))


def test_what_would_not_give_the_scored_logits_is_refused(file):
    model, filled = lookatmyquant.load(file), DynamicCache()
    filled.update(*torch.zeros(2, 2, 2, 1, 16), 0)
    with pytest.raises(InputError, match="cache_implementation"):
        model.generate(TOKENS, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(InputError, match="one that this model has filled"):
        model(TOKENS, cache=filled)
    model.set_attn_implementation("sdpa")
    with pytest.raises(InputError, match="attention that it was loaded with"):
        model(TOKENS)
