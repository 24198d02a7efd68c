"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from ..errors import InputError
from ..progress import warn
from .loading import brief, incomplete, read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = ("config.json", "generation_config.json")
CARD = "README.md"
PROCESSOR_TEMPLATE = "chat_template.json"  # where some multimodal models keep their only chat template
OLD_VOCABULARY = ("tokenizer.model", "vocab.json", "merges.txt")  # read only where there is no tokenizer.json
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def fetch_all_but_weights(model: str, revision: str | None) -> Path:
    needed, optional = [*SETTINGS, *TOKENIZER, INDEX], [*OLD_VOCABULARY, PROCESSOR_TEMPLATE, CARD]
    with from_hub(model), disable_progress_bars():
        try:
            folder = hub.snapshot_download(model, revision=revision, allow_patterns=needed + optional)
        except hub_errors.IncompleteSnapshotError:  # offline, with what transformers cached, which is not all of them
            folder = hub.snapshot_download(model, revision=revision, allow_patterns=needed, local_files_only=True)
            if not Path(folder, CARD).is_file():
                warn(f"The hub cannot be reached and the card of {model} is not cached, so its licence is left out.")
    return Path(folder)


def weight_files(folder: Path, model: str, revision: str | None) -> list[Path]:
    """The safetensors files. Those of a hub model, which has a `revision`, are fetched if they are not cached."""
    names = [WEIGHTS]
    if (index := folder / INDEX).is_file() and not (folder / WEIGHTS).is_file():
        shards = read_json(index).get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names or not all(re.fullmatch(r"[^/\\:]+\.safetensors", name) for name in names):
            raise InputError(f"{index} must list safetensors files in its own folder. Download the model again.")
    for name in names:
        if revision and not (folder / name).is_file():
            with from_hub(model):
                hub.hf_hub_download(model, name, revision=revision)
        if not (folder / name).is_file():
            raise _no_weights(model) if name == WEIGHTS else incomplete(model, name)
    return [folder / name for name in names]


def bytes_to_fetch(folder: Path) -> int:
    """Of a sharded model's weights, going by its index. A single file is small, and its size is not known yet."""
    match read_json(folder / INDEX) if (folder / INDEX).is_file() else None:
        case {"metadata": {"total_size": int(total)}}:
            return max(0, total - sum(path.stat().st_size for path in folder.glob("*.safetensors")))
    return 0


def _no_weights(model: str) -> InputError:
    return InputError(
        f"{model} has no {WEIGHTS}. Pickled weights (.bin, .pt) can run code and are never read: "
        "if you trust them, load the model in transformers and call save_pretrained."
    )


@contextmanager
def from_hub(model: str, local: str = "folder") -> Iterator[None]:
    """`local` is what else the name could have been."""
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
            f"{model} is neither a {local} nor on the Hugging Face hub. Check the name; if it is private, {login}."
        ) from error
    except Exception as error:  # the hub passes on the errors of its HTTP and storage libraries
        if hub.is_offline_mode():
            raise InputError(
                f"{model} is not a {local}, is not cached in full, and cannot be downloaded: HF_HUB_OFFLINE is set. "
                f"Unset it, or give the {local} of a copy."
            ) from error
        answers = [getattr(each, "response", None) for each in (error, error.__cause__)]
        if any(answer is not None and answer.status_code in (401, 403) for answer in answers):
            raise InputError(
                f"The hub refuses access to {model}. If it is gated, accept its terms and {login}, "
                "with a token that may read gated models."
            ) from error
        raise InputError(
            f"{model} is not a {local}, is not cached, and cannot be downloaded ({brief(error)}). "
            f"Check the name, the connection and the free disk space, or give the {local} of a copy."
        ) from error
