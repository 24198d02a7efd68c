"""The weights in an MLX folder of a model, as transformers lays them out."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ..codes.bounds import is_finite
from ..errors import InputError
from ..files import read_text
from ..model.checkpoint import BUFFERS, HEAD
from ..model.config import skeleton
from ..model.loading import MAX_TEXT_BYTES, brief, read_json
from ..model.source import Source
from ..model.stored import FLOATS, Rows, Stored, Weight, indices, list_tensors, row_blocks
from .mlx_codes import quantized
from .repositories import MLX_WEIGHTS, is_mlx

SHIFTED = ("qwen3_5_text", "qwen3_5_moe_text")  # mlx-lm stores 1 + weight for their norms
# The families whose logits are tested against mlx-lm's. Any other must show by its values that it is laid out alike.
KNOWN = (
    *("llama", "mistral", "granite", "gpt2", "gpt_oss", "gemma3_text", "gemma4_text"),
    *("qwen2", "qwen3", "qwen3_moe", *SHIFTED),
)
SAMPLE = 16  # rows
COARSEST, ROUNDED = 0.7, 0.02  # relative errors: two bits give about 0.45, and rows in another order 1.4

# Both sides' names are reduced to what they have in common.
RENAMINGS = {
    r"^(model\.|transformer\.|language_model\.)+": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.(switch_mlp|experts\.switch_glu)\.": ".experts.",
    r"(\.experts\.\w+_proj)$": r"\1.weight",
    r"(\.experts\.\w+_proj)_bias$": r"\1.bias",
}


@dataclass(frozen=True)
class Held:
    """How the folder holds one parameter."""

    name: str
    parts: tuple[Weight, ...]  # experts' gate and up are apart
    woven: bool  # whether the rows of those alternate
    turned: bool  # whether the last two axes have changed places
    shift: float

    def read(self, rows: Rows) -> Tensor:
        first, *others = (part.read(rows).float() for part in self.parts)
        values = torch.stack([first, *others], 1 + self.woven).flatten(1, 2) if others else first
        if values.numel() and not is_finite(values):
            path = self.parts[0].parts[0].path
            raise InputError(f"{self.name} in {path} holds NaN or infinity. Download or convert the model again.")
        return (values.mT if self.turned else values) - self.shift


@dataclass(frozen=True)
class MlxWeights:
    source: Source
    parameters: dict[str, Held]
    size: int  # of its safetensors files

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        """As `Source.tensor`, in float32. A tied model's folder may have a head of its own."""
        held, shape = self.parameters.get(name) or self.parameters[self.source.table], self.source.shape(name)
        if len(shape) < 2 + held.turned:
            values = held.read(None).contiguous()
            return values if rows is None else values[rows]
        chosen = torch.from_numpy(indices(shape[0], rows))
        values = torch.empty(len(chosen), *shape[1:])
        for part in row_blocks(values.shape):
            values[part] = held.read(chosen[part])
        return values


class _Mismatch(Exception):
    """Why a folder cannot be read as the model's."""


def read_mlx(folder: Path, source: Source) -> MlxWeights:
    """A damaged folder, or one made from another model, is refused by this call."""
    files = sorted(folder.glob(MLX_WEIGHTS))
    if not is_mlx(folder) or not files:
        raise InputError(
            f'{folder} is not a quantized MLX folder, which has {MLX_WEIGHTS} and "quantization" in its config.json. '
            "Give one from `mlx_lm.convert -q`, or a GGUF or native file."
        )
    stored = {key: tensor for path in files for key, tensor in list_tensors(path).items() if not key.endswith(BUFFERS)}
    if any("language_model." in key for key in stored):  # the rest is for images and sound
        stored = {key: tensor for key, tensor in stored.items() if "language_model." in key or "lm_head." in key}
    try:
        _check_settings(folder, source)
        parameters = _matched({_common(key): tensor for key, tensor in stored.items()}, source)
        weights = MlxWeights(source, parameters, sum(path.stat().st_size for path in files))
        if source.config.model_type not in KNOWN:
            _check_values(weights)
    except _Mismatch as error:
        raise InputError(
            f"{folder} cannot be read as an MLX folder of {source.name}: {error}. "
            "Check that it is complete and was made from that model. If so, its layout is not supported."
        ) from None
    return weights


def _common(name: str) -> str:
    for pattern, replacement in RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _matched(stored: dict[str, Stored], source: Source) -> dict[str, Held]:
    kind, parameters = source.config.model_type, {}
    # mlx-lm moves the axes of convolutions and shifts the norms together, and tells by the first whether it has.
    moved = any(key.endswith("conv1d.weight") and tensor.shape[-1:] == (1,) for key, tensor in stored.items())
    for name in dict.fromkeys([*source.shapes, *([HEAD] if HEAD in stored else [])]):
        key, shape = _common(name), source.shape(name)
        keys = [key.replace("gate_up", half) for half in ("gate", "up")] if ".experts.gate_up" in key else [key]
        if turned := name in source.transposed or (moved and key.endswith("conv1d.weight")):
            shape = (*shape[:-2], shape[-1], shape[-2])
        if keys[1:]:
            shape = (shape[0], shape[1] // 2, *shape[2:])
        shifted = moved and kind in SHIFTED and key.endswith("norm.weight") and ".linear_attn." not in key
        parts = tuple(_taken(stored, each, shape) for each in keys)
        parameters[name] = Held(name, parts, kind == "gpt_oss", turned, float(shifted))
    unread = skeleton(source.config)._keys_to_ignore_on_load_unexpected or ()
    if extra := [key for key in stored if not any(re.search(pattern, key) for pattern in unread)]:
        raise _Mismatch(f"it has an extra tensor, {min(extra)[:80]!r}")
    return parameters


def _taken(stored: dict[str, Stored], key: str, shape: tuple[int, ...]) -> Weight:
    if key not in stored:
        raise _Mismatch(f"it has no {key}")
    tensor, stem = stored.pop(key), key.removesuffix("weight")
    if scales := stored.pop(f"{stem}scales", None):
        found = quantized(tensor, scales, stored.pop(f"{stem}biases", None), shape)
    else:
        found = tensor if tensor.kind in FLOATS and tensor.shape == shape else None
    if found is None:
        raise _Mismatch(f"its {key} is {tensor.kind} of shape {tensor.shape}, and does not decode to {shape}")
    return found


def _check_settings(folder: Path, source: Source) -> None:
    theirs, ours = (str(read_json(each / "config.json").get("model_type")) for each in (folder, source.folder))
    if theirs.removesuffix("_text") != ours.removesuffix("_text"):
        raise _Mismatch(f"its model_type is {theirs[:80]!r}, not {ours!r}")
    if (path := folder / "tokenizer.json").is_file():
        text = read_text(path, MAX_TEXT_BYTES)
        try:
            tokens = Tokenizer.from_str(text).get_vocab()
        except Exception as error:  # the tokenizers library raises plain Exception
            raise _Mismatch(f"its tokenizer.json is damaged ({brief(error)})") from error
        if not source.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).items() <= tokens.items():
            raise _Mismatch("it has another vocabulary")


def _check_values(weights: MlxWeights) -> None:
    source, generator = weights.source, torch.Generator().manual_seed(0)
    for name, held in weights.parameters.items():
        shape = source.shape(name)
        rows = torch.randperm(shape[0], generator=generator)[:SAMPLE] if len(shape) > 1 else None
        original, allowed = (
            source.tensor(name, rows).float(),
            ROUNDED if isinstance(held.parts[0], Stored) else COARSEST,
        )
        if (weights.tensor(name, rows) - original).norm() > allowed * original.norm():
            raise _Mismatch(
                f"its {name} is not near the original's, which a {source.config.model_type} model's must be"
            )
