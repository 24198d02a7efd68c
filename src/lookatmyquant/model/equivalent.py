"""The same function as a model, in weights that quantize better. Each is computed from the original's as it is read.

W·x = (W·S)·(S⁻¹·x) for a diagonal S, which the norm or the matrix before takes up. A head's values can be rotated if
the output matrix rotates them back. The residual stream can be reordered, and widened by sharing a channel h between
two places as h/√2: that keeps its length, and so what every RMS norm does.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..codes.hadamard import mixed
from ..errors import InputError
from ..planning import Rewrite
from .checkpoint import HEAD
from .config import parameter_shapes, skeleton
from .source import Source
from .stored import Rows, indices, row_blocks

REWRITABLE = ("llama", "mistral", "qwen2", "qwen3")
BLOCK = 256  # the most weights in one block of any type
ATTENTION, OUTPUT, MLP, DOWN = STAGES = "self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"
STAGE_READ = {"self_attn.k_proj": ATTENTION, "self_attn.v_proj": ATTENTION, "mlp.up_proj": MLP} | {s: s for s in STAGES}
STAGE_FED = {"input_layernorm": ATTENTION, "post_attention_layernorm": MLP}


def check_rewritable(source: Source) -> None:
    if source.base:
        raise InputError("--rewrite changes the tensors that --base would be matched by. Give one or the other.")
    if (kind := source.config.model_type) not in REWRITABLE:
        raise InputError(f"--rewrite knows {', '.join(REWRITABLE)}, and {source.name} is a {kind} model. Leave it out.")


def possible_widths(config: Any) -> list[tuple[int, int]]:
    """Of the stream and the MLP: as they are, then padded. llama.cpp holds Qwen2's stream to the width of its heads."""
    width, inner = config.hidden_size, config.intermediate_size
    padded = width + -width % BLOCK * (config.model_type != "qwen2"), inner + -inner % BLOCK
    return list(dict.fromkeys([(width, inner), padded]))


def stage_widths(source: Source) -> dict[str, int]:
    """Of the stages whose columns can be scaled. A tied head's cannot: its rows are also looked up."""
    names = [f"model.layers.{layer}.{s}.weight" for layer in range(source.config.num_hidden_layers) for s in STAGES]
    widths = {name: source.shapes[name][1] for name in [*names, HEAD] if name in source.shapes}
    return {name: width // (_sharing(source) if OUTPUT in name else 1) for name, width in widths.items()}


def resized(source: Source, width: int, inner: int) -> "Equivalent":
    """With these widths and no scales, for when only the shapes matter."""
    order = np.arange(width, dtype=np.int32) % source.config.hidden_size
    scales = {name: np.ones(size, np.float32) for name, size in stage_widths(source).items()}
    return Equivalent(source, Rewrite(order=order, inner=inner, scales=scales))


class Equivalent(Source):
    rewrite: Rewrite

    def __init__(self, original: Source, rewrite: Rewrite) -> None:
        check_rewritable(original)
        config, width = copy.deepcopy(original.config), len(rewrite.order)
        if (
            (width, rewrite.inner) not in possible_widths(config)
            or rewrite.order.max() != config.hidden_size - 1
            or {name: len(scales) for name, scales in rewrite.scales.items()} != stage_widths(original)
        ):
            raise InputError("The plan's rewrite does not belong to this model. Make a new plan with `lamq plan`.")
        self._thinning = config.hidden_size / width  # of the stream's mean square
        config.head_dim = original.shapes[f"model.layers.0.{OUTPUT}.weight"][1] // config.num_attention_heads
        config.hidden_size, config.intermediate_size = width, rewrite.inner
        config.rms_norm_eps *= self._thinning
        described = replace(original.described, config=config, shapes=parameter_shapes(skeleton(config)))
        super().__init__(original.name, original.revision, original.folder, described)
        self.rewrite, self._original, self.tokenizer = rewrite, original, original.tokenizer
        self._order = torch.from_numpy(rewrite.order).long()
        self._shares = self._order.bincount()[self._order].rsqrt()

    @property
    def original(self) -> Source:
        return self._original

    @cached_property
    def fingerprint(self) -> str:
        return self.original.fingerprint

    @property
    def changes(self) -> list[str]:
        """In words, for a file's metadata."""
        padding = [] if self.shapes == self.original.shapes else ["padding"]
        return ["column scales", "channel order", "head rotations", *padding]

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def tensor(self, name: str, rows: Rows = None) -> Tensor:
        if name in (HEAD, self.table):
            return self._of_tokens(name, torch.from_numpy(indices(self.config.vocab_size, rows)))
        values = self.original.tensor(name).float()
        if name.startswith("model.layers."):
            values = self._in_layer(name, values)
        else:
            values = self._gain(values, HEAD) if HEAD in self.shapes else values[self._order] * self._thinning**0.5
        return values if rows is None else values[rows]

    def _of_tokens(self, name: str, rows: Tensor) -> Tensor:
        factors = self._scales(HEAD)[self._order] if name == HEAD and HEAD in self.shapes else self._shares
        values = torch.empty(len(rows), len(factors))
        for part in row_blocks(values.shape):
            values[part] = self.original.tensor(name, rows[part])[:, self._order] * factors
        return values

    def _in_layer(self, name: str, values: Tensor) -> Tensor:
        layer, _, part = name.removeprefix("model.layers.").rpartition(".")[0].partition(".")

        def stage(first: str) -> str:
            return f"model.layers.{layer}.{first}.weight"

        if part in STAGE_FED:
            return self._gain(values, stage(STAGE_FED[part]))
        if part not in STAGE_READ:  # a norm inside the heads
            return values
        x, more = values.view(len(values), -1), self.rewrite.inner - self.original.config.intermediate_size
        if values.ndim == 2:  # a bias has only rows
            scales = self._scales(stage(STAGE_READ[part]))
            if part == OUTPUT:
                by_head = scales.view(-1, 1, self.config.head_dim).expand(-1, _sharing(self), -1)
                x = self._rotated((x * by_head.flatten()).T).T
            else:
                x = pad(x * scales, (0, more)) if part == DOWN else (x * scales)[:, self._order]
        if part in (OUTPUT, DOWN):
            x = x[self._order] * self._shares[:, None]
        elif part == "self_attn.v_proj":
            x = self._rotated(x / self._scales(stage(OUTPUT))[:, None])
        elif STAGE_READ[part] == MLP:
            x = pad(x if part == MLP else x / self._scales(stage(DOWN))[:, None], (0, 0, 0, more))
        return x.reshape(self.shapes[name])

    def _scales(self, stage: str) -> Tensor:
        return torch.from_numpy(self.rewrite.scales[stage])

    def _gain(self, gain: Tensor, stage: str) -> Tensor:
        """The stage's columns keep their size where a channel is shared, so the gain takes the other 1/√2."""
        return (gain / self._scales(stage))[self._order] * self._shares * self._thinning**0.5

    def _rotated(self, x: Tensor) -> Tensor:
        """Each head's rows, by a matrix that is its own inverse."""
        return torch.cat([mixed(head) for head in x.split(self.config.head_dim)])


def _sharing(source: Source) -> int:
    """How many heads read the same values."""
    return source.config.num_attention_heads // source.config.num_key_value_heads
