"""A checkpoint in a folder or on the Hugging Face hub, read without running its code or unpickling anything."""

import copy
import hashlib
import json
import math
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..codes.bounds import is_finite
from ..errors import InputError
from ..files import read_text
from ..planning import Rewrite
from ..progress import warn
from .checkpoint import HEAD, match_weights, mtp_layers
from .config import Description, describe, model_class
from .hub import CARD, OLD_VOCABULARY, PROCESSOR_TEMPLATE, SETTINGS, TOKENIZER, fetch_all_but_weights, weight_files
from .loading import MAX_TEXT_BYTES, brief, quiet, read_json
from .stored import Rows, Weight, row_blocks
from .tokenizer import load_tokenizer


@dataclass(eq=False)
class Source:
    """The original model. A hub model's weights are fetched on first use, so all else can be refused before that."""

    name: str  # hub id, or absolute folder
    revision: str | None  # hub commit
    folder: Path
    described: Description
    base: Path | None = None  # a 16-bit GGUF file of the model, whose layout and metadata ours are to have
    rewrite: Rewrite | None = field(default=None, init=False)  # what makes its weights from the original's
    _hashes: dict[str, str] = field(default_factory=dict, init=False)  # of the tensors that `scan` has read

    @property
    def original(self) -> "Source":
        """Itself, unless it is a rewrite of another."""
        return self

    @property
    def config(self) -> Any:
        """The text model's PreTrainedConfig, whose fields depend on the family."""
        return self.described.config

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the text model's parameters and saved buffers. The embedding is first, and stands for a tied head."""
        return self.described.shapes

    @property
    def table(self) -> str:
        """The embedding's name."""
        return next(iter(self.shapes))

    def shape(self, name: str) -> tuple[int, ...]:
        """A tied head has the embedding's."""
        return self.shapes[self._stored_as(name)]

    @property
    def transposed(self) -> frozenset[str]:
        """The matrices that transformers holds as [..., in, out]."""
        return self.described.transposed

    @cached_property
    def mtp(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors for multi-token prediction, which transformers never runs. `tensor` reads them."""
        weights = self._weights if mtp_layers(self.config) else {}
        return {name: weight.shape for name, weight in weights.items() if name not in self.shapes}

    @property
    def parameters(self) -> int:
        return self.run_parameters + sum(map(math.prod, self.mtp.values()))

    @property
    def run_parameters(self) -> int:
        """Without those for multi-token prediction, which a native file leaves out."""
        return sum(map(math.prod, self.original.shapes.values()))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return load_tokenizer(self._tokenizer_files(), self.config, self.name)

    @cached_property
    def token_rows(self) -> int:
        """Of the tables, up to the last token. Any after it are padding. The tokens may leave gaps."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """Every token that ends generation, the tokenizer's own first."""
        files = map(self._json, reversed(SETTINGS))
        named = [self.tokenizer.eos_token_id, *(file.get("eos_token_id") for file in files), self.config.eos_token_id]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        return tuple(dict.fromkeys(i for i in ids if isinstance(i, int) and 0 <= i < self.config.vocab_size))

    @cached_property
    def card(self) -> dict[str, Any]:
        """The fields at the top of README.md, such as the licence."""
        path = self.folder / CARD
        text = read_text(path, MAX_TEXT_BYTES) if path.is_file() else ""
        header = re.match(r"---[ \t]*\n(.*?\n)---", text.lstrip(), re.DOTALL)
        try:
            fields = yaml.safe_load(header[1]) if header else None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"The block at the top of {path} is not valid YAML. Correct or remove it.") from error
        return fields if isinstance(fields, dict) else {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, config and tokenizer, wherever they are kept and however they are sharded."""

        def tensor_hash(name: str) -> str:
            if name in self._hashes:
                return self._hashes[name]
            digest = hashlib.sha256()
            for part in self._weights[name].parts:
                for chunk in part.chunks():
                    digest.update(chunk)
            return digest.hexdigest()

        self.check_finite()
        own = {name: content for name, content in self.files().items() if (self.folder / name).is_file()}
        parts = {name: hashlib.sha256(content).hexdigest() for name, content in own.items()}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            parts.update(zip(self._weights, pool.map(tensor_hash, self._weights), strict=True))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def check_finite(self) -> None:
        """Read each tensor that `scan` has not, so that NaN in the last layer is refused before work on the first."""

        def read(name: str) -> None:
            shape = self._weights[name].shape
            deque(self.scan(name, row_blocks(shape) if shape else [slice(None)]), 0)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            deque(pool.map(read, [name for name in self._weights if name not in self._hashes]), 0)

    def files(self) -> dict[str, bytes]:
        """The config, generation config and tokenizer, by file name."""
        return dict(self._contents(SETTINGS)) | self._tokenizer_files()

    @property
    def generation_settings(self) -> dict[str, Any]:
        return self._json("generation_config.json")

    def generation_config(self) -> transformers.GenerationConfig | None:
        if not (fields := self.generation_settings):
            return None
        try:
            with quiet():
                return transformers.GenerationConfig.from_dict(fields)
        except Exception as error:  # a bad value surfaces as whatever error it causes inside transformers
            raise InputError(f"The generation config of {self.name} is not valid ({brief(error)}).") from error

    def dtype(self, name: str) -> torch.dtype:
        """What `tensor` gives: the stored type, or bfloat16 for FP8 and MXFP4."""
        return self._weight(name).dtype

    def tensor(self, name: str, rows: Rows = None) -> torch.Tensor:
        """One tensor as transformers holds it, or only these `rows` of its first axis. A tied head is the embedding."""
        tensor = self._weight(name).read(rows)
        if tensor.numel() and not is_finite(tensor):
            raise InputError(f"{name} in {self.name} holds NaN or infinity. Download or save the model again.")
        return tensor

    def scan(self, name: str, blocks: Sequence[slice]) -> Iterator[torch.Tensor]:
        """`blocks` that cover a tensor in order. They are hashed on the way, which spares `fingerprint` a reading."""
        weight, digest = self._weight(name), hashlib.sha256()
        for rows in blocks:
            digest.update((tensor := self.tensor(name, rows)).reshape(-1).view(torch.uint8).numpy().data)
            if rows is blocks[-1] and all(part.dtype == weight.dtype for part in weight.parts):  # the stored bytes
                self._hashes[name] = digest.hexdigest()
            yield tensor

    def load(self, dtype: torch.dtype, weights: dict[str, torch.Tensor] | None = None) -> PreTrainedModel:
        """The whole model, ready for inference, with `weights` in place of its own if they are given."""
        weights = weights or {name: self.tensor(name).to(dtype) for name in self.shapes}
        with quiet():  # by default, transformers would fetch kernels from the hub and run them
            model = model_class(self.config).from_pretrained(
                None, config=copy.deepcopy(self.config), state_dict=weights, dtype=dtype, use_kernels=False
            )
        return model.eval().requires_grad_(False)

    def _weight(self, name: str) -> Weight:
        return self._weights[self._stored_as(name)]

    def _stored_as(self, name: str) -> str:
        return name if name in self.shapes or name != HEAD else self.table

    @cached_property
    def _weights(self) -> dict[str, Weight]:
        """Where each tensor is, once the checkpoint has been checked against the config."""
        return match_weights(weight_files(self.folder, self.name, self.revision), self.described, self.name)

    def _tokenizer_files(self) -> dict[str, bytes]:
        """A chat template that only the processor has is given as the tokenizer's own."""
        folder = self.folder
        files = dict(self._contents(TOKENIZER if (folder / "tokenizer.json").is_file() else TOKENIZER + OLD_VOCABULARY))
        template = self._json(PROCESSOR_TEMPLATE).get("chat_template")
        if isinstance(template, str) and not self._json("tokenizer_config.json").get("chat_template"):
            files.setdefault("chat_template.jinja", template.encode(errors="replace"))
        return files

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def _contents(self, patterns: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        for pattern in patterns:
            for path in sorted(self.folder.glob(pattern)):
                content = path.read_bytes() if path.suffix == ".model" else read_text(path, MAX_TEXT_BYTES).encode()
                yield path.relative_to(self.folder).as_posix(), content


def open_source(model: str | os.PathLike[str], revision: str | None = None, base: Path | None = None) -> Source:
    """`model` is a local folder, or else a hub id."""
    given = os.fspath(model)
    local = os.path.expanduser(given)  # noqa: PTH111 (pathlib reads "" as ".", and raises on names that are too long)
    if os.path.isdir(local):  # noqa: PTH112
        folder = Path(local).resolve()
        name, commit = str(folder), None
    elif os.path.exists(local):  # noqa: PTH110
        raise InputError(f"{given} is a file. Give the folder that holds config.json and the safetensors weights.")
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
        folder = fetch_all_but_weights(given, revision)
        name, commit = given, folder.name
    else:
        raise InputError(f"There is no folder {given!r}. Give a model's folder, or a hub id such as owner/name.")
    source = Source(name, commit, folder, describe(folder, name), base)
    if source.described.own_code:
        warn(f"{name} comes with its own code, which is not run: transformers' {source.config.model_type} is used.")
    if towers := source.described.towers:
        warn(f"Taking the text model of {name}, and leaving out its {' and '.join(towers)} weights.")
    if commit is None:
        _ = source._weights  # nothing to download, so check the weights now
    return source


def without_weights(folder: Path, name: str) -> Source:
    """The model that a folder of `Source.files` describes. Its weights must be given to `load`."""
    source = Source(name, None, folder, describe(folder, name))
    source.mtp = {}
    return source
