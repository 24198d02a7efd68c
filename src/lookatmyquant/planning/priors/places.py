"""All that a prior knows of a piece or a cache: its class, its depth and its share of a parameter."""

import re
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
from gguf import TENSOR_NAMES, TensorNameMap

from ..layout import Layout, Tensor

KNOTS = 7  # of a curve by depth: the first layer, five places among those between, and the last layer
TIED, HEAD, LOOKUP = "tied", "output", "token_embd"

Part = Literal["layers", "tables", "caches"]
Reader = Literal["attention", "head", "other"]

_NAME = re.compile(r"(?:.*?\.([0-9]{1,9})\.)?(.*?)(?:\.weight)?(?:#[0-9]+)?", re.DOTALL)
# What GGUF calls the parts of a layer. Where it has two names for one, the first is the usual one.
_IN_GGUF = {
    name.partition("{bid}.")[2]: TENSOR_NAMES[tensor].removeprefix("blk.{bid}.")
    for tensor, names in reversed(TensorNameMap.block_mappings_cfg.items())
    for name in names
}


class Place(NamedTuple):
    part: Part
    kind: str  # its class
    depth: np.ndarray  # [KNOTS]: how much each point of a curve counts here, over the number of layers
    whole: str  # shared by a table's buckets, and by a stack's groups
    start: int  # its first rank in that whole
    rows: int  # or experts
    size: float  # the whole's weights, over those of the layers that one token uses

    @property
    def reader(self) -> Reader:
        """The sort of stage that it begins. They differ in how much the first position matters."""
        if self.part == "tables":
            return "head"
        return "attention" if re.match(r"attn_[qkv]", self.kind) else "other"


def places(layout: Layout) -> dict[str, Place]:
    """By piece and by cache."""
    named = {piece.name: _named(piece, layout) for piece in layout.pieces}
    layers = 1 + max((layer or 0 for layer, _ in named.values()), default=0)
    used = sum(p.weights * (1 - p.idle) for p in layout.pieces if named[p.name][0] is not None) or 1
    classes, weights, ranked, found = set(named.values()), Counter[str](), Counter[str](), {}
    for piece in layout.pieces:
        weights[piece.name.partition("#")[0]] += piece.weights
    for piece in layout.pieces:
        (layer, kind), whole = named[piece.name], piece.name.partition("#")[0]
        if kind.startswith("ffn_up") and (layer, kind.replace("up", "gate", 1)) not in classes:
            kind = kind.replace("up", "gate_up", 1)  # it is all that the MLP reads with
        part: Part = "tables" if kind in (TIED, HEAD) or kind.endswith(LOOKUP) else "layers"
        depth, count = _depth(layer or 0, layers), piece.shape[0]
        found[piece.name] = Place(part, kind, depth, whole, ranked[whole], count, weights[whole] / used)
        ranked[whole] += count
    for cache in layout.caches:
        found[cache.name] = Place("caches", cache.side, _depth(cache.layers[0], layers), cache.name, 0, 1, 0)
    return found


def _named(piece: Tensor, layout: Layout) -> tuple[int | None, str]:
    """Its layer, and its name in GGUF without that."""
    name = _NAME.fullmatch(piece.name)
    assert name
    if name[1]:
        return int(name[1]), _IN_GGUF.get(name[2], name[2]) if layout.native else name[2]
    if len(piece.sources) > 1 and all(other.name != f"{HEAD}.weight" for other in layout.pieces):
        return None, TIED
    if not (piece.native and piece.native.table):
        return None, name[2]
    return None, HEAD if piece.idle < 1 else f"per_layer_{LOOKUP}" if "per_layer" in name[2] else LOOKUP


def _depth(layer: int, layers: int) -> np.ndarray:
    knot = 0 if layer == 0 else KNOTS - 1 if layer >= layers - 1 else 1 + (KNOTS - 3) * (layer - 1) / max(layers - 3, 1)
    return (1 - abs(np.arange(KNOTS) - knot)).clip(0) / layers
