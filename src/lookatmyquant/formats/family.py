"""What llama.cpp needs to know about one model, beyond its tokenizer and weights."""

from dataclasses import dataclass

import numpy as np
from gguf import MODEL_ARCH

from .header import Metadata


@dataclass(frozen=True)
class Family:
    """Each family of models has a file with one function, from a transformers config to this."""

    architecture: MODEL_ARCH
    metadata: Metadata  # "{arch}" in a key stands for the architecture's name
    row_orders: dict[str, np.ndarray]  # by kind of tensor, such as "attn_q": file row i is the model's row order[i]
    constants: dict[str, np.ndarray]  # float32 tensors that the checkpoint does not hold, by GGUF name
