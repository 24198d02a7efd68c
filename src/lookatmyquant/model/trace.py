"""Finding a model's pieces and stages by running it once, with stand-ins for its weights."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from ..errors import InputError
from ..planning.caches import Cache
from .loading import quiet
from .sites import Experts, Lookup
from .stack import ENTRY, Batch, Stack, intercepted

TINY = 1024  # weights; a smaller matrix stays in float
PROBE = 4  # tokens


@dataclass(frozen=True)
class Stage:
    """Matrices that read the same tensor, and so share its statistics."""

    name: str  # its first weight's; a tied head goes by the name of the table
    linears: tuple[str, ...]  # the names of their weights
    stream: str | None = None  # if its output is added to the residual stream, a module that read that just before
    routed: int = 0  # for a stack of experts, how many a token uses
    closes: str | None = None  # a part of the layer, such as the attention, whose output is just this stage's
    extras: int = 0  # how many other things that part returns in a tuple after it

    @property
    def kind(self) -> str:
        """What this stage is called in every layer."""
        return re.sub(r"\.\d+\.", ".*.", self.name, count=1)


@dataclass(frozen=True)
class Trace:
    tables: list[str]  # the names of their weights, the embedding first
    entry: list[Stage]
    stages: list[list[Stage]]  # each layer's, in the order that they run
    head: Stage
    caches: tuple[Cache, ...]
    state_bytes: int  # that recurrent layers keep for one sequence

    @property
    def table(self) -> str:
        return self.tables[0]

    @property
    def tied(self) -> bool:
        return self.table == self.head.name

    @property
    def pieces(self) -> list[str]:
        matrices = [name for step in (self.entry, *self.stages) for stage in step for name in stage.linears]
        return list(dict.fromkeys([*self.tables, *matrices, self.head.name]))


@dataclass(frozen=True)
class _Call:
    path: str
    module: nn.Module
    input: Any
    output: Any


@torch.no_grad()
def trace(stack: Stack) -> Trace:
    """Refuses a model that does not compute the same a step at a time. Reads no weights."""
    try:
        with _stand_ins(stack):
            return _trace(stack)
    except Exception as error:  # an unforeseen architecture fails in whatever way its own code does
        raise InputError(
            f"A {stack.model.config.model_type} model cannot be run one layer at a time "
            f"({type(error).__name__}: {str(error)[:200]}). Use another model."
        ) from error


@torch.no_grad()
def cache_bytes(stack: Stack, length: int) -> int:
    """The keys, values and recurrent state that writing one window leaves."""
    cache = DynamicCache(config=stack.model.config)
    with _stand_ins(stack):
        stack.model(torch.ones(1, length, dtype=torch.long, device=stack.device), cache=cache, logits_to_keep=1)
    return sum(leaf.nbytes for leaf in tree_leaves([vars(layer) for layer in cache.layers]) if isinstance(leaf, Tensor))


def _trace(stack: Stack) -> Trace:
    calls: list[_Call] = []

    def record(path: str, module: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        output = forward(*arguments, **options)
        if isinstance(first := next(iter([*arguments, *options.values()]), None), Tensor):
            calls.append(_Call(path, module, first, output))
        return output

    tokens = torch.arange(1, PROBE + 1, device=stack.device)[None]
    with intercepted({stack.layers[0]: partial(record, "", stack.layers[0])}), _noting_caches(stack) as caches:
        whole = stack.model(tokens, use_cache=False).logits[0]
    stack.boxed = isinstance(calls[0].output, tuple)

    names, batch, stages = {site: name for name, site in stack.sites.items()}, Batch(tokens), []
    sites: dict[int, dict[nn.Module, str]] = {step: {} for step in range(ENTRY, stack.head)}
    for site, name in names.items():
        sites[stack.step_of(name)][site] = ""
    for step in range(ENTRY, stack.head):
        inside = [] if step == ENTRY else stack.layers[step].named_modules(prefix=f"{stack.path}.{step}")
        watched = sites[step] | {module: path for path, module in list(inside)[1:]}
        calls.clear()
        with intercepted({module: partial(record, path, module) for module, path in watched.items()}):
            batch = stack.run(step, batch)
        stages.append(_stages(stack, calls, batch.hidden, names))
    if not torch.allclose(stack.run(stack.head, batch).hidden, whole, rtol=0.02, atol=0.02):
        raise ValueError("its layers depend on more than their arguments")
    model, embedding = stack.model, stack.model.get_input_embeddings().lookup
    tables = sorted(stack.tables, key=lambda name: stack.sites[name] is not embedding)
    head = tables[0] if getattr(model.config, "tie_word_embeddings", False) else stack.head_weight
    return Trace(tables, stages[0], stages[1:], Stage(head, (stack.head_weight,)), tuple(caches), _state_bytes(stack))


@contextmanager
def _noting_caches(stack: Stack) -> Iterator[list[Cache]]:
    """Layers that are given the very same tensor share a cache."""
    caches: list[Cache] = []
    seen: list[Tensor] = []

    def note(name: str, forward: Callable[..., Tensor], x: Tensor, window: int | None) -> Tensor:
        _, layer, side = name.split(".")
        if (i := next((i for i, other in enumerate(seen) if other is x), None)) is not None:
            caches[i] = caches[i].model_copy(update={"layers": (*caches[i].layers, int(layer))})
        elif all(cache.name != name for cache in caches):
            seen.append(x)
            caches.append(Cache(side=side, layers=(int(layer),), heads=x.shape[1], width=x.shape[3], window=window))  # type: ignore[arg-type]
        return forward(x, window)

    with intercepted({site: partial(note, name) for name, site in stack.caches.items()}):
        yield caches


def _state_bytes(stack: Stack) -> int:
    """In float32."""
    cache = DynamicCache(config=stack.model.config)
    recurrent: list[Any] = [layer for layer in cache.layers if hasattr(layer, "recurrent_states")]
    if not recurrent:
        return 0
    stack.model(torch.ones(1, PROBE, dtype=torch.long, device=stack.device), cache=cache, logits_to_keep=1)
    states = tree_leaves([(layer.conv_states, layer.recurrent_states) for layer in recurrent])
    return sum(4 * state.numel() for state in states if isinstance(state, Tensor))


@contextmanager
def _stand_ins(stack: Stack) -> Iterator[None]:
    """Every weight is a constant that takes no memory, and a product only shuffles and mixes its inputs."""
    state = stack.model.state_dict()
    halves = stack.placed({name: torch.tensor([0.5]).to(tensor.dtype) for name, tensor in state.items()})
    constants = {name: halves[name][0].expand(tensor.shape) for name, tensor in state.items()}

    def product(rows: int, seed: int, _: object, x: Tensor, *__: object) -> Tensor:
        picks = torch.arange(seed, seed + 7 * rows, 7, device=x.device)
        return (x[..., picks % x.shape[-1]] + picks.sin().to(x.dtype)).sin()

    def lookup(_: object, rows: Tensor) -> Tensor:
        return torch.arange(rows.numel(), device=rows.device).sin().to(rows.dtype).view(rows.shape)

    handlers = {
        site: lookup if isinstance(site, Lookup) else partial(product, _outputs(site, state[name].shape), seed)
        for seed, (name, site) in enumerate(stack.sites.items())
    }
    with quiet(), stack.substituted(constants), intercepted(handlers):
        yield


def _outputs(site: nn.Module, shape: torch.Size) -> int:
    transposed = site.transposed if isinstance(site, Experts) else isinstance(site, Conv1D)
    return shape[-1 if transposed else -2]


def _among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(torch.equal(tensor, other) for other in others)


def _stages(stack: Stack, calls: list[_Call], output: Tensor, names: dict[nn.Module, str]) -> list[Stage]:
    def stream(position: int) -> str | None:
        added, later = calls[position].output, [output, *(call.input for call in calls[position + 1 :])]
        for call in calls[:position]:
            if not call.path or call.input.shape != added.shape:
                continue
            total = call.input + added  # says nothing if one term is lost in the other
            if not _among(total, [call.input, added]) and _among(total, later):
                return call.path
        return None

    def closed(last: _Call) -> tuple[Any, ...]:
        for call in calls:
            result, *extras = call.output if isinstance(call.output, tuple) else [call.output]
            if call.path == last.path.rpartition(".")[0] and result is last.output and all(e is None for e in extras):
                return call.path, len(extras)
        return ()

    def is_piece(module: nn.Module) -> bool:
        """A matrix that runs twice in a step has no one input to be fitted to."""
        once = module in names and not isinstance(module, Lookup) and sum(c.module is module for c in calls) == 1
        return once and math.prod(stack.model.get_parameter(names[module]).shape) >= TINY

    readers: dict[int, list[int]] = {}
    for position, call in enumerate(calls):
        if is_piece(call.module):
            readers.setdefault(id(call.input), []).append(position)
    stages = []
    for positions in readers.values():
        linears = tuple(names[calls[position].module] for position in positions)
        first = calls[positions[0]]
        routed = len(first.input) // PROBE if isinstance(first.module, Experts) else 0
        alone = not routed and not positions[1:]
        found: tuple[Any, ...] = (stream(positions[0]), 0, *closed(first)) if alone else (None, routed)
        stages.append(Stage(linears[0], linears, *found))
    return stages
