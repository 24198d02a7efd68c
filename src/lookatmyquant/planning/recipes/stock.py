"""The types that llama-quantize gives a model when it has an importance matrix (llama.cpp build 9222)."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from gguf import LlamaFileType

from ...errors import InputError
from ..layout import Layout, Tensor
from ..names import known_name

_TINY = "v:grouped=Q4_K v:four_experts=Q4_K k:eight_experts=Q4_K o:eight_experts=Q5_K"
_IQ1 = f"head=Q5_K table=Q2_K v=Q2_K down:first_counted=Q2_K {_TINY}"
_IQ2 = f"head=Q5_K table=IQ3_S v=IQ3_S o=IQ3_S down:first_counted=IQ3_S {_TINY}"

# A recipe is its usual type, then exceptions written ROLE=TYPE or ROLE:WHERE...=TYPE. The last that applies wins.
_RULES = {
    "Q1_0": "Q1_0 head=Q6_K",
    "IQ1_S": f"IQ1_S o=IQ2_XXS {_IQ1}",
    "IQ1_M": f"IQ1_M o=IQ2_XXS {_IQ1}",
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
    "IQ3_M": "IQ3_S head=Q6_K v=Q4_K o=Q4_K down:first_eighth=Q4_K down:spread:eight_experts=Q4_K",
    "Q3_K_S": "Q3_K head=Q6_K",
    "Q3_K_M": "Q3_K head=Q6_K v=Q4_K v:first_two=Q5_K o=Q4_K down=Q4_K down:first_sixteenth=Q5_K",
    "Q3_K_L": "Q3_K head=Q6_K v=Q5_K o=Q5_K down=Q5_K o:eight_experts=Q3_K",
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
    "MXFP4_MOE": "Q8_0 any:stacked=MXFP4",
    "F16": "F16",
    "BF16": "BF16",
    "F32": "F32",
}
# What llama.cpp adds to those for Mixtral, and so for any model with eight experts.
_SPARES_O = ("Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M")
for _name in _RULES:
    if not _name.startswith(("IQ1", "IQ2", "F", "BF")):
        _RULES[_name] += " v:eight_experts=Q8_0 k:eight_experts=Q8_0" + " o:eight_experts=Q5_K" * (_name in _SPARES_O)
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "COPY": "F16"}
RECIPES = (*_RULES, *_ALIASES)

_ROLES = {
    **{"output": "head", "token_embd": "table", "per_layer_token_embd": "table"},
    **{"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_qkv": "v", "attn_kv_b": "v", "attn_output": "o"},
    **{"ffn_gate": "gate", "ffn_gate_up": "gate", "ffn_up": "up", "ffn_down": "down"},
}

# What stands in for a type whose block does not divide the row.
_FALLBACKS = {
    **dict.fromkeys(["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"], "IQ4_NL"),
    **dict.fromkeys(["TQ1_0", "TQ2_0", "Q2_K", "Q3_K"], "Q4_0"),
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}

_LEFT_ALONE = re.compile(
    r"_norm\.weight|position_embd|ffn_gate_inp\.|per_layer_model_proj|ssm_conv1d|shortconv\.conv\.|altup|laurel"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\."
)
_AS_CONVERTED = {"position_embd.weight": "F32", "per_layer_model_proj.weight": "F16"}  # we store these otherwise
_NAME = re.compile(r"(?:blk\.([0-9]{1,9})\.)?(.*?)(?:_exps|_shexp)?\.weight")


def known_recipe(text: str) -> str:
    return known_name(text, RECIPES, "one of llama.cpp's recipes")


def file_type(recipe: str | None, tensors: Iterable[tuple[str, int]]) -> LlamaFileType:
    """A file's label: its recipe's, or else that of its commonest type. `tensors` are types with their weights."""
    weights = Counter[str]()
    for kind, count in tensors:
        weights[kind] += count
    name = weights.most_common(1)[0][0] if recipe in (None, "COPY") else recipe  # that recipe has no label
    labels = {label.name.split("_", 1)[-1]: label for label in LlamaFileType}
    # Q3_K, Q4_K and Q5_K have no label of their own, and mean the M recipe.
    return next(labels[label] for label in (name, f"{name}_M", f"{name}_MOE") if label in labels)


def left_alone(name: str, shape: tuple[int, ...]) -> bool:
    """Whether llama-quantize copies a tensor as it is. llama.cpp may not run such a one in another type."""
    return not name.endswith(".weight") or math.prod(shape[:-1]) == 1 or bool(_LEFT_ALONE.search(name))


def stock_types(layout: Layout, recipe: str) -> dict[str, str]:
    """The type of every tensor, fixed ones included, in llama.cpp's file of that name."""
    recipe = known_recipe(recipe)
    rules = _RULES[_ALIASES.get(recipe, recipe)].split()
    types = {tensor.name: _AS_CONVERTED.get(tensor.name) or tensor.fixed or "F32" for tensor in layout.tensors}
    for tensor, role, places in _places(layout):
        types[tensor.name] = _stock_type(tensor, role, places, rules)
    return types


def stock_bytes(layout: Layout, recipe: str, types: dict[str, str] | None = None) -> int:
    """The size of that file with our header, which lacks the few keys that describe an importance matrix.

    Give its `types` if they are known already.
    """
    return layout.file_bytes(types or stock_types(layout, recipe)) - layout.extra_bytes


def _places(layout: Layout) -> Iterator[tuple[Tensor, str, set[str]]]:
    """Each tensor that llama-quantize converts, with its role and all that the rules may ask of it."""
    tied = all(tensor.name != "output.weight" for tensor in layout.tensors)
    experts = max((tensor.shape[0] for tensor in layout.tensors if "_exps.weight" in tensor.name), default=0)
    converted = [
        (int(name[1] or 0), tensor.name, _ROLES.get(name[2], "other"), tensor)
        for tensor in layout.tensors
        if (name := _NAME.fullmatch(tensor.name)) and not left_alone(tensor.name, tensor.shape)
    ]
    values, seen = sum(role == "v" for _, _, role, _ in converted), Counter[str]()
    for layer, _, role, tensor in sorted(converted):
        place, count = (seen[role], values) if role == "v" else (layer, layout.layers)  # not every layer has a V
        start, end = count // 8, 7 * count // 8
        holds = {
            "grouped": layout.query_groups >= 4,
            "four_experts": experts >= 4,
            "eight_experts": experts == 8,
            "stacked": math.prod(tensor.shape[:-2]) > 1,
            "seventy_billion": layout.layers == 80 and _could_be_70b(layout, experts),
            "first_two": place < 2,
            "first_four": place < 4,
            "first_sixteenth": place < count // 16,
            "first_eighth": place < start,
            "first_counted": seen[role] < start,  # a layer's experts and its shared one count as two
            "middle": start <= place < end,
            "spread": not start <= place < end or (place - start) % 3 == 2,  # both ends and every third between
        }
        seen[role] += 1
        yield tensor, "head" if role == "table" and tied else role, {where for where in holds if holds[where]}


def _could_be_70b(layout: Layout, experts: int) -> bool:
    return layout.architecture == "qwen2" or (
        layout.architecture == "llama" and layout.query_groups > 1 and experts != 8
    )


def _stock_type(tensor: Tensor, role: str, places: set[str], rules: list[str]) -> str:
    wanted, *exceptions = rules
    for conditions, type_name in (exception.split("=") for exception in exceptions):
        if set(conditions.split(":")) <= {"any", role, *places}:
            wanted = type_name
    if role == "v" and "seventy_billion" in places and wanted in ("Q3_K", "Q4_K"):  # its V is small, so it is spared
        wanted = wanted if rules[0].startswith(("IQ1", "IQ2")) else "Q5_K"
    if role == "head" and not tensor.fits(wanted):
        wanted = "Q8_0"
    return wanted if tensor.fits(wanted) else _fallback(tensor, wanted)


def _fallback(tensor: Tensor, wanted: str) -> str:
    if wanted not in _FALLBACKS:
        raise InputError(
            f"llama.cpp cannot make that file for this model: {wanted} does not fit the rows of {tensor.shape[-1]} "
            f"in {tensor.name}. Name another recipe, or give --size."
        )
    return _FALLBACKS[wanted] if tensor.fits(_FALLBACKS[wanted]) else "F16"
