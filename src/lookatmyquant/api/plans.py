"""`plan`, which needs neither the model nor torch."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

from ..errors import InputError
from ..files import replacing
from ..planning import Budget, Layout, Pin, Plan, Profile, load_profile, parse_pins
from ..planning.budget import BudgetOptions
from ..planning.pins import pinned_types
from ..planning.priors.prior import load_prior
from ..planning.recipes import overrides as quantize
from ..planning.recipes.stock import file_type
from ..planning.values import Value
from ..progress import say
from .arguments import PathLike, Pins, as_output, as_path, as_prior, as_size, budget_files, prior_path
from .parts import plan_parts
from .priors import announced
from .summaries import Grid, command_line

CONVERTED, IMPORTANCE, RESULT = "model-16bit.gguf", "imatrix.gguf", "model.gguf"


class Overrides(Value):
    path: str
    plan: str | None  # where the plan itself was written
    needs_imatrix: bool
    copied: list[str]  # the tensors that llama-quantize will not quantize
    inputs: list[list[str]]  # the commands that make the files which `command` reads
    command: list[str]


class Overridden(Plan):
    """A plan that has been written as overrides too."""

    overrides: Overrides

    def save(self, path: Path | str) -> None:
        Plan(**{key: getattr(self, key) for key in Plan.model_fields}).save(path)

    def summary(self) -> Iterable[str | Grid]:
        made = self.overrides
        yield from [f"Wrote {made.plan}: the plan"] if made.plan else []
        yield f"Wrote {made.path}: overrides for llama-quantize, for a file of about {self.bytes:,} bytes"
        yield Grid(["Type", "Pieces"], Counter(self.pieces.values()).most_common())
        copied = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in made.copied)
        yield f"It will not quantize these: {', '.join(copied) or 'none'}"
        yield f"The importance matrix is {'needed for these types' if made.needs_imatrix else 'optional'}. Run:"
        commands = [*made.inputs, made.command]
        commands += [["lamq", "inspect", RESULT, "--plan", made.plan]] if made.plan else []
        commands += [self.command(RESULT, True)] if self.flags else []
        yield from (f"  {command_line(x)}" for x in commands)


def plan(
    profile: Profile | PathLike,
    output: PathLike | None = None,
    *,
    pin: Pins = (),
    split_size: str | int | None = None,
    prior: bool | PathLike = False,
    overrides: PathLike | None = None,
    **options: Unpack[BudgetOptions],
) -> Plan:
    """Choose the type of every piece that does the least damage within one budget."""
    budget, pins, limit, guide = Budget.parse(**options), parse_pins(pin), as_size(split_size), as_prior(prior)
    inputs = [prior_path(guide), *budget_files(options), *([] if isinstance(profile, Profile) else [as_path(profile)])]
    path = None if output is None else as_output(output, None, inputs)
    listing = None if overrides is None else as_output(overrides, None, inputs, text=True)
    if path and listing and str(path.resolve()).casefold() == str(listing.resolve()).casefold():  # as on a Mac
        raise InputError(f"The plan and the overrides would both be {path}. Give each its own name.")
    if listing and budget.max_kl is not None:
        raise InputError(
            "--max-kl holds only for a file that `lamq build` encodes and checks. Give --overrides a size instead."
        )
    profile = profile if isinstance(profile, Profile) else load_profile(as_path(profile))
    if guide:
        loaded = load_prior(prior_path(guide))
        profile = loaded.applied(profile, announced(loaded, guide, profile.layout))
    elif profile.guessed:
        say(f"The profile comes from {profile.guessed}, so any predicted KL is a guess.")
    if listing:
        profile, pins = _for_llama_quantize(profile, pins)
    result = (_writable_plan if listing else plan_parts)(profile, budget, pins, limit)
    if path:
        result.save(path)
    return _overridden(result, profile.layout, listing, path) if listing else result


def _for_llama_quantize(profile: Profile, pins: Sequence[Pin]) -> tuple[Profile, tuple[Pin, ...]]:
    """With room for what it copies from the 16-bit file, where we would store less."""
    quantize.check_overridable(profile)
    ours, damages = profile.layout, profile.damages
    layout = ours if profile.model.base else quantize.as_quantized(ours)  # ours follows a base already
    kept = [Pin(p.name, "F16" if "F16" in damages[p.name] else "BF16") for p in ours.pieces if quantize.is_copied(p)]
    larger = [a.name for a, b in zip(layout.tensors, ours.tensors, strict=True) if a.fixed != b.fixed]
    if names := ", ".join([*larger, *(pin.glob for pin in kept)]):
        say(f"llama-quantize will not quantize {names}, so the plan leaves room for that.")
    return profile.model_copy(update={"layout": layout}), (*pins, *kept)


def _writable_plan(profile: Profile, budget: Budget, pins: Sequence[Pin], limit: int | None) -> Plan:
    """One that llama-quantize can follow."""

    def lacking(types: dict[str, str]) -> str | None:
        pairs = (f"{name} as {kind}" for name, kind in types.items() if not quantize.is_writable(name, kind))
        return next((f"llama-quantize cannot write {pair}: no importance matrix covers it." for pair in pairs), None)

    if reason := lacking(pinned_types(profile.layout, pins)):
        raise InputError(f"{reason} Pin it to another type, or drop --overrides.")
    result = plan_parts(profile, budget, pins, limit)
    if not (reason := lacking(result.pieces)):
        return result
    say(f"{reason} Planning with only the types that it can.")
    menus = {n: tuple(o for o in menu if quantize.is_writable(n, o.program)) for n, menu in profile.options.items()}
    return plan_parts(profile.model_copy(update={"options": menus}), budget, pins, limit)


def _overridden(plan: Plan, layout: Layout, path: Path, plan_path: Path | None) -> Overridden:
    model, types = plan.model, quantize.all_types(layout, plan.pieces)
    copied = [tensor.name for tensor in layout.tensors if quantize.is_copied(tensor)]
    with replacing(path) as partial:
        text = quantize.overrides_text({name: kind for name, kind in types.items() if name not in copied})
        partial.write_text(text, encoding="ascii", newline="\n")
    source, base = (model.base.path, ["--base", model.base.path]) if model.base else (CONVERTED, [])
    label = f"general.file_type=int:{file_type(plan.like, ((types[t.name], t.weights) for t in layout.tensors)).value}"
    flags = "--imatrix", IMPORTANCE, "--tensor-type-file", str(path), "--override-kv", label
    overrides = Overrides(
        path=str(path),
        plan=str(plan_path) if plan_path else None,
        needs_imatrix=any(kind in quantize.NEED_IMPORTANCE for name, kind in types.items() if name.startswith("blk.")),
        copied=copied,
        inputs=[
            *([] if base else [["lamq", "convert", model.name, "-o", CONVERTED]]),
            ["lamq", "measure", model.name, *base, "--imatrix", IMPORTANCE],
        ],
        command=["llama-quantize", *flags, source, RESULT, quantize.RECIPE],
    )
    return Overridden(**dict(plan), overrides=overrides)
