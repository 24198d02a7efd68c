"""Keeping a plan within `--split-size`, and its parts within the budget."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import GGMLQuantizationType

from ..errors import InputError
from ..formats.header import Entry, aligned
from ..formats.split import PART_BYTES, bytes_alone, partition
from ..planning import Budget, Layout, Pin, Plan, Profile, Tensor, make_plan
from ..planning.allocate import smallest_types
from ..progress import say


def check_parts(
    metadata: Mapping[str, Any], entries: list[Entry], limit: int | None, max_bytes: int | None = None
) -> None:
    """Refuse, before it is written, a file that cannot be split or whose parts are too large together."""
    parts = partition(metadata, entries, limit) if limit else []
    total = sum(len(header) + sum(aligned(entry.bytes) for entry in part) for header, part in parts)
    if max_bytes is not None and total > max_bytes:
        raise InputError(
            f"With their headers, the {len(parts)} parts take {total:,} bytes, over the plan's ceiling of "
            f'{max_bytes:,}. Give `lamq plan` the same --split-size, or set "max_bytes" in the plan to {total}.'
        )


def with_parts(layout: Layout, budget: Budget, pins: Sequence[Pin], limit: int | None) -> Layout:
    """The layout with room for the header of every part that a plan could need."""
    if not limit:
        return layout
    if layout.native:
        raise InputError("A native file is not split. Drop --split-size.")
    smallest = smallest_types(layout, pins)
    check_parts({}, [_entry(tensor, tensor.fixed or smallest[tensor.name]) for tensor in layout.tensors], limit)
    if budget.hardware:  # its ceiling is the planned file, whatever size that has
        return layout.with_extra(PART_BYTES * (len(layout.tensors) + 1))
    if (ceiling := budget.max_bytes(layout)) is None:
        return layout
    # Any two neighbours hold more than fits in one.
    return layout.with_extra(PART_BYTES * min(2 * ceiling // max(1, limit - PART_BYTES) + 2, len(layout.tensors) + 1))


def plan_parts(profile: Profile, budget: Budget, pins: Sequence[Pin], limit: int | None) -> Plan:
    profile = profile.model_copy(update={"layout": with_parts(profile.layout, budget, pins, limit)})
    plan = make_plan(profile, budget, pins)
    if large := [piece.name for piece in profile.layout.pieces if not _fits(piece, plan.pieces[piece.name], limit)]:
        say(f"{large[0]} would not fit in a part as {plan.pieces[large[0]]}. Planning with only the types that do.")
        return make_plan(within_parts(profile, limit), budget, pins)
    return plan


def within_parts(profile: Profile, limit: int | None) -> Profile:
    """Without the options that no part could hold."""
    pieces, menus = profile.layout.pieces, profile.options
    options = {p.name: tuple(option for option in menus[p.name] if _fits(p, option.program, limit)) for p in pieces}
    if name := next((name for name, menu in options.items() if not menu), None):
        raise InputError(f"{name} fits in no part as any type that the profile measured. Raise --split-size.")
    return profile.model_copy(update={"options": options})


def _fits(piece: Tensor, kind: str, limit: int | None) -> bool:
    return not limit or bytes_alone(_entry(piece, kind)) <= limit


def _entry(tensor: Tensor, kind: str) -> Entry:
    return Entry(tensor.name, GGMLQuantizationType[kind], tensor.shape, 0)
