"""MLX's quantized matrices: rows of codes, lowest bit first, with a scale for each group of them."""

from dataclasses import dataclass, replace

import torch

from ..codes.packing import unpack_bits
from ..model.narrow import Scaled
from ..model.stored import FLOATS, Rows, Stored, Weight

# The modes with no offsets, by their bits and group: the types of their codes and of their scales.
SMALL_FLOATS = {
    (4, 32): ("U8", "F8_E8M0"),  # mxfp4
    (4, 16): ("U8", "F8_E4M3"),  # nvfp4
    (8, 32): ("F8_E4M3", "F8_E8M0"),  # mxfp8
}


@dataclass(frozen=True)
class Affine:
    """scale·code + offset, worked out in the scales' own type, as `mlx.core.dequantize` does."""

    codes: Stored  # as bytes
    scales: Stored
    offsets: Stored
    bits: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.codes, self.scales, self.offsets

    def read(self, rows: Rows = None) -> torch.Tensor:
        data, scales, offsets = (part.read(rows) for part in self.parts)
        codes = torch.from_numpy(unpack_bits(data.numpy().ravel(), 8 * data.numel() // self.bits, self.bits))
        groups = codes.view(*scales.shape, self.shape[-1] // scales.shape[-1]).to(self.dtype)
        return groups.mul_(scales[..., None]).add_(offsets[..., None]).flatten(-2)


def quantized(codes: Stored, scales: Stored, offsets: Stored | None, shape: tuple[int, ...]) -> Weight | None:
    """A matrix of this `shape`, if they can be one. Its bits and group follow from their sizes, as in mlx-lm."""
    if codes.kind != "U32" or len(shape) < 2 or not codes.shape[:-1] == scales.shape[:-1] == shape[:-1]:
        return None
    (bits, odd), group = divmod(32 * codes.shape[-1], shape[-1]), shape[-1] // max(1, scales.shape[-1])
    if odd or group * scales.shape[-1] != shape[-1]:
        return None
    data = replace(codes, kind="U8", shape=(*shape[:-1], 4 * codes.shape[-1]))
    if offsets:
        fits = scales.kind in FLOATS and offsets.kind in FLOATS and offsets.shape == scales.shape and 2 <= bits <= 8
        return Affine(data, scales, offsets, bits, shape) if fits else None
    if scales.kind != "U8" or not (kinds := SMALL_FLOATS.get((bits, group))):
        return None
    block = (*[1] * (len(shape) - 1), group)
    return Scaled(replace(data, kind=kinds[0]), replace(scales, kind=kinds[1]), block, shape)
