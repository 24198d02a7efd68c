"""`inspect`, which needs neither the model nor torch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pydantic import BaseModel

from ..errors import InputError
from ..formats.inspection import Inspection, inspect_gguf
from ..formats.native.header import inspect_native
from ..planning import Layout, Plan, load_plan
from ..planning.caches import by_reader
from ..planning.menus import BAND, EXACT_CACHE, FLOATS, NATIVE_CODES, TRELLISES, is_program, known_type
from ..planning.recipes.overrides import all_types
from ..planning.recipes.stock import left_alone
from .arguments import PathLike, as_path, is_native

# A native file names each type as the grammar does.
MENU_NAMES = {f"floats({kind.lower()!r})": kind for kind in FLOATS} | {
    f"computed_trellis({bits}, height={BAND})" if kind in TRELLISES else f"gaussian({bits})": kind
    for kind, bits in NATIVE_CODES.items()
}


class Agreement(BaseModel):
    """A file that has a plan's types."""

    path: str
    bytes: int
    pieces: int  # that were compared
    notes: list[str]

    def summary(self) -> Iterable[str]:
        yield f"{self.path} agrees with the plan: {self.pieces} pieces compared."
        yield from self.notes


def inspect(file: PathLike, *, plan: Plan | PathLike | None = None) -> Inspection | Agreement:
    """What is stored where. Given a `plan`, refuses a file whose types differ from it, and lists the differences."""
    path = as_path(file)
    found = inspect_native(path) if is_native(path) else inspect_gguf(path)
    if plan is None:
        return found
    plan = plan if isinstance(plan, Plan) else load_plan(as_path(plan))
    if plan.native != is_native(path):
        raise InputError(f"The plan is for a {'.lamq' if plan.native else '.gguf'} file, and {path} is not one.")
    layout, notes = profile.layout if (profile := plan.profile()) else None, list[str]()
    if layout:
        types = plan.chosen_types(layout)
    elif plan.native:
        raise InputError('The plan has no "measured", which says what its pieces hold. Make it again with `lamq plan`.')
    else:
        types = {name: known_type(kind, f"a type that {name} can take") for name, kind in plan.pieces.items()}
    if layout and plan.native:
        differences = list(_native_differences(found, layout, types, plan.cache_for(layout), notes))
    else:
        differences = list(_gguf_differences(found, layout, types, notes))
    if differences:
        count = f"{len(differences)} place{'s' * (len(differences) > 1)}"
        raise InputError("\n  ".join([f"{path} differs from the plan in {count}:", *differences]))
    if plan.max_bytes is not None and found.bytes > plan.max_bytes:
        notes.append(f"It takes {found.bytes:,} bytes, which is over the plan's ceiling of {plan.max_bytes:,}.")
    return Agreement(
        path=str(path), bytes=found.bytes, pieces=sum(not is_program(x) for x in types.values()), notes=notes
    )


def _gguf_differences(
    found: Inspection, layout: Layout | None, types: Mapping[str, str], notes: list[str]
) -> Iterator[str]:
    """A plan of format 1 has no layout, so only its pieces are known."""
    stored, planned = {t.name: t for t in found.tensors}, all_types(layout, types) if layout else types
    shapes = {tensor.name: tensor.shape for tensor in layout.tensors} if layout else {}
    for name, kind in planned.items():
        if not (tensor := stored.get(name)):
            yield f"{name} is missing"
        elif _squeezed(tensor.shape) != _squeezed(shapes.get(name, tensor.shape)):
            yield f"{name} has the shape {list(tensor.shape)}, not {list(shapes[name])}"
        elif tensor.type != kind and tensor.type in FLOATS and left_alone(name, tensor.shape):
            notes.append(f"{name} is {tensor.type} and not {kind}, but llama-quantize only copies it.")
        elif tensor.type != kind:
            yield f"{name} is {tensor.type}, not {kind}"
    yield from (f"{name} is not in the plan" for name in stored if layout and name not in planned)


def _native_differences(
    found: Inspection, layout: Layout, types: Mapping[str, str], cache: Mapping[str, str], notes: list[str]
) -> Iterator[str]:
    """Buckets and groups are compared by how many of a parameter's weights have each type."""
    planned, stored = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for tensor in (tensor for tensor in layout.tensors if tensor.sources):
        planned[tensor.sources[0]][tensor.fixed or types[tensor.name]] += tensor.weights
    for each in found.tensors:
        stored[each.name][MENU_NAMES.get(each.type, each.type)] += math.prod(each.shape)
    own = [name for name, kinds in planned.items() if any(map(is_program, kinds))]
    if own:
        notes.append(f"A file does not record programs of your own, so these were not compared: {', '.join(own)}.")
    for name, kinds in planned.items():
        if name not in stored:
            yield f"{name} is missing"
        elif stored[name] != kinds and name not in own:
            yield f"{name} has {_counted(stored[name])}, not {_counted(kinds)}"
    yield from (f"{name} is not in the plan" for name in stored if name not in planned)
    cache, held = by_reader(layout.caches, cache), {k: v for k, v in found.metadata.items() if k.startswith("cache.")}
    for name in cache | held:
        if held.get(name) != cache.get(name):
            yield f"{name} is {held.get(name, EXACT_CACHE)}, not {cache.get(name, EXACT_CACHE)}"


def _counted(kinds: Counter[str]) -> str:
    return " and ".join(f"{count:,} weights as {kind}" for kind, count in kinds.most_common())


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """llama-quantize drops leading axes of one."""
    return [size for size in shape if size > 1]
