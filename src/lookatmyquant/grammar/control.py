"""Control words: what steps act on, in which order, and fitted to which data."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from ..codes.matmul import product
from ..errors import InputError
from ..planning.names import nearest
from .exact import Size
from .grid import by_group
from .network import Data, Feedback, Judge, Matrix, Network
from .nodes import IN, by_column
from .word import WORDS, Program, Word, of_kind, term, verb

MOST_OPTIONS = 64
MISPLACED = "each('point', ...) needs a whole model, and only fit_to may come before it."
Name = Annotated[str, Field(min_length=1, max_length=200)]
Names = Name | Annotated[tuple[Name, ...], Field(max_length=64)]
Options = (
    Annotated[Word, of_kind("options", "vary(clip(), 'limit', 1.0, 0.5, 6)")]
    | Annotated[tuple[Program, ...], Field(min_length=1, max_length=MOST_OPTIONS)]
)
Damping = Annotated[float, Field(ge=0, le=1000)]


@verb("control")
def fit_to(network: Network, data: Data) -> Network:
    """Later steps see the weights alone, the original model's inputs, or those of the model as changed so far."""
    return replace(network, data=data)


@verb("control")
def order(network: Network, keep: Annotated[tuple[Size, ...], Field(max_length=8)] = ()) -> Network:
    """Settle the columns by falling energy of their inputs, leaving aligned runs of each size in `keep` together."""
    if any(large % small for small, large in zip(sorted(keep), sorted(keep)[1:], strict=False)):
        raise InputError(f"The runs that order keeps must divide one another, which {keep} do not.")

    def ordered(matrix: Matrix) -> Matrix:
        network.needed_inputs(matrix, "order")
        return replace(matrix, core=matrix.values, keep=keep)

    return network.mapped(ordered)


@verb("control")
def sweep(
    network: Network,
    steps: Program,
    span: Annotated[int, Field(ge=1, le=4096)] = 128,
    damping: Damping | None = 0.01,
    drop_unused: bool = False,
) -> Network:
    """Restrict a column at a time, moving the later ones to make up for each error.

    Scales and masks in `steps` are fitted as each `span` begins. `damping` is the share of H's mean diagonal that is
    added to its diagonal; None is the compiler's own, heavier damping. `drop_unused` first zeroes the columns whose
    input is always zero, so that they take up none of a group's range and are the first to be pruned.
    """
    if not any(word.name == "restrict" for word in steps.within()):
        raise InputError("sweep needs a restrict among its steps, such as sweep(restrict(integers(4))).")
    return replace(steps(replace(network, sweep=Feedback(span, damping, drop_unused))), sweep=network.sweep)


@verb("control")
def on(network: Network, names: Names, steps: Program, but: Names = ()) -> Network:
    """Run `steps` on the matrices whose names end in one of `names`, but in none of `but`. * matches anything."""
    skipped = matching(network.focus, but)
    return _focused(network, [name for name in matching(network.focus, names) if name not in skipped], steps)


@verb("control")
def each(network: Network, place: Literal["joint", "point"], steps: Program) -> Network:
    """Run `steps` at each stage that has a neighbour to fold a scale into, or at each point of the residual stream."""
    if place == "point":  # a whole model's first pass takes these off the front of the program
        raise InputError(MISPLACED)
    stages = [names for names in network.stages() if network.writers(network.matrices[names[0]].indices[IN])]
    if network.stream or (network.focus and not stages):
        raise InputError(f"each('joint', ...) finds nothing to fold into before {', '.join(network.focus)}.")
    for names in stages:
        network = _focused(network, names, steps)
    return network


@term("options")
def vary(
    step: Program, argument: Name, first: float, last: float, count: Annotated[int, Field(ge=2, le=MOST_OPTIONS)]
) -> tuple[Word, ...]:
    """`count` copies of a step, with one argument going evenly from `first` to `last`."""
    values = [round(first + (last - first) * i / (count - 1), 12) for i in range(count)]
    if step.name not in WORDS or not all(map(math.isfinite, values)):
        raise InputError("vary takes one word, and finite values. To search over longer steps, list them.")
    return tuple(step.changed(**{argument: int(value) if value.is_integer() else value}) for value in values)


@verb("control")
def search(
    network: Network, among: Options, then: Program | None = None, per: Literal["stage", "group"] = "stage"
) -> Network:
    """Run whichever of `among` leaves the least error once `then` has followed it. The first best wins.

    `then` is only tried, not kept. A stage is judged where its block ends; a group by its share of the output.
    """
    options = among.value if isinstance(among, Word) else among
    if any(word.name == "search" for program in [*options, then or options[0]] for word in program.within()):
        raise InputError("A search cannot hold another. Put them one after the other.")
    if network.stream:
        raise InputError("search cannot run inside each('point', ...). Put it afterwards.")
    if per == "group":
        return network.mapped(lambda matrix: _best_by_group(network, matrix, options, then))
    for names in network.stages():
        alone = replace(network, matrices={name: network.matrices[name] for name in names}, focus=tuple(names))
        judge = _judge(network, names)
        errors = [judge((option >> then if then else option)(alone).matrices) for option in options]
        network = _focused(network, names, options[int(torch.tensor(errors).nan_to_num(torch.inf).argmin())])
    return network


def matching(names: Iterable[str], patterns: str | tuple[str, ...]) -> list[str]:
    ends = [f"*.{pattern.lower().removesuffix('.weight')}" for pattern in _listed(patterns)]
    return [name for name in names if any(fnmatchcase("." + name.lower().removesuffix(".weight"), e) for e in ends)]


def check_names(program: Word, names: list[str]) -> None:
    """Refuse a name in an `on` that no matrix has. One in `but` with a * is there for any model that needs it."""
    if any(word.name == "each" and word["place"] == "point" for word in program.within()):
        raise InputError(MISPLACED)  # the names inside it are of other matrices
    short = list(dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names))
    for word in (word for word in program.within() if word.name == "on"):
        for pattern in (*_listed(word["names"]), *(name for name in _listed(word["but"]) if "*" not in name)):
            if not matching(names, pattern):
                raise InputError(f"No matrix is named {pattern!r}.{nearest(pattern, short)} It has {', '.join(short)}.")


def _listed(patterns: str | tuple[str, ...]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else patterns


def _focused(network: Network, names: list[str], steps: Word) -> Network:
    return replace(steps(replace(network, focus=tuple(names))), focus=network.focus, data=network.data)


def _judge(network: Network, names: list[str]) -> Callable[[Mapping[str, Matrix]], float]:
    before = {name: network.matrices[name] for name in names}
    inputs = network.inputs(before[names[0]])
    if inputs and network.judge and len(network.readers(before[names[0]].indices[IN])) > 1:
        in_model: Judge = network.judge(network, names)
        return lambda after: in_model({name: after[name].contracted() for name in names})

    def at_outputs(after: Mapping[str, Matrix]) -> float:
        errors = torch.hstack([after[name].contracted(len(m.outer)) - m.values for name, m in before.items()])
        return (errors * (product(inputs.sums.h, errors) if inputs else errors)).sum().item()

    return at_outputs


def _best_by_group(network: Network, matrix: Matrix, options: tuple[Word, ...], then: Word | None) -> Matrix:
    before, inputs = matrix.bare("search"), network.inputs(matrix)
    group = matrix.group or len(before)
    blocks = [product(x, x.T) for x in inputs.sums.sample.split(group)] if inputs else []
    alone = replace(network, matrices={"": matrix}, focus=("",))
    best, least = before, None
    for option in options:
        tried = option(alone)
        [changed] = tried.matrices.values()
        if vars(replace(changed, core=before)) != vars(matrix) or not isinstance(changed.core, Tensor):
            raise InputError(f"A search by group can only move weights, as clip does, and {option} does more.")
        miss = (then(tried) if then else tried).matrices[""].contracted(len(matrix.outer)) - before
        weighed = torch.cat([h @ part for h, part in zip(blocks, miss.split(group), strict=True)]) if inputs else miss
        errors = by_group(miss * weighed, group, torch.sum)
        least = torch.full_like(errors, torch.inf) if least is None else least
        best = changed.core.where(by_column(errors < least, group, len(before)), best)
        least = torch.minimum(errors, least)
    return replace(matrix, core=best)
