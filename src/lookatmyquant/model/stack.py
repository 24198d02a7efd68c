"""A transformers model taken apart into steps: the entry, each layer, and the head."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..machine.resources import CPU
from .attention import install_caches, use_fast_attention
from .checkpoint import HEAD
from .config import parameter_shapes, skeleton
from .shortcuts import add_shortcuts
from .sites import Lookup, install_sites

ENTRY = -1  # the step before the first layer; the head is the step after the last
BATCH_TOKENS = 1024  # enough for fast products, few enough that activations stay in cache
LOGIT_BYTES = 30 * 2**20  # allocators reuse blocks up to about this size, and map fresh pages for larger ones
FEWEST_LOGIT_TOKENS = 128  # with fewer, the head's product waits for memory

Call = tuple[tuple[Any, ...], dict[str, Any]]
Held = dict[str, Tensor]  # one step's weights, by name


class Weights(Protocol):
    """A checkpoint or a quantized file, from which weights are read as they are needed."""

    def tensor(self, name: str, rows: slice | Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Batch:
    """A few windows on their way through the steps."""

    hidden: Tensor  # [windows, length, width]: the residual stream. Tokens before the entry; logits after the head.
    calls: Mapping[int, Call] = field(default_factory=dict)  # the other arguments of layers
    shared: dict[str, dict[Any, Any]] = field(default_factory=dict)  # what layers leave for later ones, by argument

    def leaving(self, step: int) -> "Batch":
        """What is kept of a step's output. The layers' arguments are kept once, from the entry."""
        return self if step == ENTRY else Batch(self.hidden, shared=self.shared)


class _EnteredError(Exception):
    """Stops the model once every layer's arguments are known."""


def batched(windows: Tensor) -> list[Tensor]:
    return list(windows.long().split(max(1, BATCH_TOKENS // windows.shape[1])))


class Stack:
    """A model that holds no weights. It is given a step's while it runs it."""

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        device: torch.device = CPU,
        shortcuts: bool = False,
        cache: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    ) -> None:
        """`cache` gives the type of any layer's keys or values that are to be rounded."""
        model = _skeleton(config, device)
        if shortcuts:
            add_shortcuts(model)
        use_fast_attention(model)
        self.model: Any = model
        self.dtype, self.device = dtype, device
        self.sites = install_sites(model, dtype)
        self.tables = [name for name, site in self.sites.items() if isinstance(site, Lookup)]
        self.boxed = False  # whether a layer returns a tuple; tracing finds out
        self._recipe = pickle.dumps(config), dtype, device, shortcuts, tuple(dict(cache).items())
        self.head = depth = model.config.num_hidden_layers
        self.path, self.layers = layers_of(model)
        if not self.tables or model.get_output_embeddings() not in self.sites.values():
            raise InputError(f"A {config.model_type} model has no plain table of tokens and head. Use another model.")
        self.caches = install_caches(self.layers, dict(cache))
        self.head_weight = next(name for name, site in self.sites.items() if site is model.get_output_embeddings())
        if self.head_weight != HEAD and not getattr(config, "tie_word_embeddings", False):
            raise InputError(
                f"A {config.model_type} model's head is {self.head_weight}, not {HEAD}. Use another model."
            )
        if shared := model.state_dict().keys() - parameter_shapes(model).keys() - {self.head_weight}:
            raise InputError(f"A {config.model_type} model uses {min(shared)} in two places. Use another model.")
        self._names: dict[int, list[str]] = {step: [] for step in range(ENTRY, depth)}
        for name in model.state_dict().keys():  # noqa: SIM118
            if name not in (*self.tables, self.head_weight):
                self._names[self.step_of(name)].append(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels to a worker as its config."""
        return _rebuilt, self._recipe, {"boxed": self.boxed}

    def like(self, dtype: torch.dtype, cache: Mapping[str, str]) -> "Stack":
        """The same model in another type, with another cache."""
        other = Stack(pickle.loads(self._recipe[0]), dtype, *self._recipe[2:-1], cache)
        other.boxed = self.boxed
        return other

    def step_of(self, name: str) -> int:
        """Weights outside the layers count as the entry's, and the head is given them too."""
        return int(name[len(self.path) + 1 :].split(".")[0]) if name.startswith(f"{self.path}.") else ENTRY

    def names(self, step: int) -> list[str]:
        """Of a step's weights, apart from the tables and the head."""
        return self._names[ENTRY if step == self.head else step]

    def size(self, step: int, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """How many values those weights hold."""
        return sum(math.prod(shapes[name]) for name in self.names(step))

    def read(self, weights: Weights, step: int, rows: slice | Tensor | None = None) -> Held:
        """One step's weights as they are stored. `rows` are those of the tables at the entry, and of the head."""
        held = {name: weights.tensor(name) for name in self.names(step)}
        if step == ENTRY:
            held |= {name: weights.tensor(name, rows) for name in self.tables}
            if isinstance(rows, Tensor):
                held |= {name.removesuffix("weight") + "tokens": rows for name in self.tables}
        elif step == self.head:
            held |= {name: weights.tensor(name, slice(0, 1)) for name in self.tables}  # `logits` enters with token 0
            held[self.head_weight] = weights.tensor(HEAD, rows)
            if rows is not None and (bias := self.head_weight.removesuffix("weight") + "bias") in held:
                held[bias] = held[bias][rows]
        return held

    def placed(self, held: Held) -> Held:
        """On the device and in the type that the steps run in. Whole tables and heads are never widened."""

        def dtype(name: str, tensor: Tensor) -> torch.dtype:
            whole = name in (*self.tables, self.head_weight) and len(tensor) == self.model.config.vocab_size
            if not tensor.is_floating_point() or (whole and tensor.element_size() < self.dtype.itemsize):
                return tensor.dtype
            delicate = any(part in name for part in self.model._keep_in_fp32_modules_strict or ())
            return torch.float32 if delicate else self.dtype

        return {name: tensor.to(self.device, dtype(name, tensor)) for name, tensor in held.items()}

    @contextmanager
    def substituted(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Within the block, the model has these weights in place of its own."""
        with ExitStack() as undo:
            for name, weight in weights.items():
                path, _, leaf = name.rpartition(".")
                module = self.model.get_submodule(path)
                home = module._parameters if leaf in module._parameters else module._buffers
                undo.callback(home.__setitem__, leaf, home[leaf])
                home[leaf] = weight if weight.requires_grad else nn.Parameter(weight, requires_grad=False)
            yield

    def run(self, step: int, batch: Batch) -> Batch:
        if step == ENTRY:
            return self._enter(batch.hidden)
        if step == self.head:
            return Batch(self.logits(batch.hidden.flatten(0, -2)))
        arguments, options = batch.calls[step]
        shared = {key: dict(batch.shared.get(key, {})) for key, value in options.items() if _is_shared(value)}
        output = self.layers[step](batch.hidden, *arguments, **options | shared)
        return replace(batch, hidden=output[0] if self.boxed else output, shared=shared)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], for the last layer's output, [tokens, width]."""
        with self._layers_replaced(lambda *_, **__: hidden[None]):
            token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            return self.model(token, use_cache=False).logits.reshape(len(hidden), -1)

    def chunks(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """The last layer's output as [tokens, width] pieces whose logits are small enough to hold."""
        tokens = LOGIT_BYTES // (self.model.config.vocab_size * hidden.element_size())
        return hidden.flatten(0, -2).split(max(FEWEST_LOGIT_TOKENS, tokens // 64 * 64))

    def _enter(self, tokens: Tensor) -> Batch:
        calls: dict[int, Call] = {}
        entered: list[Tensor] = []

        def record(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            entered.append(hidden)
            calls[len(calls)] = arguments, {key: {} if _is_shared(value) else value for key, value in options.items()}
            if len(calls) == len(self.layers):
                raise _EnteredError
            return hidden

        with self._layers_replaced(record), suppress(_EnteredError):
            self.model(tokens.to(self.device), use_cache=False)
        return Batch(entered[0], calls)

    def _layers_replaced(self, forward: Callable[..., Tensor]) -> Any:
        def handler(_: object, *arguments: Any, **options: Any) -> Any:
            output = forward(*arguments, **options)
            return (output, None) if self.boxed else output

        return intercepted(dict.fromkeys(self.layers, handler))


def layers_of(model: Any) -> tuple[str, Any]:
    """The path of its list of layers, and the list."""
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return path, module
    raise InputError(f"A {model.config.model_type} model has no plain list of layers. Use another model.")


def _skeleton(config: Any, device: torch.device) -> Any:
    model = skeleton(config).eval().requires_grad_(False)
    for module in model.modules():
        for name in module._non_persistent_buffers_set:  # such as the frequencies of rope, which no checkpoint holds
            setattr(module, name, torch.zeros_like(getattr(module, name), device=device))
        if module._non_persistent_buffers_set:
            model._init_weights(module)
    return model


@lru_cache(maxsize=4)
def _rebuilt(config: bytes, *settings: Any) -> Stack:
    return Stack(pickle.loads(config), *settings)


def _is_shared(argument: object) -> bool:
    """An empty dict that every layer is given is a place to leave keys and values for later layers."""
    return isinstance(argument, Mapping) and not argument


@contextmanager
def intercepted(handlers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, calling a module calls `handler(its own forward, *arguments)` instead."""
    with ExitStack() as undo:
        for module, handler in handlers.items():
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:  # setting a bound method back would make a cycle
                undo.callback(delattr, module, "forward")
            module.forward = partial(handler, module.forward)
        yield
