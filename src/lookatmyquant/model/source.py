"""A checkpoint in a folder or on the Hugging Face hub, read without running its code or unpickling anything."""

import copy
import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers
import yaml
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from ..codes.bounds import is_finite
from ..errors import InputError
from ..files import read_text
from ..progress import say

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = ("config.json", "generation_config.json")
CARD = "README.md"
OLD_VOCABULARY = ("tokenizer.model", "vocab.json", "merges.txt")  # read only where there is no tokenizer.json
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
HEAD = "lm_head.weight"
BUFFERS = (".inv_freq", ".attn.bias", ".attn.masked_bias")  # saved by old versions of transformers, and never read

MAX_TEXT_BYTES = 256 * 2**20  # the largest real tokenizer.json is about 35 MB
LIMITS = {"num_hidden_layers": 1024, "vocab_size": 2**22}


@dataclass(eq=False)
class Source:
    """The original model. A hub model's weights are fetched on first use, so all else can be refused before that."""

    name: str  # hub id, or absolute folder
    revision: str | None  # hub commit
    folder: Path
    config: Any  # a PreTrainedConfig, whose fields depend on the family
    shapes: dict[str, tuple[int, ...]]  # by parameter name; a tied head appears only as the embedding

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        if not any((self.folder / name).is_file() for name in ("tokenizer.json", *OLD_VOCABULARY)):
            raise InputError(f"{self.name} has no tokenizer. Add its tokenizer.json or tokenizer.model.")
        with tempfile.TemporaryDirectory() as scratch:
            # A clean copy, because transformers cannot read a file that starts with a byte-order mark.
            for name, content in self._contents(self._tokenizer_files):
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_bytes(content)
            tokenizer = _load_tokenizer(Path(scratch), self)
        if (needed := max(tokenizer.get_vocab().values(), default=0) + 1) > self.config.vocab_size:
            raise InputError(
                f"The tokenizer of {self.name} has {needed} tokens but the model has only {self.config.vocab_size}. "
                "Use the tokenizer that the model was trained with, or resize its embedding."
            )
        return tokenizer

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """Every token that ends generation, the tokenizer's own first."""
        path = self.folder / "generation_config.json"
        generation = _read_json(path) if path.is_file() else {}
        named = [self.tokenizer.eos_token_id, generation.get("eos_token_id"), self.config.eos_token_id]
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
            return hashlib.sha256(self._stored[name].read().flatten().view(torch.uint8).numpy().data).hexdigest()

        parts = {name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            parts.update(zip(self._stored, pool.map(tensor_hash, self._stored), strict=True))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def files(self) -> dict[str, bytes]:
        """The config, generation config and tokenizer, by file name."""
        return dict(self._contents(SETTINGS + self._tokenizer_files))

    def generation_config(self) -> transformers.GenerationConfig | None:
        if not (path := self.folder / "generation_config.json").is_file():
            return None
        fields = _read_json(path)
        try:
            with _quiet():
                return transformers.GenerationConfig.from_dict(fields)
        except Exception as error:  # a bad value surfaces as whatever error it causes inside transformers
            raise InputError(f"The generation config of {self.name} is not valid ({_brief(error)}).") from error

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._stored[name].dtype]

    def tensor(self, name: str, rows: slice | torch.Tensor | None = None) -> torch.Tensor:
        """One parameter in its stored type, or only these `rows` of its first axis. A tied head is the embedding."""
        tensor = self._stored[name if name in self.shapes or name != HEAD else next(iter(self.shapes))].read(rows)
        if not is_finite(tensor):
            raise InputError(f"{name} in {self.name} holds NaN or infinity. Download or save the model again.")
        return tensor

    def load(self, dtype: torch.dtype, weights: dict[str, torch.Tensor] | None = None) -> PreTrainedModel:
        """The whole model, ready for inference, with `weights` in place of its own if they are given."""
        weights = weights or {name: self.tensor(name).to(dtype) for name in self.shapes}
        with _quiet():
            model = _model_class(self.config).from_pretrained(
                None, config=copy.deepcopy(self.config), state_dict=weights, dtype=dtype
            )
        return model.eval().requires_grad_(False)

    @cached_property
    def _stored(self) -> "dict[str, _Stored]":
        """Where each parameter is, once the checkpoint has been checked against the config."""
        found = {key: entry for path in _weight_files(self) for key, entry in _list_tensors(path).items()}
        return _match_parameters(found, self)

    @property
    def _tokenizer_files(self) -> tuple[str, ...]:
        return TOKENIZER if (self.folder / "tokenizer.json").is_file() else TOKENIZER + OLD_VOCABULARY

    def _contents(self, patterns: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
        for pattern in patterns:
            for path in sorted(self.folder.glob(pattern)):
                content = path.read_bytes() if path.suffix == ".model" else read_text(path, MAX_TEXT_BYTES).encode()
                yield path.relative_to(self.folder).as_posix(), content


def open_source(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """`model` is a local folder, or else a hub id."""
    given = os.fspath(model)
    local = os.path.expanduser(given)  # noqa: PTH111 (pathlib reads "" as ".", and raises on names that are too long)
    if os.path.isdir(local):  # noqa: PTH112
        folder = Path(local).resolve()
        name, commit = str(folder), None
    elif os.path.exists(local):  # noqa: PTH110
        raise InputError(f"{given} is a file. Give the folder that holds config.json and the safetensors weights.")
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
        folder = _fetch_all_but_weights(given, revision)
        name, commit = given, folder.name
    else:
        raise InputError(f"There is no folder {given!r}. Give a model's folder, or a hub id such as owner/name.")
    source = Source(name, commit, folder, *_read_config(folder, name))
    if commit is None:
        _ = source._stored  # nothing to download, so check the weights now
    return source


def without_weights(folder: Path, name: str) -> Source:
    """The model that a folder of `Source.files` describes. Its weights must be given to `load`."""
    return Source(name, None, folder, *_read_config(folder, name))


def _fetch_all_but_weights(model: str, revision: str | None) -> Path:
    needed = [*SETTINGS, *TOKENIZER, INDEX]
    with _from_hub(model), disable_progress_bars():
        try:
            folder = hub.snapshot_download(model, revision=revision, allow_patterns=[*needed, *OLD_VOCABULARY, CARD])
        except hub_errors.IncompleteSnapshotError:  # offline, with what transformers cached, which is not all of them
            folder = hub.snapshot_download(model, revision=revision, allow_patterns=needed, local_files_only=True)
            if not Path(folder, CARD).is_file():
                say(f"The hub cannot be reached and the card of {model} is not cached, so its licence is left out.")
    return Path(folder)


def _read_config(folder: Path, name: str) -> tuple[PreTrainedConfig, dict[str, tuple[int, ...]]]:
    """The config, and the shapes of the parameters that it describes."""
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give a whole transformers model, not an adapter or a GGUF.")
    fields = _read_json(folder / "config.json", _without_kernels)
    kind = str(fields.get("model_type"))
    if fields.get("quantization_config") or fields.get("quantization"):
        raise InputError(f"{name} is already quantized. Give the 16-bit model that it was made from.")
    if fields.get("auto_map"):
        raise InputError(
            f"{name} comes with its own code, which is never run here. If transformers' built-in {kind!r} model "
            "does the same, remove auto_map from config.json in a local copy."
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(f"{name} has the model type {kind!r}, which transformers does not know. Use another model.")
    if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is a {kind} model, not one that generates text. Use a causal language model.")
    try:
        with _quiet():
            for field, limit in LIMITS.items():
                if not 0 < fields.get(field, 1) <= limit:
                    raise ValueError(f"{field} must be from 1 to {limit}")
            config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
            model = skeleton(config)
    except Exception as error:  # a bad value surfaces as whatever error it causes inside transformers
        raise InputError(f"The config.json of {name} is not valid ({_brief(error)}). Correct it.") from error
    return config, {key: tuple(parameter.shape) for key, parameter in model.named_parameters()}


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with no weights: its tensors are on the meta device."""
    with _quiet(), torch.device("meta"):
        return _model_class(config)(copy.deepcopy(config))


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """A config can name an attention kernel, which transformers would fetch from the hub and run."""
    return {key: value for key, value in fields.items() if "_implementation" not in key}


def _model_class(config: PreTrainedConfig) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _load_tokenizer(folder: Path, source: Source) -> PreTrainedTokenizerFast:
    # AutoTokenizer rebuilds the pipeline from the class that the config names, and so loses parts of the files
    # (SmolLM2's splitting of digits, the order of Llama 2's merges). The generic class runs them as they were trained.
    try:
        with _quiet():
            if (folder / "tokenizer.json").is_file() or (folder / "tokenizer.model").is_file():
                return PreTrainedTokenizerFast.from_pretrained(folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=source.config, trust_remote_code=False
            )
            if not isinstance(tokenizer, PreTrainedTokenizerFast):
                raise TypeError(f"{type(tokenizer).__name__} is not supported without a tokenizer.json")
            return tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"Cannot load the tokenizer of {source.name} ({_brief(error)}). Restore its files.") from error


@dataclass(frozen=True)
class _Stored:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: slice | torch.Tensor | None = None) -> torch.Tensor:
        with _safetensors(self.path) as file:
            return file.get_tensor(self.key)[slice(None) if rows is None else rows]


def _weight_files(source: Source) -> list[Path]:
    names = [WEIGHTS]
    if (index := source.folder / INDEX).is_file() and not (source.folder / WEIGHTS).is_file():
        shards = _read_json(index).get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names or not all(re.fullmatch(r"[^/\\:]+\.safetensors", name) for name in names):
            raise InputError(f"{index} must list safetensors files in its own folder. Download the model again.")
    for name in names:
        if source.revision and not (source.folder / name).is_file():
            with _from_hub(source.name):
                hub.hf_hub_download(source.name, name, revision=source.revision)
        if not (source.folder / name).is_file():
            raise _no_weights(source.name) if name == WEIGHTS else _incomplete(source.name, name)
    return [source.folder / name for name in names]


def _list_tensors(path: Path) -> dict[str, _Stored]:
    with _safetensors(path) as file:
        views = {key: file.get_slice(key) for key in file.keys() if not key.endswith(BUFFERS)}  # noqa: SIM118
        return {key: _Stored(path, key, view.get_dtype(), tuple(view.get_shape())) for key, view in views.items()}


def _match_parameters(found: dict[str, _Stored], source: Source) -> dict[str, _Stored]:
    for key, entry in found.items():
        if entry.dtype not in DTYPES:
            raise InputError(f"{key} in {source.name} is stored as {entry.dtype}. Give a 16-bit or 32-bit model.")
    prefix = _model_class(source.config).base_model_prefix + "."  # absent if the model was saved without its head
    found = {prefix + key if prefix + key in source.shapes else key: entry for key, entry in found.items()}
    if HEAD in found and HEAD not in source.shapes:  # a tied table may be stored under either name, or under both
        embedding, head = next(iter(source.shapes)), found.pop(HEAD)
        if not torch.equal(found.setdefault(embedding, head).read(), head.read()):
            raise InputError(
                f"{source.name} says that its head is tied to its embedding, but the two differ. "
                "Set tie_word_embeddings to false in config.json."
            )
    advice = "Use the config.json that was saved with these weights."
    for name, shape in source.shapes.items():
        if name not in found:
            raise _incomplete(source.name, name)
        if found[name].shape != shape:
            raise InputError(f"{name} in {source.name} has shape {found[name].shape}, not {shape}. {advice}")
    if extra := found.keys() - source.shapes.keys():
        raise InputError(f"{source.name} holds {min(extra)}, which its config has no place for. {advice}")
    return found


def _incomplete(model: str, part: str) -> InputError:
    return InputError(f"{model} is incomplete: {part} is missing. Download or save the model again.")


def _no_weights(model: str) -> InputError:
    return InputError(
        f"{model} has no {WEIGHTS}. Pickled weights (.bin, .pt) can run code and are never read: "
        "if you trust them, load the model in transformers and call save_pretrained."
    )


def _read_json(path: Path, clean: Callable[[dict[str, Any]], Any] | None = None) -> dict[str, Any]:
    text = read_text(path, MAX_TEXT_BYTES)
    try:
        fields = json.loads(text, object_hook=clean)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({_brief(error)}). Correct it or download it again.") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object. Correct it or download it again.")
    return fields


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextmanager
def _safetensors(path: Path) -> Iterator[Any]:
    try:
        # Not mapped: each mapping reserves the whole file's size, which Windows charges for as if it were memory.
        with safe_open(path, framework="pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cut short ({_brief(error)}). Download it again.") from error


@contextmanager
def _from_hub(model: str) -> Iterator[None]:
    login = "log in with `hf auth login`"
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise InputError(f"{model} is gated. Accept its terms on the Hugging Face hub, then {login}.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"{model} has no such revision. Give a branch, tag or commit that it has.") from error
    except hub_errors.RemoteEntryNotFoundError as error:
        raise _no_weights(model) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise InputError(
            f"{model} is neither a folder nor on the Hugging Face hub. Check the name; if it is private, {login}."
        ) from error
    except Exception as error:  # the hub passes on the errors of its HTTP and storage libraries
        raise InputError(
            f"{model} is not a folder, is not cached, and cannot be downloaded ({_brief(error)}). "
            "Check the name, the connection and the free disk space."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
