"""A plan for a machine: where llama.cpp puts each layer, and then the least damage that each place has room for.

Places are chosen for a file whose pieces all have the same bits, since that needs no solving.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...errors import InputError
from ...progress import say, warn
from ..budget import Budget, rounded_up
from ..layout import Layout, padded
from ..limits import WHOLE_CACHE, Limit, Menus, solved
from ..menus import EXACT_CACHE, FLOATS
from .footprint import GPU_PADDING, TABLE, Footprint
from .graph import KNOWN
from .hardware import MIB
from .serving import HOST, Serving, whole_cells

CONTEXT = 8192  # unless one is given, or the model's own is shorter
# Below these bits, a file is worth less than the speed of having it all on the GPU. Experts cost less to offload.
SENSIBLE, SENSIBLE_EXPERTS = 3.5, 4.0
OFFLOADED = 4.5  # the bits of a file that is not all on the GPU
SPREAD = 2.1  # how many more an offloaded matrix may have
NARROW = 0.05  # for each of those bits
CHEAPER = 4  # a table or an expert in host memory costs this many times less than other weights
STEP = 0.02  # bits
CHECKPOINTS, PROMPT_CACHE = 32, 8192  # llama-server's defaults: a count, and MiB

Offloads = list[tuple[int, int]]  # -ngl and --n-cpu-moe


class Placed(NamedTuple):
    bits: float
    serving: Serving


class Fitting:
    def __init__(self, layout: Layout, menus: Menus, budget: Budget) -> None:
        assert budget.hardware
        if layout.native:
            raise InputError("--vram, --ram and --fit count llama.cpp's memory. Write a .gguf file, or give --size.")
        if not (layout.caches or layout.state_bytes) or all(tensor.name != TABLE for tensor in layout.tensors):
            raise InputError("The profile does not describe the model's cache. Measure again, or give --size.")
        self.layout, self.budget, self.hardware, self.rooms = layout, budget, budget.hardware, budget.hardware.rooms
        context = self.hardware.context or budget.target.context or min(CONTEXT, layout.context or CONTEXT)
        self.usual = Serving(whole_cells(context), budget.target.batch)
        self.footprint = Footprint(layout, self.usual.context, self.usual.slots)
        self.pieces = {piece.name: piece for piece in layout.pieces}
        self.menus = {name: menus[name] for name in self.pieces}
        self.bytes = {name: {kind: p.bytes_as(kind) for kind in menus[name]} for name, p in self.pieces.items()}
        self.enough = {n: self.bytes[n][min(menu, key=menu.__getitem__)] for n, menu in self.menus.items()}
        # A latent cache is not the one that was measured.
        self.caches = {EXACT_CACHE: 0.0} if self.footprint.latent else menus.get(WHOLE_CACHE, {EXACT_CACHE: 0.0})
        # llama.cpp can abort when layers that share a cache or a table are in different places.
        self.whole = any(c.layers[1:] for c in layout.caches) or "per_layer_token_embd.weight" in self.footprint.tables

    def best(self) -> tuple[dict[str, str], tuple[str, ...], dict[str, int]]:
        """The types, llama-server's flags, and the memory that they take."""
        bits, serving = self.placed()
        menus, largest = self._narrowed(bits, serving), self._largest(bits)
        tried = [self._filled(menus, replace(serving, cache=kind), largest) for kind in reversed(list(self.caches))]
        damages = {**self.menus, WHOLE_CACHE: self.caches}
        types = min(filter(None, tried), key=lambda types: math.fsum(damages[n][kind] for n, kind in types.items()))
        serving = replace(serving, cache=types[WHOLE_CACHE])
        memory = self.footprint.named(serving, types)
        flags = *serving.flags(), *self._bounding(serving, self.rooms[HOST] - memory["host"])
        if self.footprint.shares_head(serving) and types.get(TABLE) not in FLOATS:
            flags += ("--no-repack",)  # or some processors would hold the table twice
        self._remark(serving)
        return types if self.layout.caches else {name: types[name] for name in self.pieces}, flags, memory

    def placed(self) -> Placed:
        """All on the GPU if a sensible file fits there, and otherwise with as little as possible in host memory."""
        whole, *others = self._offloads()
        found = self._most_bits(16, [whole])
        if others and not (found and found.bits >= (SENSIBLE_EXPERTS if self.footprint.experts else SENSIBLE)):
            found = self._most_bits(OFFLOADED, [whole, *others])
        if not found:
            raise self._refusal()
        return found

    def _offloads(self) -> list[Offloads]:
        """By rising use of host memory: nothing, experts, then layers. Within each run, the GPUs' use falls."""
        layers = (self.layout.layers + 1) * bool(self.hardware.gpus)
        if self.whole or not layers:
            return [[(layers, 0)]]
        sparse = sorted({(self.footprint.layers[name] or 0) + 1 for name in self.footprint.experts})
        fewer = [(count, max(sparse, default=0)) for count in range(layers - 1, 0, -1)]
        return [[(layers, 0)], [(layers, count) for count in sparse], fewer]

    def _most_bits(self, most: float, offloads: list[Offloads]) -> Placed | None:
        def placed(bits: float) -> Placed | None:
            tried = self._trial(bits)
            for run in offloads:
                if (first := bisect_left(run, True, key=lambda each: self._over(tried(*each)[1]) <= {HOST})) < len(run):
                    serving, total = tried(*run[first])
                    return None if self._over(total) else Placed(bits, serving)
            return None

        steps = [step * STEP for step in range(round(most / STEP), -1, -1)]
        return placed(most) or placed(steps[bisect_left(steps, True, hi=len(steps) - 1, key=lambda b: bool(placed(b)))])

    def _trial(self, bits: float) -> Callable[[int, int], tuple[Serving, Counter[int]]]:
        """From an offload to the memory that each place then needs."""
        sizes, largest = self._uniform(bits), self._largest(bits)
        # The smallest cache counts only if it does much less damage than the weights.
        damage = sum(min(d for k, d in self.menus[n].items() if self.bytes[n][k] <= size) for n, size in sizes.items())
        smallest, *larger = self.caches
        kind = larger[0] if bits and larger[1:] and 4 * self.caches[smallest] > damage else smallest

        def tried(layers: int, cpu_moe: int) -> tuple[Serving, Counter[int]]:
            serving = replace(self.usual, cache=kind, shares=(layers,) * bool(layers), cpu_moe=cpu_moe)
            serving = self._shared_out(serving, sizes) if self.hardware.gpus[1:] else serving
            return serving, self.footprint.total(serving, sizes, largest)

        return tried

    def _over(self, total: Counter[int]) -> set[int]:
        return {place for place, size in total.items() if size > self.rooms[place]}

    def _size(self, name: str, bits: float) -> int:
        """Narrow rows have no small types, and get a share more than their smallest, so that there is a choice."""
        least = min(self.bytes[name].values())
        return max(int(self.pieces[name].weights * bits / 8), int(least * (1 + NARROW * bits)))

    def _uniform(self, bits: float) -> dict[str, int]:
        """Each piece at these bits, but no larger than its best type."""
        return {name: min(self._size(name, bits), size) for name, size in self.enough.items()}

    def _largest(self, bits: float) -> int:
        """The most that an offloaded matrix may take: the GPU needs room to copy it in."""
        layers = (name for name in self.pieces if name.startswith("blk."))
        return max(min(self._size(name, bits + SPREAD), max(self.bytes[name].values())) for name in layers)

    def _shared_out(self, serving: Serving, sizes: Mapping[str, int]) -> Serving:
        """Its layers dealt to several GPUs. Each is filled from the last, and the first has what is left."""
        gpus, [left] = self.hardware.gpus, serving.shares
        if self.whole:
            return replace(serving, shares=tuple(left * (gpu == gpus.index(max(gpus))) for gpu in range(len(gpus))))
        layers, homes, shares = self.footprint.held(serving.cache), self.footprint.homes(serving), [0] * len(gpus)
        for name, size in {**self.footprint.fixed, **sizes}.items():
            layer = self.footprint.layers[name]
            layers[self.layout.layers if layer is None else layer] += (padded(size) + GPU_PADDING) * (0 in homes[name])
        work, layer = self.footprint.work(replace(serving, shares=(0, left)), 0)[1], self.layout.layers
        for gpu in range(len(gpus) - 1, 0, -1):
            room = self.rooms[gpu] - work
            while left and (room := room - layers[layer]) >= 0:
                shares[gpu], left, layer = shares[gpu] + 1, left - 1, layer - 1
        return replace(serving, shares=(left, *shares[1:]))

    def _narrowed(self, bits: float, serving: Serving) -> Menus:
        """Without the types that a piece in host memory is not worth, since that memory may have no limit."""
        homes, sizes, largest = self.footprint.homes(serving), self._uniform(bits), self._largest(bits)
        if not serving.shares:
            return self.menus
        cheap, hosted = self.footprint.tables | self.footprint.experts, [n for n in sizes if HOST in homes[n]]
        rates = {n: sum(1 if place == HOST and n in cheap else CHEAPER for place in homes[n]) for n in sizes}
        menus = self._within({name: largest for name in hosted if name not in self.footprint.tables})
        limit = Limit(lambda n, kind: rates[n] * self.bytes[n][kind], sum(rates[n] * sizes[n] for n in sizes), "")
        worth = solved(menus, [limit])
        assert worth
        return self._within({name: self.bytes[name][worth[name]] for name in hosted})

    def _within(self, ceilings: Mapping[str, int]) -> Menus:
        return {
            name: {kind: damage for kind, damage in menu.items() if self.bytes[name][kind] <= ceilings.get(name, 2**60)}
            for name, menu in self.menus.items()
        }

    def _filled(self, menus: Menus, serving: Serving, largest: int) -> dict[str, str] | None:
        """One limit for each place. The host's comes last, since a tied head's type is settled on the GPU."""
        homes, sizes = self.footprint.homes(serving), self._uniform(0)
        total, types = self.footprint.total(serving, sizes, largest), {WHOLE_CACHE: serving.cache}
        if self._over(total):
            return None
        for place, room in self.rooms.items():

            def more(name: str, kind: str, where: int = place) -> int:
                return homes[name].count(where) * (padded(self.bytes[name][kind]) - padded(sizes[name]))

            here = {
                name: {kind: d for kind, d in menu.items() if more(name, kind, HOST) <= self.rooms[HOST] - total[HOST]}
                for name, menu in menus.items()
                if place in homes[name] and name not in types
            }
            taken = total[place] + sum(more(name, types[name]) for name in types.keys() & menus)
            types |= solved(here, [Limit(more, room - taken, "")]) or {}
        return types

    def _bounding(self, serving: Serving, spare: int) -> list[str]:
        """llama-server also saves prompts and checkpoints in host memory as it runs. They get what is to spare."""
        windows = (each.bytes_as(serving.cache, serving.context) for each in self.footprint.cells if each.window)
        checkpoint = (sum(windows) + self.layout.state_bytes) * serving.slots
        count = min(CHECKPOINTS, spare // checkpoint) if checkpoint else CHECKPOINTS
        # One prompt is saved before an older one is dropped, and one is kept whatever the limit.
        prompt = self.footprint.held(serving.cache).total() + count * checkpoint
        left = spare - count * checkpoint - prompt
        flags = ["--ctx-checkpoints", str(count)] * (count < CHECKPOINTS)
        return flags + ["--cache-ram", str(left // MIB * (left >= prompt))] * (left < PROMPT_CACHE * MIB)

    def _remark(self, serving: Serving) -> None:
        layout, hosted = self.layout, serving.places(self.layout.layers)[:-1].count(HOST)
        if serving.shares and (hosted or serving.cpu_moe):
            parts = [f"{hosted} layers"] * bool(hosted) + [f"the experts of {serving.cpu_moe}"] * bool(serving.cpu_moe)
            warn(f"No sensible file fits on the GPU. Of {layout.layers} layers, host memory has {' and '.join(parts)}.")
        if layout.context and serving.context > whole_cells(layout.context):
            warn(f"The model was trained for {layout.context:,} tokens, and llama-server uses no more of the context.")
        if layout.architecture not in KNOWN:
            say(f"llama.cpp's working memory for {layout.architecture} models is only estimated, on the high side.")

    def _refusal(self) -> InputError:
        """With values that work: for the least offload that the GPU allows, or else the most that the host does."""
        tried, margin = self._trial(0), self.hardware.margin
        totals = [tried(*offload)[1] for run in self._offloads() for offload in run]
        hosted = [total for total in totals if HOST not in self._over(total)] or totals[:1]
        total = next((t for t in totals if self._over(t) <= {HOST}), min(hosted, key=lambda t: t.total() - t[HOST]))
        over, gpus = self._over(total), self.hardware.gpus
        vram = "+".join(f"{rounded_up(max(size, total[gpu] + margin), MIB)}MiB" for gpu, size in enumerate(gpus))
        ram = f"{rounded_up(total[HOST] + margin * (not gpus), MIB)}MiB"
        way_out = " ".join([f"--vram {vram}"] * bool(over - {HOST}) + [f"--ram {ram}"] * (HOST in over))
        return InputError(
            f"Even the smallest possible file does not fit in {self.budget.text}, with {self.usual.context:,} tokens "
            f"of context and a margin of {margin / MIB:,.0f} MiB. Give {way_out} or more, or a shorter --context."
        )
