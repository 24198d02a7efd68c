"""The keys and the values that each layer keeps, and what each of their types weighs."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import Field

from .menus import BLOCKS, EXACT_CACHE, GGUF_CACHES, NATIVE_CACHES
from .values import Count, Positive, Value

ROTATED = 64  # llama.cpp rotates a quantized cache only if its heads' width is a multiple of this

Side = Literal["keys", "values"]


def cache_name(layer: int, side: str) -> str:
    return f"cache.{layer}.{side}"


class Cache(Value):
    side: Side
    layers: Annotated[tuple[Count, ...], Field(min_length=1)]  # the one that computes it, then any that share it
    heads: Positive
    width: Positive  # of a head
    window: Positive | None  # the most tokens that it holds

    @property
    def name(self) -> str:
        return cache_name(self.layers[0], self.side)

    def types(self, native: bool) -> list[str]:
        fitting = NATIVE_CACHES if native else [kind for kind in GGUF_CACHES if self.width % BLOCKS[kind][0] == 0]
        return [*fitting, EXACT_CACHE]

    def bytes_as(self, kind: str, tokens: int = 1) -> int:
        if kind in NATIVE_CACHES:
            head = -(-self.width * NATIVE_CACHES[kind] // 8) + 2  # with its scale
        else:
            head = self.width // BLOCKS[kind][0] * BLOCKS[kind][1]
        return head * self.heads * min(tokens, self.window or tokens)


def by_reader(caches: Iterable[Cache], types: Mapping[str, str]) -> dict[str, str]:
    """The quantized types, under the name of every layer that reads one."""
    quantized = [cache for cache in caches if types.get(cache.name, EXACT_CACHE) != EXACT_CACHE]
    return {cache_name(layer, cache.side): types[cache.name] for cache in quantized for layer in cache.layers}
