"""ggml's block types as codes: which scales to try, and what the stored fields mean."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .base import Fields, Metric
from .block_search import Shape, improve_blocks, settle_blocks
from .feedback import floats
from .lanes import LANES
from .threads import in_parallel

ROUGH_TRIES = 8  # for a first look at each group, which sets its block's units
EXPONENT_BIAS = 128  # e8m0's 127, and one more because MXFP4's levels are doubled to make them whole
Layout = Callable[..., list[np.ndarray]]


@dataclass(frozen=True)
class BlockCode:
    """Fields: `levels` for each weight; float16 `scale` and `offset` for each block; and, where a block has several
    groups, the integers `scales` and `offsets` that multiply them. MXFP4 has a biased `exponent` for a scale."""

    name: str
    shape: Shape
    layout: Layout  # the fields, each [blocks, entries], as the byte columns of a block
    tries: int = 32  # candidate scales and offsets for each group

    @property
    def block(self) -> int:
        return self.shape.block

    @property
    def group(self) -> int:
        return self.shape.group

    def settle(self, weights: Tensor, metric: Metric | None) -> Fields:
        columns, rows = weights.shape
        shape = self.shape
        pull, cost = (metric.feedback.T, metric.cost) if metric else (torch.empty(0, 0), torch.ones(columns))
        levels = torch.empty(columns, rows, dtype=torch.int8)
        found = torch.empty(columns // shape.group * 4, rows)
        problem = tuple(part.contiguous().numpy() for part in (weights, pull, cost))
        count = self.tries if shape.offset else -(-self.tries // 4)  # a scale alone is a line to search, not a plane
        tries = _candidates(shape, min(ROUGH_TRIES, count)), _candidates(shape, count)
        in_parallel(settle_blocks, -(-rows // LANES), problem, shape, *tries, levels.numpy(), found.numpy())

        fields = {"levels": levels}
        if shape.floating:
            return fields | {"exponent": (found[::4].frexp().exponent - 1 + EXPONENT_BIAS).to(torch.uint8)}
        for i, name in enumerate(["scale", "offset"][: 1 + shape.offset]):
            value, unit = found[i::4], found[i + 2 :: 4]
            if shape.group == shape.block:
                fields[name] = value.half()
            else:
                fields[name] = unit[:: shape.block // shape.group].half()
                fields[name + "s"] = (value / unit).nan_to_num().round().to(torch.int8)
        return fields

    def improve(self, fields: Fields, slopes: Tensor, h: Tensor) -> Tensor:
        """One pass of coordinate descent, which changes `fields` in place. Returns how far each value moved.

        The cost is eᵀ·h·e, and `slopes` is h·e for each row's present error e, [columns, rows]. It is overwritten.
        """
        # Only a group's own float16 is fine enough to gain by moving: integer multiples and powers of two are not.
        rescalable = self.group == self.block and not self.shape.floating
        before = slopes.clone() if rescalable else slopes[:0]
        arrays = slopes.numpy(), floats(h), self.shape, floats(self._per_group(fields, "scale"))
        in_parallel(improve_blocks, -(-slopes.shape[1] // LANES), *arrays, fields["levels"].numpy())
        moves = slopes
        for i in range(len(before) // self.block):
            block = slice(i * self.block, (i + 1) * self.block)
            own = {name: x[block] if name == "levels" else x[i] for name, x in fields.items()}
            moves[block] += _rescale(own, before[block] - h[block] @ moves, h[block, block])
        return moves

    def decode(self, fields: Fields) -> Tensor:
        values = fields["levels"].float().unflatten(0, (-1, self.group)).mul_(self._per_group(fields, "scale")[:, None])
        return (values.add_(self._per_group(fields, "offset")[:, None]) if self.shape.offset else values).flatten(0, 1)

    def pack(self, fields: Fields) -> np.ndarray:
        """The bytes of a GGUF tensor, [rows, bytes a row]."""
        return laid_out(self.layout, fields, fields["levels"].numel() // self.block)

    def _per_group(self, fields: Fields, name: str) -> Tensor:
        if self.shape.floating:
            return torch.exp2(fields["exponent"].float() - EXPONENT_BIAS)
        value = fields[name].float()
        if name + "s" in fields:
            value = value.repeat_interleave(self.block // self.group, 0) * fields[name + "s"]
        return value


def _rescale(block: Fields, slopes: Tensor, h: Tensor) -> Tensor:
    """Give one block of each row its least-squares scale and offset, in place. Returns how far each value moved."""
    levels, ones = block["levels"].float(), h.sum(1, keepdim=True)
    # With an offset, the scale acts on what a constant cannot explain.
    mean = (ones * levels).sum(0) / ones.sum() if "offset" in block else 0
    centred = levels - mean
    step = ((centred * slopes).sum(0) / (centred * (h @ centred)).sum(0)).nan_to_num(0, 0, 0)
    new = {"scale": (block["scale"] + step).half()}
    moves = levels * (step := new["scale"].float() - block["scale"])
    if "offset" in block:
        new["offset"] = (block["offset"] + slopes.sum(0) / ones.sum() - step * mean).half()
        moves += new["offset"].float() - block["offset"]
    better = (moves * (2 * slopes - h @ moves)).sum(0) > 0  # rounding to float16 can spoil it
    for name, value in new.items():
        block[name].copy_(value.where(better, block[name]))
    return moves.where(better, 0)


def laid_out(layout: Layout, fields: Fields, blocks: int) -> np.ndarray:
    """[rows, bytes a row]."""
    parts = layout(**{name: field.T.contiguous().view(blocks, -1).numpy() for name, field in fields.items()})
    rows = next(iter(fields.values())).shape[1]
    return np.hstack([part.view(np.uint8) for part in parts]).reshape(rows, -1)


@cache
def _candidates(shape: Shape, count: int) -> np.ndarray:
    """[count, 3]: the levels at which a group's two extremes land, and whether that is a step from the best so far.

    Without an offset the extremes are zero and the weight of largest magnitude. The first candidate fits the range
    exactly; most spread evenly from a looser grid to one that clips; the last few close in on the best.
    """
    if shape.floating:  # the power of two that the OCP's rule gives, and its neighbours
        return np.array([[0, 8, 0], [0, 4, 0], [0, 16, 0]], np.float32)
    spread = count - count // 8 * 2
    index, step = np.arange(spread), np.arange(count - spread)
    if shape.offset:
        inward, outward = 0.04 * shape.high + 0.15, 0.8
        where = index[:, None] * np.array([0.7548777, 0.5698403])  # the R2 sequence, which covers a square evenly
        ends, gap = np.array([[shape.low, shape.high]]), spread**-0.5
        angles = step // 2 * 2.39996 + step % 2 * np.pi  # opposite pairs, turning by the golden angle
        directions = np.column_stack([np.sin(angles), np.cos(angles)])
    else:
        # Uneven levels are not symmetric, so the largest weight may do better at either end.
        spacing, last = ((shape.high - shape.low) / 15, shape.high) if shape.curved else (1, shape.low)
        inward, outward = -0.1 * shape.low + 0.8 * spacing, 2 * spacing
        where = np.column_stack([0 * index, index / spread])
        ends, gap = np.column_stack([0 * index, np.where(index % 2, last, shape.low)]), (1 + shape.curved) / spread
        directions = np.column_stack([0 * step, (-1) ** step])
    width = inward + outward
    past = (where * width + inward) % width - inward
    lengths = 0.75 * width * gap * 0.25 ** (step // 2 * 2 / max(len(step), 1))
    moves = np.vstack([ends + np.where(ends > 0, past, -past), directions * lengths[:, None]])
    return np.column_stack([moves, np.arange(count) >= spread]).astype(np.float32)
