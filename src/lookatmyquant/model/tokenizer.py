"""A checkpoint's tokenizer, run just as it was saved."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ..errors import InputError
from ..files import temporary_folder
from ..progress import warn
from .hub import OLD_VOCABULARY
from .loading import brief, quiet


def load_tokenizer(files: dict[str, bytes], config: Any, model: str) -> PreTrainedTokenizerFast:
    if not files.keys() & {"tokenizer.json", *OLD_VOCABULARY}:
        raise InputError(f"{model} has no tokenizer. Add its tokenizer.json or tokenizer.model.")
    with temporary_folder() as scratch:
        # A clean copy, because transformers cannot read a file that starts with a byte-order mark.
        for name, content in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_bytes(content)
        try:
            with quiet():
                tokenizer = _load(scratch, config)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"Cannot load the tokenizer of {model} ({brief(error)}). Restore its files.") from error
    templates = tokenizer.chat_template or ""
    if not all(isinstance(one, str) for one in (templates.values() if isinstance(templates, dict) else [templates])):
        raise InputError(f"The chat template of {model} is not text. Correct it in tokenizer_config.json.")
    rows = config.vocab_size  # a config's fields are slow to read
    beyond = {text: row for text, row in tokenizer.get_vocab().items() if row >= rows}
    if not beyond:
        return tokenizer
    # Text-only Gemma 3 shares the multimodal models' tokenizer, and has no row for its image token.
    spare = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if beyond.keys() - (spare - {tokenizer.bos_token, tokenizer.eos_token}):
        raise InputError(
            f"The tokenizer of {model} has {max(beyond.values()) + 1} tokens but the model has only "
            f"{config.vocab_size}. Use the tokenizer that the model was trained with, or resize its embedding."
        )
    warn(f"{model} has no embedding for the special token {', '.join(sorted(beyond)[:3])}, so that is read as text.")
    return _without(tokenizer, set(beyond))


def _load(folder: Path, config: Any) -> PreTrainedTokenizerFast:
    # AutoTokenizer rebuilds the pipeline from the class that the config names, and so loses parts of the files
    # (SmolLM2's splitting of digits, the order of Llama 2's merges). The generic class runs them as they were trained.
    if (folder / "tokenizer.json").is_file() or (folder / "tokenizer.model").is_file():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise TypeError(f"{type(tokenizer).__name__} is not supported without a tokenizer.json")
    return tokenizer


def _without(tokenizer: PreTrainedTokenizerFast, texts: set[str]) -> PreTrainedTokenizerFast:
    fields = json.loads(tokenizer.backend_tokenizer.to_str())
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["content"] not in texts]
    fields["model"]["vocab"] = {text: row for text, row in fields["model"]["vocab"].items() if text not in texts}
    roles = {role: text for role, text in tokenizer.special_tokens_map.items() if text not in texts}
    backend = Tokenizer.from_str(json.dumps(fields))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tokenizer.chat_template, **roles)
