"""config.json, and the text model that it describes."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import InputError
from .loading import brief, quiet, read_json
from .narrow import block_shape

LIMITS = {"num_hidden_layers": 1024, "n_layer": 1024, "vocab_size": 2**22}
NOT_FOR_TRANSFORMERS = ("auto_map", "quantization_config")  # it is given decoded weights and runs only its own code


@dataclass(frozen=True)
class Description:
    config: Any  # the text model's PreTrainedConfig, whose fields depend on the family
    shapes: dict[str, tuple[int, ...]]  # of its parameters and saved buffers: the embedding first, and no tied head
    transposed: frozenset[str]  # the matrices that it holds as [..., in, out]
    towers: tuple[str, ...]  # the other parts of a multimodal model, such as "vision"
    block: tuple[int, int] | None  # of FP8 weights that share a scale
    own_code: bool


def describe(folder: Path, name: str) -> Description:
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give a whole transformers model, not an adapter or a GGUF.")
    fields = read_json(folder / "config.json", _without_kernels)
    kind, own_code = str(fields.get("model_type")), bool(fields.get("auto_map"))
    text = inner if isinstance(inner := fields.get("text_config"), dict) else fields
    packing = fields.get("quantization_config") or text.get("quantization_config") or fields.get("quantization")
    block = block_shape(packing, name) if packing else None
    if kind not in transformers.CONFIG_MAPPING:
        if own_code:
            raise InputError(f"{name} needs its own code, which is never run here. Use a model that transformers has.")
        raise InputError(f"{name} has the model type {kind!r}, which transformers does not know. Use another model.")
    try:
        with quiet():
            whole = _parse(kind, fields, text)
            config = whole if text is fields else whole.get_text_config()
            model = skeleton(config) if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None
    except Exception as error:  # a bad value surfaces as whatever error it causes inside transformers
        raise InputError(f"The config.json of {name} is not valid ({brief(error)}). Correct it.") from error
    if model is None:
        raise InputError(f"{name} is a {kind} model, which is not a causal language model and holds none. Use another.")
    others = [part for part in whole.sub_configs if part != "text_config" and getattr(whole, part, None) is not None]
    towers = () if config is whole else tuple(part.removesuffix("_config") for part in others)
    return Description(config, parameter_shapes(model), _transposed(model), towers, block, own_code)


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with no weights: its tensors are on the meta device."""
    with quiet(), torch.device("meta"):
        return model_class(config)(copy.deepcopy(config))


def model_class(config: PreTrainedConfig) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _parse(kind: str, fields: dict[str, Any], text: dict[str, Any]) -> Any:
    for field, limit in LIMITS.items():
        if not 0 < text.get(field, 1) <= limit:
            raise ValueError(f"{field} must be from 1 to {limit}")
    for field in NOT_FOR_TRANSFORMERS:
        fields.pop(field, None)
        text.pop(field, None)
    if "tie_word_embeddings" in fields:
        text.setdefault("tie_word_embeddings", fields["tie_word_embeddings"])
    if text.get("rope_scaling") and "rope_theta" in (replaced := text.get("rope_parameters") or {}):
        text.setdefault("rope_theta", replaced["rope_theta"])  # as model cards say to add; transformers would reset it
    return transformers.CONFIG_MAPPING[kind].from_dict(fields)


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """A config can name an attention kernel, which transformers would fetch from the hub and run."""
    return {key: value for key, value in fields.items() if "_implementation" not in key}


def parameter_shapes(model: PreTrainedModel) -> dict[str, tuple[int, ...]]:
    tensors = model.state_dict(keep_vars=True)
    names: dict[int, str] = {}  # a tied tensor goes by its first name
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), name)
    table = names[id(model.get_input_embeddings().weight)]
    return {name: tuple(tensors[name].shape) for name in [table, *names.values()]}


def _transposed(model: PreTrainedModel) -> frozenset[str]:
    return frozenset(
        name
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(path, recurse=False)
        if (parameter.ndim == 2 and isinstance(module, Conv1D))
        or (parameter.ndim == 3 and getattr(module, "is_transposed", False))
    )
