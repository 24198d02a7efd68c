"""A plan as overrides for llama-quantize, which then rounds the weights in its own way."""

import re
from collections.abc import Mapping

from ...errors import InputError
from ..layout import Layout, Tensor
from ..profile import Profile
from .stock import left_alone, stock_types

# Under a float recipe, overrides are ignored. Some versions also ignore one that equals the recipe's usual type, and
# follow the recipe's exceptions instead. This recipe has none.
RECIPE = "Q8_0"
NEED_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
_EVEN_FOR_TABLES = ("IQ1_S", "IQ2_XXS", "IQ2_XS")  # for a table or the head, the others are let through without
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")


def check_overridable(profile: Profile) -> None:
    if profile.layout.native:
        raise InputError("llama-quantize has no native codes. Drop --overrides, or give a profile of the gguf menu.")
    if profile.rewrite:
        raise InputError(
            "This profile is of a rewritten model, whose weights llama-quantize cannot make. "
            "Drop --overrides, or measure without --rewrite."
        )


def is_writable(name: str, kind: str) -> bool:
    """Whether llama-quantize can give a tensor that type. An importance matrix covers only the layers."""
    return name.startswith("blk.") or kind not in (_EVEN_FOR_TABLES if name in _TABLES else NEED_IMPORTANCE)


def all_types(layout: Layout, pieces: Mapping[str, str]) -> dict[str, str]:
    return {tensor.name: tensor.fixed or pieces[tensor.name] for tensor in layout.tensors}


def as_quantized(layout: Layout) -> Layout:
    """With the types of our 16-bit file for the tensors that llama-quantize only copies."""
    converted = stock_types(layout, "F32")
    tensors = (
        tensor.model_copy(update={"fixed": converted[tensor.name]}) if tensor.fixed and is_copied(tensor) else tensor
        for tensor in layout.tensors
    )
    return layout.model_copy(update={"tensors": tuple(tensors)})


def is_copied(tensor: Tensor) -> bool:
    return left_alone(tensor.name, tensor.shape)


def overrides_text(types: Mapping[str, str]) -> str:
    """Each word is a regular expression that is put in lower case and searched for. There are no comments."""
    return "".join(f"^{re.sub(r'[^a-z0-9_]', _escaped, name)}$={kind.lower()}\n" for name, kind in types.items())


def _escaped(match: re.Match[str]) -> str:
    return r"\." if match[0] == "." else "".join(rf"\x{byte:02x}" for byte in match[0].encode())
