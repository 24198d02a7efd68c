"""A model's tokenizer as GGUF metadata."""

import json
import re
from typing import Any

import numpy as np
from gguf import Keys, TokenType

from ..model.source import Source
from ..progress import warn
from .header import Metadata
from .pretokenizers import identify, steps, unsupported

KEY = Keys.Tokenizer
SPACE = "▁"  # SentencePiece's
BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
LEADING_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}  # as llama.cpp does
AFTER_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
# llama.cpp reads Gemma 4's thoughts and tool calls from the printed text, so these must not be hidden.
PRINTED = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
STOPS = KEY.EOS_ID, KEY.EOT_ID, KEY.EOM_ID  # all that GGUF has room for
NEVER = -1e9  # the score of a token that no merge makes


def tokenizer_metadata(source: Source) -> Metadata:
    tokenizer = json.loads(source.tokenizer.backend_tokenizer.to_str())
    model, splits = tokenizer["model"], steps(tokenizer["pre_tokenizer"])
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise unsupported(f"it is a {model['type']} tokenizer, not plain BPE")
    tokens, types = _tokens(tokenizer, source.config.vocab_size)
    byte_level = splits and splits[-1]["type"] == "ByteLevel"
    metadata: Metadata = {
        **(_byte_level(tokenizer) if byte_level else _sentencepiece(tokenizer, tokens)),
        KEY.LIST: tokens,
        KEY.TOKEN_TYPE: types,
        **_special_tokens(source),
        **_chat_templates(source.tokenizer.chat_template),
    }
    if source.config.model_type == "gemma4_text" and metadata.get(KEY.ADD_PREFIX) is False:
        # llama.cpp runs this one by its merges, and always adds a first token.
        types[[row for row, token in enumerate(tokens) if token in PRINTED]] = TokenType.USER_DEFINED
        metadata |= {KEY.MODEL: "gemma4", KEY.PRE: "gemma4", KEY.MERGES: _merges(tokenizer), KEY.ADD_BOS: True}
    return metadata


def corrections(base: Metadata, source: Source) -> Metadata:
    """What publishers add after a release, where a base lacks it: the chat templates, and stop tokens."""
    templates = _chat_templates(source.tokenizer.chat_template)
    stale = any(isinstance(text, str) and str(base.get(key)).split() != text.split() for key, text in templates.items())
    missing = [token for token in source.stop_tokens if token not in map(base.get, STOPS)]
    return (templates if stale else {}) | dict(zip((key for key in STOPS if key not in base), missing, strict=False))


def say_lost_stops(source: Source, metadata: Metadata) -> None:
    if lost := [token for token in source.stop_tokens if token not in map(metadata.get, STOPS)]:
        names = ", ".join(map(repr, source.tokenizer.convert_ids_to_tokens(lost[:8])))
        warn(f"GGUF has room for three stop tokens, so llama.cpp may not stop at {names}. Give it those as stop words.")


def _tokens(tokenizer: dict[str, Any], rows: int) -> tuple[list[str], np.ndarray]:
    """Each row of the embedding's text and type. Many models have more rows than tokens."""
    model = tokenizer["model"]
    tokens = [f"[PAD{row}]" for row in range(rows)]
    types = np.full(rows, TokenType.UNUSED, np.int32)
    for text, row in model["vocab"].items():
        tokens[row] = text
        types[row] = TokenType.BYTE if model["byte_fallback"] and text in BYTES else TokenType.NORMAL
    whole = {model["vocab"][text] for step in steps(tokenizer["pre_tokenizer"]) for text in _kept_whole(step, model)}
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        if added["special"]:  # llama.cpp leaves these out of what it prints
            types[added["id"]] = TokenType.UNKNOWN if added["content"] == model["unk_token"] else TokenType.CONTROL
        else:
            whole.add(added["id"])
    for row in whole:
        # A user-defined token is printed as it is spelt, which would show SentencePiece's mark in place of a space.
        if types[row] == TokenType.UNUSED or (types[row] == TokenType.NORMAL and SPACE not in tokens[row]):
            types[row] = TokenType.USER_DEFINED
    if len(set(tokens)) < rows:
        raise unsupported("two of its tokens have the same text")
    return tokens, types


def _kept_whole(step: dict[str, Any], model: dict[str, Any]) -> list[str]:
    """The tokens that this step sets apart, if it is how transformers handles SentencePiece's user-defined pieces."""
    if step["type"] != "Split" or step["behavior"] != "Isolated" or not model["byte_fallback"]:
        return []
    choices = re.findall(r"(?:\\.|[^|\\])+", step["pattern"].get("Regex", ""), re.DOTALL)
    texts = [re.sub(r"\\(.)", r"\1", choice, flags=re.DOTALL) for choice in choices]
    return texts if all(text in model["vocab"] for text in texts) else []


def _byte_level(tokenizer: dict[str, Any]) -> Metadata:
    return {KEY.MODEL: "gpt2", KEY.PRE: identify(tokenizer), KEY.MERGES: _merges(tokenizer)}


def _merges(tokenizer: dict[str, Any]) -> list[str]:
    return [" ".join(pair) for pair in tokenizer["model"]["merges"]]


def _sentencepiece(tokenizer: dict[str, Any], tokens: list[str]) -> Metadata:
    model = tokenizer["model"]
    if not (model["byte_fallback"] and model["vocab"].keys() >= BYTES):
        raise unsupported("it has no tokens for single bytes")
    # llama.cpp joins the neighbours whose union scores highest, so a token's score is minus the rank of its merge.
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    scores = np.array([-ranks[token] if token in ranks else NEVER for token in tokens], np.float32)
    return {KEY.MODEL: "llama", KEY.PRE: "default", KEY.SCORES: scores, KEY.ADD_PREFIX: _adds_space(tokenizer)}


def _adds_space(tokenizer: dict[str, Any]) -> bool:
    """Whether SentencePiece puts a space before the text. Besides that, it may only rename spaces."""
    adds = renames = False
    for step in steps(tokenizer["normalizer"]) + steps(tokenizer["pre_tokenizer"]):
        if step == {"type": "Prepend", "prepend": SPACE}:
            adds = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            renames = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]:
            adds, renames = adds or step["prepend_scheme"] != "never", True
        elif step == AFTER_SPACES and renames:
            pass  # Gemma's, which finds no spaces left to split at
        elif step != LEADING_SPACE and not _kept_whole(step, tokenizer["model"]):
            raise unsupported(f"it has a {step['type']} step")
    if not renames:
        raise unsupported("it does not mark spaces as SentencePiece does")
    return adds


def _special_tokens(source: Source) -> Metadata:
    tokenizer = source.tokenizer
    text = tokenizer.backend_tokenizer.encode("a")
    added = [token if mask else None for token, mask in zip(text.ids, text.special_tokens_mask, strict=True)]
    first, last = (added[0], added[-1]) if added else (None, None)
    if any(token is not None for token in added[1:-1]):
        raise unsupported("it adds more than one token before or after the text")
    starts = [first, tokenizer.bos_token_id, source.config.bos_token_id]
    stops = [token for token in dict.fromkeys([last, *source.stop_tokens]) if token is not None]
    ids = {
        KEY.BOS_ID: next((token for token in starts if token is not None), None),
        **dict(zip(STOPS, stops, strict=False)),
        KEY.UNK_ID: tokenizer.unk_token_id,
        KEY.PAD_ID: tokenizer.pad_token_id,
    }
    return {
        **{key: token for key, token in ids.items() if token is not None and 0 <= token < source.config.vocab_size},
        KEY.ADD_BOS: first is not None,
        KEY.ADD_EOS: last is not None,
    }


def _chat_templates(templates: str | dict[str, str] | None) -> Metadata:
    if not isinstance(templates, dict):
        return {KEY.CHAT_TEMPLATE: templates} if templates else {}
    named = {re.sub("[^A-Za-z0-9]", "_", name): templates[name] for name in sorted(templates) if name != "default"}
    return {
        **_chat_templates(templates.get("default")),
        **{KEY.CHAT_TEMPLATE_N.format(name=name): template for name, template in named.items()},
        **({KEY.CHAT_TEMPLATES: list(named)} if named else {}),
    }
