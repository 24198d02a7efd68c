"""The tensors that llama.cpp (build 9222) computes for one batch with flash attention, in its order.

A norm, bias or activation that is done in place takes no room, and is left out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..caches import ROTATED, Cache
from ..layout import Layout, Tensor, layer_of
from .arena import Node, extent

KNOWN = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma3", "gemma4", "gpt2")


class Room(NamedTuple):
    """In bytes."""

    alone: int  # all of it on the host
    whole: int  # on a GPU
    layers: int  # that, without the head
    inputs: int  # which the host prepares for a GPU
    leeway: int  # what another order of work may add: the widest tensor of a layer, and the stream


@dataclass
class Graph:
    layout: Layout
    tokens: int
    sequences: int
    cells: Mapping[Cache, int]  # llama.cpp's caches, and the tokens that each holds for a sequence
    quantized: bool  # the cache
    inputs: dict[object, Node] = field(default_factory=dict)  # all are laid out first
    nodes: list[Node] = field(default_factory=list)  # the last is the logits
    kept: list[Node] = field(default_factory=list)
    looked_up: list[Node] = field(default_factory=list)  # rows of tables
    _shared: dict[object, Node] = field(default_factory=dict)  # computed by the first layer that needs it

    def __post_init__(self) -> None:
        self.layers: dict[int | None, dict[str, Tensor]] = {}
        for tensor in self.layout.tensors:
            name = tensor.name.removeprefix(f"blk.{layer_of(tensor.name)}.").removesuffix(".weight")
            self.layers.setdefault(layer_of(tensor.name), {})[name] = tensor
        self.outer, self.family = self.layers.pop(None), self.layout.architecture
        self.vocabulary, self.width = self.outer["token_embd"].shape
        self.run = sorted(i for i, layer in self.layers.items() if i is not None and "nextn.enorm" not in layer)
        x = self.entry = self._entry()
        for i in self.run:
            x = (self._layer if self.family in KNOWN else self._any_layer)(i, self.layers[i], x)
        if self.family.startswith("qwen35"):
            self.kept.append(x)
            x = self.new(self.width, x, self.given("outputs", 1))
        self.kept.append(x)
        self.new(self.vocabulary, x)

    @cached_property
    def room(self) -> Room:
        masks = [node for key, node in self._shared.items() if not isinstance(key, str)]
        copied = [node for key, node in self.inputs.items() if key not in ("tokens", "embeddings")]
        return Room(
            alone=extent([*self.inputs.values(), *self.nodes], self.kept),
            whole=extent([*copied, *self.nodes], self.kept),
            layers=extent([*copied, *self.nodes[:-1]], self.kept),
            inputs=sum(node.size for node in (*self.inputs.values(), *self.looked_up)),
            leeway=max(node.size for node in self.nodes[:-1] if node not in masks) + self.entry.size,
        )

    def new(self, width: float, *reads: Node, in_place: bool = False) -> Node:
        """`width` floats for each token."""
        self.nodes.append(Node(round(4 * width * self.tokens), reads, in_place))
        return self.nodes[-1]

    def like(self, x: Node, *reads: Node, in_place: bool = False) -> Node:
        return self.new(x.size / (4 * self.tokens), x, *reads, in_place=in_place)

    def given(self, key: object, width: float) -> Node:
        return self.inputs.setdefault(key, Node(round(4 * width * self.tokens)))

    def product(self, weight: Tensor, *reads: Node) -> Node:
        return self.new(round(math.prod(weight.shape[:-1]) * (1 - weight.idle)), *reads)

    def _entry(self) -> Node:
        tokens, _ = self.given("tokens", 1), self.given("embeddings", self.width)  # the second is for images
        self.looked_up.append(x := self.new(self.width, tokens))
        if "position_embd" in self.outer:
            self.looked_up.append(self.new(self.width, self.given("places", 1)))
            x = self.like(x, self.looked_up[-1], in_place=True)
        if table := self.outer.get("per_layer_token_embd"):
            self.looked_up.append(self.new(table.shape[-1], self.given("more tokens", 1)))
            self._shared["rows"] = self.like(self.looked_up[-1])
        return x

    def _layer(self, i: int, layer: dict[str, Tensor], x: Node) -> Node:
        y = self._recurrent(layer, self.like(x)) if "ssm_out" in layer else self._attention(i, layer, self.like(x))
        if (last := i == self.run[-1]) and not self.family.startswith("qwen35"):
            y, x = (self.like(each, self.given("outputs", 1)) for each in (y, x))
        x = self.like(x, y, in_place=True) if "ssm_out" in layer else self.like(y, x, in_place=True)
        x = self.like(self._feed_forward(layer, x), x, in_place=True)
        if "inp_gate" not in layer:
            return x
        gate = self.product(layer["inp_gate"], x)
        if "per layer" not in self._shared:
            mixed = self.like(self.product(self.outer["per_layer_model_proj"], self.entry))
            self._shared["per layer"] = self.like(self.like(mixed, self._shared["rows"], in_place=True))
        own = self._shared["per layer"]
        own = self.new(layer["inp_gate"].shape[0], own, self.given("outputs", 1)) if last else own
        return self.like(x, self.product(layer["proj"], self.like(gate, own, in_place=True)), in_place=True)

    def _attention(self, i: int, layer: dict[str, Tensor], x: Node) -> Node:
        keys, values = (cache for cache in self.cells if i in cache.layers)
        gemma, width, window = self.family.startswith("gemma"), layer["attn_output"].shape[1], keys.window
        turns = {}
        if rotated := self.quantized and keys.width % ROTATED == 0:  # keys in the largest blocks that they can be
            turns[keys] = [self.given((window, "keys"), (keys.width & -keys.width) ** 2 / self.tokens)]
        places = self.given("places", 4 if self.family.startswith("qwen35") else 1)
        if rotated:
            turns[values] = [self.given((window, "values"), ROTATED**2 / self.tokens)]
        both = self.product(layer.get("attn_q") or layer["attn_qkv"], x)
        fused = "attn_qkv" in layer

        def turned(y: Node, cache: Cache) -> Node:
            return self.like(y, *turns[cache]) if rotated else y

        def part(width: int, cache: Cache) -> Node:
            return turned(self.new(width, both), cache) if rotated else both

        query = part(width, keys) if fused else turned(self.new(width, both, places), keys)
        made: dict[Cache, Node] = {}
        for cache in ((keys, values) if gemma else (values, keys)) if i == keys.layers[0] else ():
            if fused:
                made[cache] = part(width, cache)
            elif cache is keys:
                made[cache] = turned(self.like(raw := self.product(layer["attn_k"], x), places), cache)
            else:
                raw = self.product(layer["attn_v"], x) if "attn_v" in layer else raw
                made[cache] = turned(self.like(raw) if self.family == "gemma4" else raw, cache)
        for cache in (keys, values) if made else ():
            self.new(0, made[cache], self.given((window, cache.side, "cells"), 2))
        y = turned(self.new(width, query, self._mask(keys)), values)
        if self.family.startswith("qwen35"):
            y = self.like(self.new(width, both), y, in_place=True)  # its gate
        return self.product(layer["attn_output"], y)

    def _mask(self, cache: Cache) -> Node:
        if (key := (cache.window, "mask")) not in self._shared:
            self._shared[key] = self.new(self.cells[cache] / 2, self.given(key, self.cells[cache]))
        return self._shared[key]

    def _recurrent(self, layer: dict[str, Tensor], x: Node) -> Node:
        (mixed, kernel), inner = layer["ssm_conv1d"].shape, layer["ssm_out"].shape[1]
        each, order = self.sequences / self.tokens, self.given("states", self.sequences / self.tokens)
        past = self.new(mixed * (kernel - 1) * each, order)
        joined = self.new(mixed * (1 + (kernel - 1) * each), past, self.product(layer["attn_qkv"], x))
        state = self.new(state_width := inner * layer["ssm_norm"].shape[0] * each, order)
        y = self.new(mixed, joined)
        query, key = (self.new((mixed - inner) / 2, y) for _ in range(2))
        rates = [self.like(self.product(layer[name], x)) for name in ("ssm_alpha", "ssm_beta")]
        y = self.new(inner, self.new(inner + state_width, query, key, y, *rates, state))
        y = self.like(y, self.like(self.product(layer["attn_gate"], x)), in_place=True)
        return self.product(layer["ssm_out"], y)

    def _feed_forward(self, layer: dict[str, Tensor], x: Node) -> Node:
        if "ffn_down_exps" not in layer:
            return self._gated(layer, "", self.like(x))
        down, normed = layer["ffn_down_exps"], self.like(x)
        used = round(down.shape[0] * (1 - down.idle))
        scores = self.product(layer["ffn_gate_inp"], normed)
        shares = self.new(used, scores, picks := self.like(scores))
        shares = self.like(shares, self.new(1, shares))
        y = self._gated(layer, "_exps", self.like(x) if self.family == "gemma4" else normed, picks)
        if "ffn_down_exps.scale" in layer:
            y = self.like(y, self.new(used, self.new(down.shape[0]), picks), in_place=True)
        y = self.new(self.width, self.like(y, shares, in_place=True))
        if "ffn_down_shexp" in layer:
            shared = self.like(self._gated(layer, "_shexp", normed), self.new(1, normed), in_place=True)
            return self.like(y, shared, in_place=True)
        return self.like(self._gated(layer, "", self.like(x)), y, in_place=True) if "ffn_down" in layer else y

    def _gated(self, layer: dict[str, Tensor], ending: str, x: Node, *picks: Node) -> Node:
        names = [name for part in ("gate_up", "gate", "up") if (name := f"ffn_{part}{ending}") in layer]
        inner, down = [self.product(layer[name], x, *picks) for name in names], layer[f"ffn_down{ending}"]
        if names != ["ffn_up"]:
            inner = [self.new(round(math.prod(down.shape[::2]) * (1 - down.idle)) if picks else down.shape[1], *inner)]
        return self.product(down, *inner, *picks)

    def _any_layer(self, i: int, layer: dict[str, Tensor], x: Node) -> Node:
        """Of an architecture whose graph is not known: every product and a copy of it, all held at once."""
        normed, caches = self.like(x), [cache for cache in self.cells if i in cache.layers]
        held = [normed, *(self.product(tensor, normed) for tensor in layer.values() if tensor.shape[1:])]
        others = self.given("others", self.width)
        return self.like(x, others, *held, *map(self.like, held), *map(self._mask, caches))
