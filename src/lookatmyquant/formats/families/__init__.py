"""One file for each family of models, with a function from its transformers config to a `Family`."""

from collections.abc import Callable
from typing import Any

from . import gemma3, gemma4, gpt2, llama, qwen2, qwen3, qwen3_5
from .family import Family

# By the model_type of the text model.
FAMILIES: dict[str, Callable[[Any], Family]] = {
    "llama": llama.llama,
    "mistral": llama.llama,
    "qwen2": qwen2.qwen2,
    "qwen3": qwen3.qwen3,
    "qwen3_moe": qwen3.qwen3_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gpt2": gpt2.gpt2,
}
