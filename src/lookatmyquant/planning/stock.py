"""The types that llama-quantize gives a dense model when it has an importance matrix (llama.cpp build 9222)."""

import math
import re

from ..errors import InputError
from .layout import Layout, Tensor
from .names import known_name

_IQ1 = "head=Q5_K table=Q2_K v=Q2_K v:grouped=Q4_K down:first_eighth=Q2_K"
_IQ2 = "head=Q5_K table=IQ3_S v=IQ3_S v:grouped=Q4_K o=IQ3_S down:first_eighth=IQ3_S"

# A recipe is its usual type, then exceptions written ROLE=TYPE or ROLE:WHERE=TYPE. The last that applies wins.
_RULES = {
    "Q1_0": "Q1_0 head=Q6_K",
    "IQ1_S": f"IQ1_S {_IQ1} o=IQ2_XXS",
    "IQ1_M": f"IQ1_M {_IQ1} o=IQ2_XXS",
    "TQ1_0": "TQ1_0 head=Q6_K table=Q4_K",
    "TQ2_0": "TQ2_0 head=Q6_K table=Q4_K",
    "IQ2_XXS": f"IQ2_XXS {_IQ1}",
    "IQ2_XS": f"IQ2_XS {_IQ1}",
    "IQ2_S": f"IQ2_XS {_IQ2}",
    "IQ2_M": f"IQ2_S {_IQ2}",
    "Q2_K_S": "Q2_K head=Q6_K v:grouped=Q4_K down:first_eighth=Q4_K",
    "Q2_K": "Q2_K head=Q6_K v=Q3_K v:grouped=Q4_K o=Q3_K down=Q3_K",
    "IQ3_XXS": "IQ3_XXS head=Q5_K table=IQ3_S q=IQ2_S k=IQ2_S v:grouped=Q4_K o=IQ3_S",
    "IQ3_XS": "IQ3_S head=Q6_K q=IQ3_XXS k=IQ3_XXS v:grouped=Q4_K gate:middle=IQ3_XXS up:middle=IQ3_XXS",
    "IQ3_S": "IQ3_S head=Q6_K v:grouped=Q4_K",
    "IQ3_M": "IQ3_S head=Q6_K v=Q4_K o=Q4_K down:first_eighth=Q4_K",
    "Q3_K_S": "Q3_K head=Q6_K",
    "Q3_K_M": "Q3_K head=Q6_K v=Q4_K v:first_two=Q5_K o=Q4_K down=Q4_K down:first_sixteenth=Q5_K",
    "Q3_K_L": "Q3_K head=Q6_K v=Q5_K o=Q5_K down=Q5_K",
    "IQ4_XS": "IQ4_XS head=Q6_K v:grouped=Q5_K",
    "IQ4_NL": "IQ4_NL head=Q6_K v:grouped=Q5_K",
    "Q4_0": "Q4_0 head=Q6_K down:first_eighth=Q4_1",
    "Q4_1": "Q4_1 head=Q6_K",
    "Q4_K_S": "Q4_K head=Q6_K v:first_four=Q5_K down:first_eighth=Q5_K",
    "Q4_K_M": "Q4_K head=Q6_K v:spread=Q6_K down:spread=Q6_K",
    "Q5_0": "Q5_0 head=Q6_K down:first_eighth=Q5_1",
    "Q5_1": "Q5_1 head=Q6_K",
    "Q5_K_S": "Q5_K head=Q6_K",
    "Q5_K_M": "Q5_K head=Q6_K v:spread=Q6_K down:spread=Q6_K",
    "Q6_K": "Q6_K",
    "Q8_0": "Q8_0",
    "MXFP4_MOE": "Q8_0",  # only experts take MXFP4
    "F16": "F16",
    "BF16": "BF16",
    "F32": "F32",
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "COPY": "F16"}
RECIPES = (*_RULES, *_ALIASES)

_ROLES = {
    **{"output": "head", "token_embd": "table", "per_layer_token_embd": "table"},
    **{"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_qkv": "v", "attn_output": "o"},
    **{"ffn_gate": "gate", "ffn_up": "up", "ffn_down": "down"},
}

# What stands in for a type whose block does not divide the row.
_FALLBACKS = {
    **dict.fromkeys(["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"], "IQ4_NL"),
    **dict.fromkeys(["TQ1_0", "TQ2_0", "Q2_K", "Q3_K"], "Q4_0"),
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}

_LEFT_ALONE = re.compile(r"_norm\.weight|position_embd|ffn_gate_inp|per_layer_model_proj|ssm_conv1d")
_NAME = re.compile(r"(?:blk\.([0-9]{1,9})\.)?(.*)\.weight")


def known_recipe(text: str) -> str:
    return known_name(text, RECIPES, "one of llama.cpp's recipes")


def stock_types(layout: Layout, recipe: str) -> dict[str, str]:
    """The type of every tensor, fixed ones included, in llama.cpp's file of that name."""
    recipe = known_recipe(recipe)
    rules = _RULES[_ALIASES.get(recipe, recipe)].split()
    tied = all(tensor.name != "output.weight" for tensor in layout.tensors)
    return {tensor.name: _stock_type(tensor, layout, rules, tied) for tensor in layout.tensors}


def stock_bytes(layout: Layout, recipe: str) -> int:
    """The size of that file with our header, which lacks the few keys that describe an importance matrix."""
    return layout.file_bytes(stock_types(layout, recipe))


def _stock_type(tensor: Tensor, layout: Layout, rules: list[str], tied: bool) -> str:
    name = _NAME.fullmatch(tensor.name)
    if not name or math.prod(tensor.shape[:-1]) == 1 or _LEFT_ALONE.search(tensor.name):
        return tensor.fixed or "F32"
    role = _ROLES.get(name[2], "other")
    if role == "table" and tied:
        role = "head"
    places = {role, *(f"{role}:{where}" for where in _whereabouts(int(name[1] or 0), layout))}
    wanted, *exceptions = rules
    for place, type_name in (exception.split("=") for exception in exceptions):
        if place in places:
            wanted = type_name
    # llama.cpp takes any grouped model of 80 layers for Llama 70B, and spares its small V.
    if role == "v" and layout.layers == 80 and layout.query_groups > 1 and wanted in ("Q3_K", "Q4_K"):
        wanted = wanted if rules[0].startswith(("IQ1", "IQ2")) else "Q5_K"
    if role == "head" and not tensor.fits(wanted):
        wanted = "Q8_0"
    return wanted if tensor.fits(wanted) else _fallback(tensor, wanted)


def _whereabouts(layer: int, layout: Layout) -> list[str]:
    start, end = layout.layers // 8, 7 * layout.layers // 8
    holds = {
        "grouped": layout.query_groups >= 4,
        "first_two": layer < 2,
        "first_four": layer < 4,
        "first_sixteenth": layer < layout.layers // 16,
        "first_eighth": layer < start,
        "middle": start <= layer < end,
        "spread": not start <= layer < end or (layer - start) % 3 == 2,  # both ends and every third between
    }
    return [where for where in holds if holds[where]]


def _fallback(tensor: Tensor, wanted: str) -> str:
    if wanted not in _FALLBACKS:
        raise InputError(
            f"llama.cpp cannot make that file for this model: {wanted} does not fit the rows of {tensor.shape[-1]} "
            f"in {tensor.name}. Name another recipe, or give --size."
        )
    return _FALLBACKS[wanted] if tensor.fits(_FALLBACKS[wanted]) else "F16"
