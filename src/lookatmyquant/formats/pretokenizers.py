"""llama.cpp's name for the way a byte-level tokenizer splits text, found from the steps in tokenizer.json."""

from typing import Any

from ..errors import InputError

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"


def _by_case(suffix: str, digits: str) -> str:
    return rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


# name: (the patterns that split the text, in turn; whether a word that is in the vocabulary skips the merges)
PRETOKENIZERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((_DIGIT, _GPT2), False),
    "llama-bpe": ((_by_word(_THREE_DIGITS),), True),
    "dbrx": ((_by_word(_THREE_DIGITS),), False),
    "qwen2": ((_by_word(_DIGIT),), False),
    "qwen35": ((rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",), False),
    "tekken": ((_by_case("", _DIGIT),), True),
    "gpt-4o": ((_by_case(f"{_SUFFIX}?", _THREE_DIGITS),), False),
    "deepseek-coder": ((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥\u0800-一가-\ud7ff]+", _DIGIT), False),
}


def steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part.get("normalizers", part.get("pretokenizers", [])) for step in steps(inner)]


def identify(tokenizer: dict[str, Any]) -> str:
    """The value of tokenizer.ggml.pre. A wrong one degrades a model silently, so nothing is guessed."""
    # llama.cpp does not normalize. NFC is let through because nearly all text is already in that form.
    if normalizers := [step["type"] for step in steps(tokenizer["normalizer"]) if step["type"] != "NFC"]:
        raise unsupported(f"its normalizer is {normalizers[0]}")
    *splits, byte_level = steps(tokenizer["pre_tokenizer"])
    if byte_level["add_prefix_space"]:
        raise unsupported("it adds a space before the text")
    patterns = (*map(_pattern, splits), *([_GPT2] if byte_level["use_regex"] else []))
    for name, rules in PRETOKENIZERS.items():
        if rules == (patterns, tokenizer["model"]["ignore_merges"]):
            return name
    raise unsupported(f"its pre-tokenizer is none of {', '.join(PRETOKENIZERS)}")


def _pattern(step: dict[str, Any]) -> str | None:
    """The pattern whose matches this step sets apart."""
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] != "Split":
        return None
    pattern = step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    # Keeping only the matches is the same as isolating them, for a pattern that leaves nothing unmatched.
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and pattern.endswith(_SPACES)
    return pattern if step["behavior"] == "Isolated" or keeps_matches else None


def unsupported(reason: str) -> InputError:
    return InputError(
        f"llama.cpp would not split text as this model's tokenizer does: {reason}. "
        "Use a model with a supported byte-level BPE or SentencePiece tokenizer."
    )
