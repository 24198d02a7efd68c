"""Weights that were published in FP8 or MXFP4, decoded to bfloat16 as they are read."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ..errors import InputError
from .stored import BYTES, FLOATS, Rows, Stored, Weight, indices, row_blocks

METHODS = ("fp8", "fbgemm_fp8", "mxfp4")
FP8 = ("F8_E4M3", "F8_E5M2")
OF_ACTIVATIONS = ("input_scale", "activation_scale", "input_scale_ub", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")
GROUP = 32  # MXFP4 weights that share an exponent

_LEVELS = torch.tensor([sign * level for sign in (1.0, -1.0) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_PAIRS = torch.cartesian_prod(_LEVELS, _LEVELS).flip(1)  # by byte: the low four bits come first


def block_shape(packing: Any, model: str) -> tuple[int, int] | None:
    """The block that a quantization_config gives its scales, if any. Refuses all but FP8 and MXFP4."""
    try:
        if packing["quant_method"] in METHODS:
            return _pair(packing.get("weight_block_size"))
        if packing["quant_method"] == "compressed-tensors" and not packing.get("transform_config"):
            schemes = [group["weights"] for group in packing["config_groups"].values()]
            if all(s["type"] == "float" and (s["num_bits"] == 8 or s["group_size"] == GROUP) for s in schemes):
                return next((_pair(s["block_structure"]) for s in schemes if s.get("block_structure")), None)
    except (LookupError, TypeError, ValueError, AttributeError):
        pass  # settings of any other form are those of another method
    raise InputError(
        f"{model} is already quantized, and not to FP8 or MXFP4. Give the 16-bit model that it was made from."
    )


def _pair(block: Any) -> tuple[int, int] | None:
    return (max(1, int(block[0])), max(1, int(block[1]))) if block else None


@dataclass(frozen=True)
class Scaled:
    """Small floats, each times the scale of its block."""

    codes: Stored  # FP8, or bytes that each hold two MXFP4 codes
    scales: Stored  # with as many axes; bytes are exponents
    block: tuple[int, ...]  # weights that share a scale, along each axis
    shape: tuple[int, ...]
    dtype: ClassVar[torch.dtype] = torch.bfloat16

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.codes, self.scales

    @property
    def is_mxfp4(self) -> bool:
        return self.codes.kind not in FP8

    def read(self, rows: Rows = None) -> torch.Tensor:
        chosen = torch.from_numpy(indices(self.shape[0], rows))
        values = torch.empty(len(chosen), *self.shape[1:], dtype=self.dtype)
        for part in row_blocks(values.shape):
            codes = self.codes.read(chosen[part])
            levels = torch.embedding(_PAIRS, codes.int()).flatten(-2) if self.is_mxfp4 else codes.float()
            values[part] = levels.mul_(self._scales(chosen[part]))
        return values

    def _scales(self, rows: torch.Tensor) -> torch.Tensor:
        needed, places = (rows // self.block[0]).unique(return_inverse=True)
        scales = self.scales.read(needed)[places]
        scales = scales.view(torch.float8_e8m0fnu).float() if scales.dtype == torch.uint8 else scales.float()
        for axis in range(1, scales.ndim):
            scales = scales.repeat_interleave(self.block[axis], axis).narrow(axis, 0, self.shape[axis])
        return scales


def with_scales(found: dict[str, Stored], block: tuple[int, int] | None, model: str) -> dict[str, Weight]:
    """The checkpoint's tensors, with codes and their scales as one, under the name of the plain weight."""
    weights: dict[str, Weight] = {}
    used = set()
    for key, codes in found.items():
        if codes.kind in FP8:
            name, others = key, [f"{key}_scale_inv", f"{key}_scale"]  # both multiply
        elif codes.kind == "U8" and key.endswith(("_blocks", "_packed")):
            name = key.rsplit("_", 1)[0]
            others = [f"{name}_scales", f"{name}_scale"]
        else:
            continue
        if other := next((other for other in others if other in found), None):
            if key.endswith("_blocks"):
                codes = replace(codes, shape=(*codes.shape[:-2], math.prod(codes.shape[-2:])))
            if (scaled := _scaled(codes, found[other], block)) is None:
                raise InputError(f"{other} in {model} does not fit {key} as FP8 or MXFP4. Give the 16-bit model.")
            weights[name] = scaled
            used |= {key, other}
    for key, tensor in found.items():
        if key not in used and not (used and key.endswith(OF_ACTIVATIONS)):
            if tensor.kind not in FLOATS:
                raise InputError(
                    f"{key} in {model} is stored as {tensor.kind}. "
                    "Give a model in 16 or 32 bits, or in FP8 or MXFP4 with its scales."
                )
            weights[key] = tensor
    return weights


def _scaled(codes: Stored, scales: Stored, block: tuple[int, int] | None) -> Scaled | None:
    if not 2 <= len(codes.shape) >= len(scales.shape) or 0 in scales.shape or scales.kind not in FLOATS | BYTES:
        return None
    shape = codes.shape if codes.kind in FP8 else (*codes.shape[:-1], 2 * codes.shape[-1])
    counts = scales.shape + (1,) * (len(shape) - len(scales.shape))
    stated = (1,) * (len(shape) - 2) + (block or (1, 1))  # only a stated block may be cut short at the edge
    sizes = tuple(
        b if -(-n // b) == c else 0 if n % c else n // c for n, c, b in zip(shape, counts, stated, strict=True)
    )
    fits = codes.kind in FP8 or (scales.dtype == torch.uint8 and sizes[-1] == GROUP)
    return Scaled(codes, replace(scales, shape=counts), sizes, shape) if fits and all(sizes) else None
