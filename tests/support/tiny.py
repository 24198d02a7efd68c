"""Seeded random models with small trained tokenizers, saved as real checkpoints are."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 512
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = """The keeper of the lighthouse counted 1234567 waves, and wasn't sure that he'd counted them all.
I'LL SAY IT'S DONE when they've finished; we're at 3.14159, or 1,000,000 in   2024   (more or less)!!!
def parseHTTPResponse(rawBytes, max_size=4096):
\tif len(rawBytes) >= 100 and not done:  # see docs/api/v2
        return {"status": [200, 404], 'path': "a/b//c"};/

    \n\n  x  =  y**2   12  \r\nnext\r\n\r\n
Le cœur a ses raisons, déjà évoquées. Die Straße führt über fünf Brücken. ¿Dónde está el niño?
Утром смотритель маяка считал волны. Η θάλασσα είναι ήσυχη σήμερα.
灯塔的看守人数着海浪，一共１２３个。灯台守は波を数えました。カタカナも。등대지기는 파도를 세었다.
حارس المنارة يعد الأمواج ١٢٣٤. שומר המגדלור סופר גלים. प्रकाशस्तंभ का रखवाला लहरें गिनता है। ผู้ดูแลนับคลื่น
∑ x² ≤ ½ → 🙂🙂 👩‍🚀 €5 — “quoted”\u00a0and\u3000wide...
"""


def save_tokenizer(folder: Path, tokenizer: Tokenizer, **settings) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings), encoding="utf-8")


def byte_level_tokenizer(size: int = VOCABULARY) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def save_weights(folder: Path, kind="llama", dtype=torch.bfloat16, seed=0, shard_size="1GB", **settings) -> Path:
    """A model without a tokenizer. `settings` replace fields of its config."""
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **defaults | settings))
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
            else:  # large enough that attention is sharp, so a wrong row order or rotation shows in the logits
                parameter.normal_(0.0, 1.5 * parameter.shape[1] ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_model(folder: Path, **settings) -> Path:
    """A model with a byte-level tokenizer and a chat template. `settings` are those of `save_weights`."""
    save_tokenizer(folder, byte_level_tokenizer())
    return save_weights(folder, **settings)


def edit_json(path: Path, **fields) -> None:
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | fields), encoding="utf-8")
