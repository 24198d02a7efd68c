"""How `llama-server` is told to run a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from ...errors import InputError
from ..menus import EXACT_CACHE, GGUF_CACHES

CELLS = 256  # llama.cpp rounds a cache's length up to a multiple of this
MAX_SLOTS = 256
HOST = -1  # a place; GPUs count from 0


def whole_cells(tokens: int) -> int:
    return tokens + -tokens % CELLS


@dataclass(frozen=True)
class Serving:
    context: int  # of each slot
    slots: int = 1
    cache: str = EXACT_CACHE
    shares: tuple[int, ...] = ()  # the layers on each GPU. They are the last ones, and the head counts as one.
    cpu_moe: int = 0  # the first layers, whose experts stay in host memory

    def places(self, layers: int) -> list[int]:
        """Of each of a model's layers, and then of its head."""
        taken = [gpu for gpu, share in enumerate(self.shares) for _ in range(share)]
        return ([HOST] * (layers + 1) + taken)[-layers - 1 :]

    def cache_flags(self) -> tuple[str, ...]:
        kind, tokens = self.cache.lower(), str(self.context * self.slots)
        return "-c", tokens, "-np", str(self.slots), "-fa", "on", "-ctk", kind, "-ctv", kind

    def flags(self) -> tuple[str, ...]:
        """A mapped file is held whole in places that need only part of it, so it is read instead."""
        places = ["-ngl", str(sum(self.shares)), *["-dev", "none"] * (not self.shares)]
        places += ["-ts", ",".join(map(str, self.shares))] * (len(self.shares) > 1)
        places += ["--n-cpu-moe", str(self.cpu_moe)] * bool(self.cpu_moe)
        return *self.cache_flags(), *places, "-fit", "off", "--no-mmap"

    @classmethod
    def of(cls, flags: Sequence[str]) -> Self:
        """What a plan's flags say. They may have been edited."""
        values = dict(pairwise(flags))
        try:
            tokens, slots, layers, kind = int(values["-c"]), int(values["-np"]), values["-ngl"], values["-ctk"].upper()
            shares, cpu_moe = [*map(int, values.get("-ts", layers).split(","))], int(values.get("--n-cpu-moe", 0))
            sound = 0 < slots <= min(tokens, MAX_SLOTS) and min(shares) >= 0 and sum(shares) == int(layers) < 10_000
            if sound and kind in (*GGUF_CACHES, EXACT_CACHE) and values["-ctv"].upper() == kind:
                return cls(whole_cells(-(-tokens // slots)), slots, kind, tuple(shares) * any(shares), cpu_moe)
        except (KeyError, ValueError):
            pass
        raise InputError(
            'The memory that the plan\'s "flags" take cannot be counted. Restore them, or remove "memory".'
        )
