"""Qwen3.5's layers for multi-token prediction, which llama.cpp keeps after the model's own and uses to draft."""

import re

from ..errors import InputError
from ..model.checkpoint import mtp_layers
from ..model.source import Source
from .families.common import FULL

SHARED = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


def mtp_names(source: Source, names: dict[str, str]) -> dict[str, str]:
    """The parameter of each of their tensors, by GGUF name. `names` gives the GGUF names of the model's own."""
    config, width = source.config, source.config.hidden_size
    like = f"blk.{config.layer_types.index(FULL)}."  # each is built as a layer of full attention
    found: dict[str, str] = {}
    shapes = dict(zip(SHARED, [(width, 2 * width), (width,), (width,), (width,)], strict=True))
    for layer in range(min(mtp_layers(config), len(source.mtp))):
        block = f"blk.{config.num_hidden_layers + layer}."
        found |= {block + name: parameter for parameter, name in SHARED.items()}
        for parameter, name in names.items():
            if name.startswith(like):
                own = found[name.replace(like, block)] = re.sub(
                    r"^model\.layers\.\d+", f"mtp.layers.{layer}", parameter
                )
                shapes[own] = source.shapes[parameter]
    if wrong := set(shapes.items()) ^ set(source.mtp.items()):
        raise InputError(
            f"The multi-token-prediction tensors of {source.name} do not fit its config, at {min(wrong)[0]}. "
            "To leave them out, set mtp_num_hidden_layers to 0 in a local copy of config.json."
        )
    return found
