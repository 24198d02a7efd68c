from dataclasses import replace

import pytest
import torch
from support.families import SHALLOW, save_family
from support.oracle import decoded
from support.tiny import TEXT

import lookatmyquant
from lookatmyquant import progress
from lookatmyquant.building import tuning
from lookatmyquant.building.adjustable import Adjustable
from lookatmyquant.building.layers import Builder
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.formats.scales import NativeScales
from lookatmyquant.formats.write import write_gguf
from lookatmyquant.machine import resources
from lookatmyquant.machine.journal import Journal, scratch
from lookatmyquant.measuring import fitting
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source

FEW = replace(SETTINGS[Effort.fast], window=32, fit_windows=16, check_windows=8, sample_rows=16, tries=8)
TUNED = replace(FEW, extra_windows=48, tuning_rounds=2, tuning_windows=32, least_tuned=0.1)


@pytest.mark.parametrize("family", ["gpt2", "gemma4_moe", "qwen3_5"])
@torch.no_grad()
def test_the_gradient_is_that_of_the_written_file(family, tmp_path, monkeypatch):
    """Between them they transpose, fuse, stack, share keys, permute columns and shift gains."""
    monkeypatch.setattr(resources, "fastest_dtype", lambda _: torch.float32)
    source, path = open_source(save_family(tmp_path / "model", family)), tmp_path / "a.gguf"
    subject, tokens = Subject.of(source, resources.Machine()), torch.arange(3, 27)[None]
    pieces = subject.pieces.layout.pieces
    types = {piece.name: "Q3_K" if i % 2 and piece.fits("Q3_K") else "Q4_1" for i, piece in enumerate(pieces)}
    with scratch() as journal:
        blocks = Builder(subject, types, None, FEW, journal).encoded()
        write_gguf(path, source, types, ((name, packed.numpy()) for name, _, packed in blocks))
        untouched, model = path.read_bytes(), Adjustable(subject, types, path, resources.CPU)
        found = tuning.Tuner(subject, types, model, journal, [tokens]).gradients(0)

    def whole(weights):
        return source.load(torch.float32, weights)

    wanted, before = whole(None)(tokens).logits.softmax(-1), whole(decoded(path, source)).requires_grad_()
    with torch.enable_grad():
        (-wanted * before(tokens).logits.log_softmax(-1)).sum().backward()
    for gains in (False, True):
        changes = {name: 0.05 * slope.sign() * ((name not in types) == gains) for name, slope in found.items()}
        model.write(changes)
        after = decoded(path, source)
        moved = sum((p.grad * (after[name] - p)).sum() for name, p in before.named_parameters() if p.grad is not None)
        assert 0 < moved.item() == pytest.approx(sum(found[name] @ changes[name] for name in found).item(), rel=0.01)
    model.write(model.unchanged())
    assert path.read_bytes() == untouched


def test_a_native_file_knows_which_gains_are_shifted(tmp_path):
    model = save_family(tmp_path / "model", "gemma3", **SHALLOW["gemma3"])
    lookatmyquant.run(model, path := tmp_path / "a.lamq", program="rtn")
    assert set(NativeScales(path, open_source(model), {}).shifts.values()) == {1}


@pytest.fixture(scope="module")
def plan(tiny_model, tmp_path_factory):
    (text := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT * 6, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, Effort.default, TUNED)
        patch.setattr("lookatmyquant.planning.layout.GGUF_MENU", ("Q2_K", "Q8_0"))
        patch.setattr("lookatmyquant.model.stack.BATCH_TOKENS", 128)
        yield lookatmyquant.plan(lookatmyquant.measure(tiny_model, calibration=text), bpw=3)


@pytest.fixture(scope="module")
def untuned(plan, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SETTINGS, Effort.default, FEW)
        built = lookatmyquant.build(plan, path := tmp_path_factory.mktemp("untuned") / "a.gguf")
    return built.measured_kl, path.read_bytes()


def test_tuning_lowers_the_kl_and_carries_on_after_a_stop(plan, untuned, tmp_path, monkeypatch):
    assert plan.calibration.extra.shape == (48, 32)
    assert lookatmyquant.build(plan, tmp_path / "a.gguf").measured_kl < 0.97 * untuned[0]
    real, steps = Journal.finish, []

    def finish(self, step, drop=()):
        real(self, step, drop)
        if step.startswith("tuned"):
            steps.append(step)
            if step == "tuned10":
                raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "finish", finish)
    with pytest.raises(KeyboardInterrupt):
        lookatmyquant.build(plan, tmp_path / "b.gguf")
    lookatmyquant.build(plan, tmp_path / "b.gguf")
    assert steps == [f"tuned{i}" for i in range(16)]
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(("per_column", "windows"), [(0, 16), (2, 32), (100, 64)])
def test_wide_matrices_are_fitted_on_extra_text(per_column, windows, plan, tiny_model, monkeypatch):
    monkeypatch.setattr(fitting, "TOKENS_A_COLUMN", per_column)
    found = fitting.fitted_windows(plan.calibration, Subject.of(open_source(tiny_model), resources.Machine()).pieces)
    assert found.tolist() == [*plan.calibration.fit.tolist(), *plan.calibration.extra.tolist()][:windows]


def test_the_original_is_run_only_on_windows_that_building_left_out(plan, tmp_path, monkeypatch):
    def compared(self, *_):
        flows = {flow for flow, _, _ in self._places.values() if flow.name == "wanted"}
        fit, _, extra = (list(map(tuple, windows.tolist())) for windows in plan.calibration.windows)
        run = {tuple(window) for flow in flows for batch in flow.tokens for window in batch.tolist()}
        assert set() < run == {*extra[16:]} - {*fit, *extra[:16]}  # the text repeats, and so may a window
        whole = open_source(plan.model.name).load(torch.float32).model
        whole.norm = torch.nn.Identity()
        found = [flow.batch(len(whole.layers), i).hidden[row] for flow, i, row in self._places.values()]
        wanted = whole(torch.tensor(list(self._places))).last_hidden_state
        assert torch.allclose(torch.stack(found), wanted, atol=1e-3)
        raise KeyboardInterrupt

    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path))
    monkeypatch.setattr(resources, "fastest_dtype", lambda _: torch.float32)
    monkeypatch.setattr(fitting, "TOKENS_A_COLUMN", 2)
    monkeypatch.setattr(tuning.Tuner, "descend", compared)
    with pytest.raises(KeyboardInterrupt):
        lookatmyquant.build(plan, tmp_path / "a.gguf")


def test_tuning_that_does_harm_is_undone(plan, untuned, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "RATE", -0.05)
    built = lookatmyquant.build(plan, tmp_path / "a.gguf")
    assert (built.measured_kl, (tmp_path / "a.gguf").read_bytes()) == untuned


def test_a_model_that_does_not_fit_is_not_tuned_and_says_so(plan, untuned, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "tuning_bytes", lambda _: (2 * 10**9, 10**9))
    monkeypatch.setattr("lookatmyquant.estimating.needs.tuning_bytes", tuning.tuning_bytes)
    with progress.shown():
        lookatmyquant.build(plan, tmp_path / "a.gguf", max_memory="2GB", device="cpu")
    said = capsys.readouterr().err
    assert said.index("Tuning needs 3.0 GB of memory, so it will be left out") < said.index("Encoding")
    assert (tmp_path / "a.gguf").read_bytes() == untuned[1]
