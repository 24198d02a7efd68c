"""A program's steps: the pass that each belongs to, the matrices that it reaches, and running them."""

from collections.abc import Callable, Iterator, Sequence

from ..grammar.control import matching
from ..grammar.network import Network
from ..grammar.show import describe
from ..grammar.word import Word

Show = Callable[[str], None]


def two_passes(program: Word) -> tuple[list[list[Word]], list[Word]]:
    """The steps of each leading each("point", ...), and the steps after them. A fit_to carries on into both."""
    along_stream: list[list[Word]] = []
    data: list[Word] = []
    for place, step in enumerate(program.steps):
        if step.name == "fit_to":
            data = [step]
        elif step.name == "each" and step["place"] == "point":
            along_stream.append(data + list(step["steps"].steps))
        else:
            return along_stream, data + list(program.steps[place:])
    return along_stream, []


def reaching(steps: Sequence[Word], name: str) -> Iterator[Word]:
    """The steps that have a matrix in focus, taken out of the `on` words around them."""
    for step in steps:
        if step.name != "on":
            yield step
        elif matching([name], step["names"]) and not matching([name], step["but"]):
            yield from reaching(step["steps"].steps, name)


def rewritten(steps: Sequence[Word], network: Network, show: Show | None = None) -> Network:
    if show and steps:
        show(f"{'The first point of the stream' if network.stream else 'The first layer'}\n{describe(network)}")
    for step in steps:
        network, before = step(network), network
        if show:
            show(f"{step}\n{describe(network, before)}".rstrip())
    return network
