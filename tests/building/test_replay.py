import pytest
import torch
from support.families import save_family

from lookatmyquant.building.replay import Replay
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import ENTRY, Batch


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "gpt2"])
@torch.no_grad()
def test_stage_by_stage_with_changing_weights_equals_one_plain_run(tmp_path, family):
    subject = Subject.of(open_source(save_family(tmp_path, family)), Machine())
    stack, batch = subject.stack, Batch(torch.arange(80).view(2, 40))
    for step in range(ENTRY, stack.head):
        groups, held, memos = subject.pieces.groups[step], stack.placed(stack.read(subject.source, step)), {}
        for position, group in enumerate(groups):
            arrival = Replay(stack, step, groups, position, held, False)((batch, memos))
            memos |= {position: arrival.memo} if arrival.memo else {}
            held |= {name: held[name].flip(-1) / 2 for name in group.stage.linears}
        found = Replay(stack, step, groups, len(groups), held, True)((batch, memos)).output
        with stack.substituted(held):
            batch = stack.run(step, batch)
        assert memos or step == ENTRY
        torch.testing.assert_close((found.hidden, found.shared), (batch.hidden, batch.shared), rtol=0, atol=0)
