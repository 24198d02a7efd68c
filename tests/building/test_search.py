from dataclasses import replace
from functools import partial

import torch

import lookatmyquant
from lookatmyquant.building import search
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source


@torch.no_grad()
def test_search_finds_a_class_whose_damage_was_mismeasured(tiny_model, tiny_profile, tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, Effort.fast, replace(SETTINGS[Effort.fast], tries=8))
    monkeypatch.setattr(search, "FIT_TOKENS", 1024)
    monkeypatch.setattr(search, "CHECK_TOKENS", 256)
    options = {
        name: tuple(o.model_copy(update={"damage": o.damage / (100 if "attn_v" in name else 1)}) for o in menu)
        for name, menu in tiny_profile.options.items()
    }
    wrong, plan_of = tiny_profile.model_copy(update={"options": options}), partial(lookatmyquant.plan, bpw=5)

    def true_damage(plan):
        return sum(o.damage for n, menu in tiny_profile.options.items() for o in menu if o.program == plan.pieces[n])

    found = search.searched(Subject.of(open_source(tiny_model), Machine()), wrong, plan_of, tmp_path / "rough.gguf")
    assert true_damage(found) < 0.5 * true_damage(plan_of(wrong)) and found.bytes <= found.max_bytes
