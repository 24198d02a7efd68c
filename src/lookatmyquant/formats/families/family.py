"""What llama.cpp needs to know about one model, beyond its tokenizer and weights."""

from dataclasses import dataclass, field

import numpy as np
from gguf import MODEL_ARCH

from ..header import Metadata
from ..slot import Change


@dataclass(frozen=True)
class Family:
    """A tensor's kind is its GGUF name without the layer and the ending, such as "attn_q"."""

    architecture: MODEL_ARCH
    metadata: Metadata  # "{arch}" in a key stands for the architecture's name
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # by kind, as in Slot; so are the next three
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    fixed: dict[str, str] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # within a layer, where the gguf package has none
    constants: dict[str, np.ndarray] = field(default_factory=dict)  # float32 tensors that the checkpoint lacks
    unread: frozenset[str] = frozenset()  # tensors that llama.cpp's converter may write and nothing reads
    fused_experts: bool = False  # whether gate and up stay one tensor, as llama.cpp's converter has it
