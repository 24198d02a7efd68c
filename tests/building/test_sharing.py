from dataclasses import replace

import pytest
import torch
from support.families import save_family
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant.building import sharing
from lookatmyquant.building.layers import Builder
from lookatmyquant.building.sharing import encode_together
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.formats.write import write_gguf
from lookatmyquant.machine.journal import scratch
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring import blocks
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source
from lookatmyquant.score.kl import scoring, summary

FEW = replace(SETTINGS[Effort.fast], tries=4)


@pytest.mark.parametrize(("family", "calibration"), [("gemma4_moe", None), ("qwen3_moe", "none")])
@torch.no_grad()
def test_a_file_is_the_same_in_any_company(family, calibration, few_tokens, tmp_path, monkeypatch):
    """Between them they have experts, shared keys, and tied, untied and per-layer tables."""
    monkeypatch.setattr("lookatmyquant.planning.layout.GGUF_MENU", ("Q8_0",))
    monkeypatch.setattr("lookatmyquant.model.stack.BATCH_TOKENS", 192)
    model = save_family(tmp_path, family, **{"num_hidden_layers": 1} if calibration else {})
    profile = lookatmyquant.measure(model, effort="fast", calibration=calibration)
    subject, encoded, real = Subject.of(open_source(model), Machine()), [], blocks.encode
    monkeypatch.setattr(blocks, "encode", lambda kind, *rest: encoded.append(kind) or real(kind, *rest))

    def last_of(*files):
        encoded.clear()
        with scratch() as journal:
            *_, builder = encode_together(subject, files, profile.calibration, FEW, journal)
            return [(name, rows.tolist(), packed.numpy().tobytes()) for name, rows, packed in builder.encoded()]

    types = dict.fromkeys(profile.options, "Q4_0")
    alone, count = last_of(types), len(encoded)
    other = {name: "Q5_0" if "attn_q" in name else kind for name, kind in types.items()}
    assert last_of(other, types) == alone and len(encoded) < 1.9 * count


@torch.no_grad()
def test_following_a_third_of_the_text_keeps_much_of_the_cross_terms_gain(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path))
    monkeypatch.setattr("lookatmyquant.planning.layout.GGUF_MENU", ("Q8_0",))
    monkeypatch.setitem(SETTINGS, Effort.fast, replace(FEW, window=64, fit_windows=96, sample_rows=16))
    (path := tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    model = save_model(tmp_path / "model", hidden_size=64, intermediate_size=64)
    profile = lookatmyquant.measure(model, effort="fast", calibration=path)
    subject, text = Subject.of(open_source(model), Machine()), profile.calibration
    types = dict.fromkeys(profile.options, "Q4_0") | {"token_embd.weight": "Q8_0"}

    def kl(builder):
        with scratch() as journal:
            pieces = ((name, packed.numpy()) for name, _, packed in builder(journal).encoded())
            write_gguf(tmp_path / "a.gguf", subject.source, types, pieces)
        return summary(scorer.compare(subject.files.read(tmp_path / "a.gguf"))["check"]).kl

    def follower(journal):
        return encode_together(subject, [types], text, FEW, journal)[0]

    with scoring(subject.source, {"check": torch.from_numpy(text.check)}, Machine()) as scorer:
        own, following = kl(lambda journal: Builder(subject, types, text, FEW, journal)), kl(follower)
        monkeypatch.setattr(sharing, "FINE_BITS", 0)
        without = kl(follower)
    assert without - following > (without - own) / 2 > 0
