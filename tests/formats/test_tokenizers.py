"""llama.cpp tokenizes our file as transformers does."""

import io
import json
import random
import re
import shutil
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support import oracle
from support.families import TOKENIZERS, save_config, save_gemma_tokenizer
from support.tiny import CHAT_TEMPLATE, SPECIAL, TEXT, byte_level_tokenizer, edit_json, save_tokenizer, save_weights
from tokenizers import Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split, Whitespace
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from lookatmyquant.errors import InputError
from lookatmyquant.formats.contents import gguf_contents
from lookatmyquant.formats.header import read_header
from lookatmyquant.formats.pretokenizers import PRETOKENIZERS
from lookatmyquant.formats.write import convert
from lookatmyquant.model.source import Source, open_source, without_weights

# As they stand in the models' tokenizer.json files.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"]
BYTES, WORDS = ByteLevel(add_prefix_space=False, use_regex=False), ByteLevel(add_prefix_space=False)


def split(pattern: str) -> Split:
    return Split(Regex(pattern), "isolated")


# name: (steps, ignore_merges)
PIPELINES = {
    "gpt-2": ([WORDS], False),
    "smollm": ([Digits(individual_digits=True), WORDS], False),
    "llama-bpe": ([split(LLAMA3), BYTES], True),
    "dbrx": ([Split(Regex(LLAMA3), "removed", invert=True), BYTES], False),
    "qwen2": ([split(QWEN2), BYTES], False),
    "qwen35": ([split(QWEN35), BYTES], False),
    "tekken": ([split(TEKKEN), BYTES], True),
    "gpt-4o": ([split(GPT4O), BYTES], False),
    "deepseek-coder": ([*map(split, CODER), Digits(individual_digits=True), BYTES], False),
}


def shuffled(seed: int) -> str:
    """Short runs of the text in a random order, so that every kind of character meets every other."""
    generator = random.Random(seed)
    starts = [generator.randrange(len(TEXT)) for _ in range(1500)]
    return "".join(TEXT[start : start + generator.randint(1, 6)] for start in starts)


CHAT = "<|im_start|>user\nHi  12<|im_end|>\n <|im_start|> <|im_end|><|im_end|>x<|im_en"
TEXTS = [TEXT, CHAT, shuffled(0), "  leading and trailing  ", "\n"]


def without_marks_or_foreign_capitals(text: str) -> str:
    """llama.cpp only approximates the patterns that split by letter case: it knows the case of ASCII alone."""
    kept = (c for c in text if not unicodedata.category(c).startswith("M") and (c.isascii() or not c.isupper()))
    return re.sub(r"(?<=[^\x00-\x7f])[A-Z]+", "", "".join(kept))


def sensitive_tokenizer(name: str) -> Tokenizer:
    """Its merges were learnt across word boundaries, so any wrong split changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES
    alphabet = ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=3000, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT, TEXT, shuffled(0)], trainer)
    steps, ignore_merges = PIPELINES[name]
    fields = json.loads(tokenizer.to_str())
    fields["model"]["ignore_merges"] = ignore_merges
    vocabulary = fields["model"]["vocab"]
    vocabulary.setdefault("Ġlighthouse", len(vocabulary))  # no merge makes it
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    tokenizer.pre_tokenizer = Sequence(steps)
    return tokenizer


def converted(folder: Path, rows: int = 3072) -> tuple[Source, Path]:
    """Give the tokenizer in `folder` the smallest weights, and write its file."""
    save_weights(folder, vocab_size=rows, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    source, path = open_source(folder), folder / "model.gguf"
    convert(source, path)
    return source, path


def assert_agree(llama_cpp, source: Source, path: Path, texts: list[str]) -> None:
    for text in texts:
        pieces = source.tokenizer.convert_ids_to_tokens
        assert pieces(oracle.tokens(llama_cpp, path, text)) == pieces(source.tokenizer.encode(text))


@pytest.mark.parametrize("name", PRETOKENIZERS)
def test_each_pretokenizer(name, llama_cpp, tmp_path):
    save_tokenizer(tmp_path, sensitive_tokenizer(name))
    source, path = converted(tmp_path)
    assert read_header(path).metadata["tokenizer.ggml.pre"] == name
    texts = [without_marks_or_foreign_capitals(text) for text in TEXTS] if name in ("tekken", "gpt-4o") else TEXTS
    assert_agree(llama_cpp, source, path, texts)


def test_the_text_tells_every_pretokenizer_from_the_others():
    assert len({tuple(sensitive_tokenizer(name).encode(TEXT).ids) for name in PIPELINES}) == len(PIPELINES)


def test_the_real_smollm2_tokenizer(llama_cpp, tmp_path):
    real = open_source("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(real / name, tmp_path / name)
    source, path = converted(tmp_path, rows=49152)
    assert source.tokenizer.encode(TEXT) == Tokenizer.from_file(str(real / "tokenizer.json")).encode(TEXT).ids
    assert_agree(llama_cpp, source, path, TEXTS)


def vocabulary_only(folder: Path, family: str, rows: int) -> tuple[Source, Path]:
    save_config(folder, family, vocab_size=rows)
    source = without_weights(folder, family)
    return source, oracle.write_file(folder / "model.gguf", gguf_contents(source).metadata, {})


def test_the_real_gpt2_tokenizer(llama_cpp, tmp_path):
    real = open_source("openai-community/gpt2").folder
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real / name, tmp_path / name)
    assert_agree(llama_cpp, *vocabulary_only(tmp_path, "gpt2", 50257), TEXTS[:3])


@pytest.mark.parametrize(("family", "name"), [("qwen3", "qwen2"), ("qwen3_5", "qwen35")])
def test_qwen(family, name, llama_cpp, tmp_path):
    TOKENIZERS[name](tmp_path)
    source, path = vocabulary_only(tmp_path, family, 512)
    assert read_header(path).metadata["tokenizer.ggml.pre"] == name
    assert_agree(llama_cpp, source, path, [f"<|vision_start|><|vision_end|><think>\n\n</think>{CHAT}{TEXT}"])


@pytest.mark.parametrize("version", [3, 4])
def test_gemma(version, llama_cpp, tmp_path):
    save_gemma_tokenizer(tmp_path, version, 1500, TEXT)
    source, path = vocabulary_only(tmp_path, f"gemma{version}", 1500)
    chat = source.tokenizer.apply_chat_template([{"role": "user", "content": " Hi <table>"}], tokenize=False)
    images = "<start_of_image> <end_of_image><image_soft_token><|image><image|><|channel>"
    assert_agree(llama_cpp, source, path, [*TEXTS, chat + images, "a" + "\n" * 8 + " " * 8 + "ꙮ 🜂\x07"])
    metadata = read_header(path).metadata
    types = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True))
    assert metadata["tokenizer.ggml.model"] == {3: "llama", 4: "gemma4"}[version]
    assert (types["<bos>"], types["<table>" if version == 3 else "<|channel>"]) == (3, 4)  # control, user-defined


def test_vocab_and_merges_without_tokenizer_json(llama_cpp, tmp_path):
    byte_level_tokenizer().model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}', encoding="utf-8")
    assert_agree(llama_cpp, *converted(tmp_path), [TEXT + "<|endoftext|>"])


def save_sentencepiece(folder: Path, **settings) -> sentencepiece.SentencePieceProcessor:
    """tokenizer.model alone, trained with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split("\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **settings,
    )
    proto = ModelProto.FromString(model.getvalue())
    for piece in proto.pieces:  # as in Llama 2, runs of spaces merge last although their ids come early
        if set(piece.piece) == {"▁"}:
            piece.score -= 1e6
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    fields = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields), encoding="utf-8")
    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())


PLAIN = [TEXT, "x" + shuffled(1), "unseen Ǆ ꙮ 🜂\x07", "\n"]


def test_sentencepiece_from_tokenizer_model(llama_cpp, tmp_path):
    original = save_sentencepiece(tmp_path)
    source, path = converted(tmp_path)
    assert_agree(llama_cpp, source, path, [*PLAIN, "one</s><s>two"])
    for text in [*PLAIN, "  leading"]:
        assert oracle.tokens(llama_cpp, path, text) == original.encode(text, add_bos=True)


def test_sentencepiece_with_user_defined_pieces_and_no_prefix(llama_cpp, tmp_path):
    original = save_sentencepiece(tmp_path, user_defined_symbols=["[REF]", "<|ab|>"], add_dummy_prefix=False)
    text = "see[REF] and <|ab|>" + TEXT
    assert oracle.tokens(llama_cpp, converted(tmp_path)[1], text) == original.encode(text, add_bos=True)


@pytest.mark.parametrize("style", ["normalizer", "metaspace", "no prefix"])
def test_sentencepiece_from_tokenizer_json_alone(style, llama_cpp, tmp_path):
    save_sentencepiece(tmp_path / "original")
    tokenizer = converted(tmp_path / "original")[0].tokenizer.backend_tokenizer
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.normalizer, tokenizer.pre_tokenizer, texts = {
        "normalizer": (marks, None, [*PLAIN, "  leading", "one</s> <s>two"]),
        "metaspace": (None, Metaspace(prepend_scheme="first", split=False), PLAIN),
        "no prefix": (None, Metaspace(prepend_scheme="never", split=False), [*PLAIN, " a", "one</s> <s>two"]),
    }[style]
    save_tokenizer(tmp_path / "json", tokenizer, bos_token="<s>", eos_token="</s>")
    assert_agree(llama_cpp, *converted(tmp_path / "json"), texts)


@pytest.mark.parametrize("template", ["$A", "<|im_start|> $A", "<|im_start|> $A <|endoftext|>"])
def test_added_tokens_and_those_around_the_text(template, llama_cpp, tmp_path):
    tokenizer = sensitive_tokenizer("llama-bpe")  # for which llama.cpp adds a first token unless told not to
    tokenizer.add_tokens(["<think>", "ü ber"])
    specials = [("<|endoftext|>", 0), ("<|im_start|>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=specials)
    save_tokenizer(tmp_path, tokenizer)
    assert_agree(llama_cpp, *converted(tmp_path), ["a<think> b ü ber" + CHAT])


def test_llama_cpp_stops_at_every_stop_token(llama_cpp, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<halt>", "<over>"])
    save_tokenizer(tmp_path, tokenizer)
    _, path = converted(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[512, 513])
    convert(open_source(tmp_path), path)
    log = llama_cpp("llama-tokenize", "-m", path, "-p", "a")
    for token in ("2 '<|im_end|>'", "512 '<halt>'", "513 '<over>'"):
        assert f"EOG token = {token}" in " ".join(log.split())


def test_chat_templates(tmp_path):
    def templates() -> dict:
        metadata = read_header(converted(tmp_path)[1]).metadata
        return {key.removeprefix("tokenizer."): value for key, value in metadata.items() if "chat_template" in key}

    save_tokenizer(tmp_path, byte_level_tokenizer(), chat_template=None)
    assert templates() == {}
    save_tokenizer(tmp_path, byte_level_tokenizer())
    assert templates() == {"chat_template": CHAT_TEMPLATE}
    named = [{"name": "tool use", "template": "T"}, {"name": "default", "template": "D"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert templates() == {"chat_template": "D", "chat_template.tool_use": "T", "chat_templates": ["tool_use"]}
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\nJ".encode())
    assert templates() == {"chat_template": "é\nJ"}
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_bytes(b"R")
    assert templates() == {"chat_template": "é\nJ", "chat_template.rag": "R", "chat_templates": ["rag"]}


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("pre_tokenizer", Sequence([split(LLAMA3.replace("{1,3}", "{1,2}")), BYTES]), "pre-tokenizer is none of"),
        ("pre_tokenizer", Sequence([Split(Regex(LLAMA3), "contiguous"), BYTES]), "pre-tokenizer is none of"),
        ("pre_tokenizer", Sequence([Digits(individual_digits=False), WORDS]), "pre-tokenizer is none of"),
        ("pre_tokenizer", ByteLevel(add_prefix_space=True), "adds a space"),
        ("pre_tokenizer", Whitespace(), "single bytes"),
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("model", models.WordPiece({"[UNK]": 3}), "WordPiece"),
    ],
)
def test_an_unknown_tokenizer_is_refused(part, value, cause, tmp_path):
    tokenizer = byte_level_tokenizer()
    setattr(tokenizer, part, value)
    save_tokenizer(tmp_path, tokenizer)
    with pytest.raises(InputError, match=cause):
        converted(tmp_path)
    assert not (tmp_path / "model.gguf").exists()
