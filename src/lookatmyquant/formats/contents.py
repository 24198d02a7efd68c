"""What a model's GGUF file holds, whatever the types of its tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import Keys

from ..errors import InputError
from ..model.source import HEAD, Source
from .family import Family
from .header import Metadata
from .llama import llama
from .slot import Slot
from .vocabulary import tokenizer_metadata

FAMILIES: dict[str, Callable[[Any], Family]] = {"llama": llama, "mistral": llama}  # by transformers' model_type

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
CARD_FIELDS = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}


@dataclass(frozen=True)
class Contents:
    metadata: Metadata
    slots: tuple[Slot, ...]
    constants: dict[str, np.ndarray]


@lru_cache(maxsize=1)  # planning, writing and reading back all ask, and a large vocabulary takes a second
def gguf_contents(source: Source) -> Contents:
    """Refuses a model that llama.cpp would not run as transformers does. Reads no weights."""
    config = source.config
    if config.model_type not in FAMILIES:
        raise InputError(
            f"{source.name} is a {config.model_type} model, which cannot be written to GGUF. "
            f"Use a model of one of these types: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[config.model_type](config)
    for key, value in family.metadata.items():
        if isinstance(value, int | float) and not 0 <= value < 2**32:
            raise InputError(f"The config of {source.name} gives {key.split('.')[-1]} as {value}. Correct config.json.")
    architecture = gguf.MODEL_ARCH_NAMES[family.architecture]
    metadata: Metadata = {
        Keys.General.ARCHITECTURE: architecture,
        **_description(source),
        **{key.format(arch=architecture): value for key, value in family.metadata.items()},
        **tokenizer_metadata(source),
    }
    slots = [Slot(name, (), values.shape) for name, values in family.constants.items()]
    names = gguf.get_tensor_name_map(family.architecture, config.num_hidden_layers)
    for parameter, shape in source.shapes.items():
        stem, suffix = parameter.rsplit(".", 1)
        name = f"{names[stem]}.{suffix}"
        sources = (parameter, HEAD) if name == EMBEDDING and HEAD not in source.shapes else (parameter,)
        slots.append(Slot(name, sources, shape, rows=family.row_orders.get(name.split(".")[-2])))
    return Contents(metadata, tuple(slots), family.constants)


def _description(source: Source) -> Metadata:
    description: Metadata = {
        Keys.General.TYPE: gguf.GGUFType.MODEL,
        Keys.General.NAME: Path(source.name).name.encode(errors="replace").decode(),
        Keys.General.SIZE_LABEL: gguf.size_label(source.parameters, source.parameters, 0, 0),
        Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
    }
    if source.revision:
        description[Keys.General.SOURCE_REPO_URL] = f"https://huggingface.co/{source.name}"
    for field, key in CARD_FIELDS.items():
        if values := _strings(source.card.get(field)):
            description[key] = ",".join(values)
    if languages := _strings(source.card.get("language")):
        description[Keys.General.LANGUAGES] = languages
    return description


def _strings(value: Any) -> list[str]:
    """A model card's field may be one string or a list."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
