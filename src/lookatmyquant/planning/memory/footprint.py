"""What llama.cpp (build 9222) allocates in each place: weights, caches, recurrent state, outputs and work."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache

from ...errors import InputError
from ..caches import Cache
from ..layout import Layout, layer_of, padded
from ..menus import EXACT_CACHE
from .graph import KNOWN, Graph
from .serving import HOST, Serving, whole_cells

BATCH = 512  # tokens of a prompt that are run at once
SLIDING = ("gemma3", "gemma4", "gpt-oss")  # any other is taken to keep the whole context in every layer
GPU_PADDING = 1024  # the most for a tensor: GPUs align more widely, and CUDA adds part of a row
PIPELINE = 4  # batches under way at once, with several GPUs
ROUNDING = 2**15  # llama.cpp reports each buffer to a hundredth of a MiB
TABLE = "token_embd.weight"

_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_exps")
_RECURRENT = re.compile(r"\.(ssm_|shortconv|time_mix)")


class Footprint:
    """Of one model, under any `Serving` with this context and these slots."""

    def __init__(self, layout: Layout, context: int, slots: int) -> None:
        self.layout, self.slots, self.shapes = layout, slots, {t.name: t.shape for t in layout.tensors}
        self.layers = {name: layer_of(name) for name in self.shapes}
        self.experts = set(filter(_EXPERTS.search, self.shapes))
        self.tables = {name for name in self.shapes if name.endswith("_embd.weight")}
        self.fixed = {tensor.name: tensor.bytes_as(tensor.fixed) for tensor in layout.tensors if tensor.fixed}
        self.recurrent = {self.layers[name] or 0 for name in filter(_RECURRENT.search, self.shapes)} or {0}
        self.latent = any(name.endswith(".attn_k_b.weight") for name in self.shapes)
        tokens = min(BATCH, context * slots)
        self.graph = cache(lambda quantized: Graph(layout, tokens + -tokens % slots, slots, self.cells, quantized))
        read = [*filter(None, self.layers.values()), *(layer for each in layout.caches for layer in each.layers)]
        try:  # a layout comes from a file, and may lack any tensor, axis or cache that the graph asks for
            self.cells = dict(self._cells(each, context) for each in layout.caches)
            whole = max(read, default=0) < layout.layers and self.graph(False).room
        except (LookupError, ValueError):
            whole = False
        if not whole:
            raise InputError(
                f"The tensors, layers and caches do not make up a {layout.architecture} model, so its memory cannot "
                "be counted. Measure again, or give --size."
            )

    def _cells(self, kept: Cache, context: int) -> tuple[Cache, int]:
        """llama.cpp's form of a cache, and the tokens that it holds for a slot."""
        if self.latent:  # one vector stands for all keys and values
            width = self.shapes[f"blk.{kept.layers[0]}.attn_kv_a_mqa.weight"][0]
            return Cache(side="keys", layers=kept.layers, heads=1, width=width, window=None), context
        if kept.window and self.layout.architecture in SLIDING:
            return kept, whole_cells(min(context, kept.window + BATCH))
        return kept.model_copy(update={"window": None}), context

    def shares_head(self, serving: Serving) -> bool:
        """Whether one copy of a tied table is the head too. For Gemma 4, llama.cpp always loads two."""
        family = self.layout.architecture
        return not serving.shares and "output.weight" not in self.shapes and family in KNOWN and family != "gemma4"

    def homes(self, serving: Serving) -> dict[str, list[int]]:
        """The place of each copy of each tensor."""
        places, found = serving.places(self.layout.layers), {}
        for name, layer in self.layers.items():
            if name in self.tables or (name in self.experts and (layer or 0) < serving.cpu_moe):
                found[name] = [HOST]
            elif layer is not None:
                found[name] = [places[layer]]
            elif name.startswith("rope_"):
                found[name] = list(set(places))
            else:
                found[name] = [places[0 if name.startswith("per_layer") else -1]]
        if "output.weight" not in found and not self.shares_head(serving):
            found[TABLE].append(places[-1])
        return found

    def held(self, kind: str) -> Counter[int]:
        """Caches of this type and recurrent state, by layer."""
        sizes = Counter(dict.fromkeys(self.recurrent, -(-self.layout.state_bytes * self.slots // len(self.recurrent))))
        for each, cells in self.cells.items():
            sizes[each.layers[0]] += each.bytes_as(kind) * cells * self.slots
        return sizes

    def total(self, serving: Serving, sizes: Mapping[str, int], largest: int | None = None) -> Counter[int]:
        """By place, when the pieces take these `sizes`. `largest` is a ceiling on the offloaded ones."""
        homes, places = self.homes(serving), serving.places(self.layout.layers)
        if largest is None:
            largest = max((sizes[name] for name in sizes.keys() - self.tables if homes[name] == [HOST]), default=0)
        total = self.work(serving, largest)
        for name, size in {**self.fixed, **sizes}.items():
            for place in homes[name]:
                total[place] += padded(size) + GPU_PADDING * (place != HOST)
        for layer, size in self.held(serving.cache).items():
            total[places[layer]] += size
        total[HOST] += 4 * self.shapes[TABLE][0] * self.slots + ROUNDING  # the logits that are handed back
        return total

    def work(self, serving: Serving, largest: int) -> Counter[int]:
        """The compute buffers: exact without a GPU. Each GPU backend has its own order of work, so there, a bound."""
        graph, places = self.graph(serving.cache != EXACT_CACHE), serving.places(self.layout.layers)
        if not serving.shares:
            return Counter({HOST: graph.room.alone})
        room, caches = graph.room, [size for i, size in self.held(serving.cache).items() if places[i] == HOST]
        partly, offloading = HOST in places, HOST in places or serving.cpu_moe > 0
        queued = PIPELINE * room.inputs * (len(serving.shares) > 1 and not offloading)
        total = Counter({HOST: room.layers + 3 * room.leeway if partly else max(room.inputs, queued)})
        for gpu in {*places, *[0] * offloading} - {HOST}:
            # For a prompt, the first GPU copies in what was left on the host, a little at a time.
            copies = (2 * largest + max(caches, default=0) + room.leeway * (1 + partly)) * (offloading and gpu == 0)
            head = (room.whole + room.leeway * offloading) * (gpu == places[-1])
            total[gpu] = max(room.layers + copies, head) + room.leeway + queued
        return total

    def named(self, serving: Serving, types: Mapping[str, str]) -> dict[str, int]:
        """The total, as a plan shows it."""
        total = self.total(serving, {piece.name: piece.bytes_as(types[piece.name]) for piece in self.layout.pieces})
        names = [f"GPU {gpu}" for gpu in range(len(serving.shares))] if serving.shares[1:] else ["GPU"]
        return {name: total[gpu] for gpu, name in enumerate(names) if total[gpu]} | {"host": total[HOST]}
