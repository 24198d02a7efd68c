"""Fitting an exact rewrite to a model, and choosing its widths by what they do to a plan."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..effort import Effort
from ..errors import InputError
from ..model.checkpoint import HEAD
from ..model.equivalent import DOWN, OUTPUT, Equivalent, stage_widths
from ..planning import Budget, Pin, Rewrite, make_plan
from ..progress import say, track
from ..text.calibration import Windows
from .importance import summed_inputs
from .profile import measure_profile
from .subject import Subject

FIT_TOKENS, CHECK_TOKENS = 4096, 2048  # enough to compare, since every candidate is measured on the same ones
NOISE = 1.05  # how much better the model as it is must look in that comparison
# A column's scale is its inputs' mean square and its own size, to these powers. Error feedback deals with large inputs.
INPUT_POWER, SIZE_POWER = 0.06, -0.9
MOST_SCALE = 16


def best_rewrite(
    subject: Subject, shapes: Sequence[Subject], text: Windows, budget: Budget, pins: Sequence[Pin], seed: int
) -> Subject:
    """Rewritten to the widths of one of `shapes`, or as it is if that makes a better plan for this budget."""
    fit, check = (x[:: -(-x.numel() // most)] for x, most in ((text.fit, FIT_TOKENS), (text.check, CHECK_TOKENS)))
    source, sample = subject.source, replace(text, fit=fit, check=check, extra=None)
    scales, ranked = _fitted(subject, fit)
    allowances = {subject: NOISE} if subject in shapes else {}
    for config in (shape.source.config for shape in shapes):
        width, inner = config.hidden_size, config.intermediate_size
        places = torch.arange(width) % len(ranked)  # padding shares out the channels that matter most
        rewrite = Rewrite(order=ranked[places.sort().values].int().numpy(), inner=inner, scales=scales)
        allowances[Subject.of(Equivalent(source, rewrite), subject.machine)] = 1

    def cost(candidate: Subject) -> float:
        profile = measure_profile(candidate, sample, Effort.fast, seed)
        try:
            plan = make_plan(profile, budget, pins)
        except InputError as error:
            say(f"With {_named(candidate)}: {error}")
            return math.inf
        say(f"With {_named(candidate)}: {plan.bytes:,} bytes, and a first estimate of KL {plan.predicted_kl:.4g}.")
        # A bit more for each weight divides KL by about four.
        size = 4 ** (8 * plan.bytes / source.parameters) if budget.max_kl else 1
        return allowances[candidate] * size * (plan.predicted_kl or 0)

    best = min(allowances, key=cost) if len(allowances) > 1 else next(iter(allowances))
    say(f"Using {_named(best)}.")
    return best


def _named(subject: Subject) -> str:
    return ", ".join(subject.source.changes) if isinstance(subject.source, Equivalent) else "no rewrite"


def _fitted(subject: Subject, windows: Tensor) -> tuple[dict, Tensor]:
    """Each stage's scales, and the stream's channels by falling importance."""
    source, sums, widths = subject.source, summed_inputs(subject, windows), stage_widths(subject.source)
    stages = {group.stage.name: group for groups in subject.pieces.groups.values() for group in groups}
    scales = {name: torch.ones(width) for name, width in widths.items()}
    importance = torch.zeros(source.config.hidden_size)
    for name in track([name for name in widths if name in stages], "Choosing scales"):
        pieces = stages[name].pieces
        blocks = (source.tensor(piece.weight, rows) for piece in pieces for rows in piece.blocks())
        sizes = torch.stack([normalize(block.float(), dim=1).square().sum(0) for block in blocks]).sum(0)
        inputs = torch.ones_like(sizes) if name == HEAD else sums[f"{pieces[0].name}.in_sum2"][0].float()
        if OUTPUT in name:  # heads that share values share scales
            shape = source.config.num_key_value_heads, -1, len(sizes) // source.config.num_attention_heads
            sizes, inputs = (x.view(shape).sum(1).flatten() for x in (sizes, inputs))
        sizes, inputs = _relative(sizes), _relative(inputs)
        scales[name] = (inputs**INPUT_POWER * sizes ** (SIZE_POWER / 2)).clamp(1 / MOST_SCALE, MOST_SCALE)
        if OUTPUT not in name and DOWN not in name and name != HEAD:
            importance += (inputs * sizes).log()
    return {name: values.numpy() for name, values in scales.items()}, importance.argsort(descending=True, stable=True)


def _relative(x: Tensor) -> Tensor:
    """To the median. A dead column counts as a very small one."""
    return (x / x.median()).nan_to_num(1, 1).clamp(min=1e-6)
