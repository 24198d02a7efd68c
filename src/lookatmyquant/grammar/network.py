"""Nouns as a program sees them: matrices with named indices, joined where they share one.

Nothing here changes in place. A word gives a new network, so a search can try a step and throw it away.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from ..codes.float_formats import Wide
from ..errors import InputError
from .grid import Rule
from .inputs import Inputs
from .nodes import IN, OUT, Node, contract

Data = Literal["weights", "original", "changed"]
STREAM = "stream"


@dataclass(frozen=True, eq=False)
class Matrix:
    """One parameter: a core, inside the nodes that have been split out of it. A vector is one column."""

    indices: tuple[str, str]  # the names of its columns and of its rows
    core: Tensor | Node  # [columns, rows] until it is restricted
    floats: Wide = "f32"  # the model's own, in which anything left unrestricted is stored
    seen: Mapping[str, Inputs] = field(default_factory=dict)  # by Data, in the core's basis; one object for a stage
    gain: bool = False  # a norm's, which multiplies its index entry by entry
    outer: tuple[Node, ...] = ()  # from the inside out

    # What `split`, `scale` and `order` have asked for. They are fitted to the type, so `restrict` carries them out.
    group: int | None = None
    rule: Rule | None = None
    keep: tuple[int, ...] | None = None

    @property
    def values(self) -> Tensor:
        if isinstance(self.core, Node):
            raise InputError(
                f"The matrix is already restricted to {self.core.type}, and cannot be changed again. "
                "Make restrict the last step on each matrix."
            )
        return self.core

    def bare(self, word: str) -> Tensor:
        """The core, for a word that must come before the columns are ordered or scaled."""
        if self.rule or self.keep is not None:
            raise InputError(f"{word} cannot follow {'scale' if self.rule else 'order'}. Put {word} first.")
        return self.values

    def along(self, axis: int) -> list[Node]:
        """The outer nodes that touch one index, from the inside out."""
        return [node for node in self.outer if node.link.axis == axis]

    def contracted(self, but: int = 0) -> Tensor:
        """[columns, rows], leaving out the outermost `but` nodes."""
        core = self.core.values() if isinstance(self.core, Node) else self.core
        return contract(core, ((node.link, node.values()) for node in self.outer[: len(self.outer) - but]))


Judge = Callable[[Mapping[str, Tensor]], float]
"""The error that other values, [columns, rows], for some matrices cause in the model."""


@dataclass(frozen=True)
class Feedback:
    """The arguments of the `sweep` that a step is inside."""

    span: int
    damping: float | None
    drop_unused: bool


@dataclass(frozen=True)
class Network:
    """One matrix, one layer, or all that meets at one point of the residual stream."""

    matrices: Mapping[str, Matrix]  # by parameter name
    focus: tuple[str, ...]  # the matrices that words act on
    judge: Callable[["Network", list[str]], Judge] | None = None  # for a stage of several matrices
    stream: Callable[["Network"], Tensor] | None = None  # H at the point, given the network as it stands
    skip: str | None = None  # the skip connection that leaves the point
    data: Data = "weights"
    sweep: Feedback | None = None

    def updated(self, matrices: Mapping[str, Matrix]) -> "Network":
        return replace(self, matrices={**self.matrices, **matrices})

    def mapped(self, change: Callable[[Matrix], Matrix]) -> "Network":
        """`change` applied to each matrix in focus."""
        changed = {}
        for name in self.focus:
            try:
                changed[name] = change(self.matrices[name])
            except InputError as error:
                raise InputError(f"{name}: {error}" if len(self.matrices) > 1 else str(error)) from None
        return self.updated(changed)

    def stages(self) -> list[list[str]]:
        """The matrices in focus, grouped by the inputs that they share."""
        stages: dict[int, list[str]] = {}
        for name in self.focus:
            stages.setdefault(id(self.matrices[name].seen), []).append(name)
        return list(stages.values())

    def readers(self, index: str) -> list[str]:
        return self._touching(index, IN)

    def writers(self, index: str) -> list[str]:
        return self._touching(index, OUT)

    def inputs(self, matrix: Matrix) -> Inputs | None:
        return None if self.data == "weights" else self.needed_inputs(matrix, "fit_to")

    def needed_inputs(self, matrix: Matrix, word: str) -> Inputs:
        if self.stream:
            raise InputError(f"{word} cannot see a matrix's inputs inside each('point', ...). Put it afterwards.")
        if self.data == "weights":
            raise InputError(f"{word} needs data. Put fit_to('original') or fit_to('changed') before it.")
        return matrix.seen[self.data]

    def all_or_none(self, names: Iterable[str], word: str) -> bool:
        """Whether matrices that must change together are in focus."""
        inside = {name: name in self.focus for name in names}
        if len(set(inside.values())) > 1:
            raise InputError(f"{word} must act on all of {', '.join(inside)}, which share an index, or on none.")
        return any(inside.values())

    def _touching(self, index: str, axis: int) -> list[str]:
        return [name for name, matrix in self.matrices.items() if matrix.indices[axis] == index]
