import json
import re
import unicodedata
from dataclasses import replace

import pytest
import torch
from support.families import save_family
from support.tiny import TEXT

from lookatmyquant import InputError
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.machine.resources import Machine
from lookatmyquant.model.source import open_source
from lookatmyquant.text import writing
from lookatmyquant.text.builtin import builtin_windows
from lookatmyquant.text.calibration import read_windows
from lookatmyquant.text.scoring import scoring_windows
from lookatmyquant.text.tokens import chat_tokens

FAST = SETTINGS[Effort.fast]
CLEAN = TEXT.replace("\r", "")
CHAT = [{"role": "user", "content": "Déjà vu?"}, {"role": "assistant", "content": CLEAN}]


@pytest.fixture(scope="module")
def source(tiny_model):
    return open_source(tiny_model)


def windows_of(source, tmp_path, **files):
    paths = [tmp_path / name.replace("_", ".") for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_windows(paths, source.tokenizer, FAST, 0)
    return torch.cat([found.fit, found.check])


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5_moe", "gpt2", "deepseek_v3"])
def test_written_text_follows_the_models_own_distribution(family, tmp_path):
    """Sampled tokens are as surprising as the model's entropy says, which a wrong cache or position would break."""
    source = open_source(save_family(tmp_path, family))
    windows = writing.write_windows(source, 12, 150, 0, Machine(), 12)
    skip = max(map(len, writing.openings(source.tokenizer)[:12]))
    p = source.load(torch.float32)(windows).logits[:, skip:-1, : len(source.tokenizer)].log_softmax(-1)
    surprise = -p.take_along_dim(windows[:, skip + 1 :, None], -1)
    sampled = (
        torch.isin(windows, torch.tensor(source.stop_tokens)).cumsum(1)[:, skip:-1] == 0
    )  # the prompt follows a stop
    assert sampled.sum() > 300
    assert (surprise[..., 0] + (p.exp() * p).sum(-1))[sampled].mean().abs() < 0.2


def test_written_text_depends_on_the_seed_alone(source):
    first, again, other = (writing.write_windows(source, 7, 120, seed, Machine(), 3) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    at_once = writing.write_windows(source, 7, 120, 1, Machine(), 7)
    assert (first == at_once).float().mean() > 0.7  # all but for rounding
    for window, opening in zip(first.tolist(), writing.openings(source.tokenizer), strict=False):
        assert window[: len(opening)] == opening[:120]


def test_text_reads_the_same_however_it_was_saved(source, tmp_path):
    saved = "\ufeff" + ("\n" + CLEAN * 9 + "\n\n").replace("\n", "\r\n")
    assert torch.equal(windows_of(source, tmp_path, a_TXT=saved), windows_of(source, tmp_path, b_txt=CLEAN * 9))


def test_json_lines_read_the_same_however_they_were_saved(source, tmp_path):
    clean = [{"text": CLEAN + "\u2028"}, {"messages": CHAT}]
    typed = [{"Text": CLEAN + "\u2028", "id": 7}, [{"Role": m["role"].title(), "CONTENT": m["content"]} for m in CHAT]]
    saved = "\ufeff\r\n" + "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in typed)
    windows = windows_of(source, tmp_path, a_jsonl="\n".join(map(json.dumps, clean)))
    assert torch.equal(windows_of(source, tmp_path, b_JSONL=saved), windows)
    assert "<|im_start|>user\nDéjà vu?<|im_end|>" in source.tokenizer.decode(windows.flatten())


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps,
        lambda records: json.dumps(records, indent=2),
        lambda records: "[" + ",\n".join(map(json.dumps, records)) + "]",
        lambda records: "".join(f"\ufeff{json.dumps(record)}\n" for record in records),  # files that were joined
        lambda records: unicodedata.normalize("NFD", "\n".join(json.dumps(r, ensure_ascii=False) for r in records)),
    ],
)
def test_records_calibrate_and_score_the_same_in_any_layout(source, tmp_path, saved):
    records = [CHAT, {"text": "Déjà vu. " * 40}, {"messages": CHAT}]
    lines = windows_of(source, tmp_path, a_jsonl="\n".join(map(json.dumps, records)))
    assert torch.equal(windows_of(source, tmp_path, b_json=saved(records)), lines)
    scored = scoring_windows(tmp_path / "b.json", source.tokenizer, 9, 64)
    chat = chat_tokens(source.tokenizer, CHAT)
    assert scored.flatten().tolist() == [*chat, *source.tokenizer.encode("Déjà vu. " * 40 + "\n\n"), *chat][: 9 * 64]


def test_a_message_may_be_in_parts_or_have_no_text(source, tmp_path):
    parts = [{"type": "text", "text": "Déjà "}, {"type": "image"}, {"type": "text", "text": "vu?"}]
    saved = [{"role": "user", "content": parts}, CHAT[1], {"role": "assistant", "content": None}]
    plain = windows_of(source, tmp_path, a_jsonl=json.dumps([*CHAT, {"role": "assistant", "content": ""}]))
    assert torch.equal(windows_of(source, tmp_path, b_jsonl=json.dumps(saved)), plain)


def test_each_window_is_one_passage_from_a_place_of_its_own(source, tmp_path):
    """The text counts up, so a window says where it came from."""
    text = " ".join(map(str, range(100_000, 140_000)))
    (path := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    found = read_windows([path], source.tokenizer, replace(FAST, extra_windows=200), 0)
    windows = source.tokenizer.batch_decode(torch.cat([found.fit, found.check]))
    assert len(windows) == FAST.fit_windows + FAST.check_windows
    assert all(window in text for window in source.tokenizer.batch_decode(found.extra))
    assert all(window in text and re.match(r" ?1\d{5} ", window) for window in windows)
    assert torch.tensor(sorted(map(text.index, windows))).diff().min() > 2000


def test_a_short_file_is_used_whole_and_a_chat_is_not_thinned(source, tmp_path):
    long = [{"role": "user", "content": "z " * 1500}]
    records = "\n".join(map(json.dumps, [{"text": "q " * 2000}, long]))
    windows = windows_of(source, tmp_path, a_jsonl=records)
    size = len(chat_tokens(source.tokenizer, long))
    assert len(windows) == (len(source.tokenizer.encode("q " * 2000 + "\n\n")) + size) // FAST.window
    windows = windows_of(source, tmp_path, a_jsonl=f"{json.dumps(long)}\n" * 99)
    assert source.tokenizer.decode(windows.flatten()).count("<|im_start|>user") == -(-windows.numel() // size)


def test_control_tokens_in_plain_text_stay_text(source, tmp_path):
    assert source.tokenizer.eos_token_id not in windows_of(source, tmp_path, a_txt="<|im_end|> " * 200)


def test_long_files_share_the_windows_equally(source, tmp_path):
    windows = windows_of(source, tmp_path, a_txt="q " * 500_000, b_txt="z " * 20_000, c_txt="j " * 100)
    assert windows.shape == (FAST.fit_windows + FAST.check_windows, FAST.window)
    text = source.tokenizer.decode(windows.flatten())
    assert text.count("j") == 100 and text.count("q") == pytest.approx(text.count("z"), abs=2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a_txt": "\ufeff \r\n"}, "is empty"),
        ({"a_txt": "Hi"}, "only 2 tokens"),
        ({"a_txt": CLEAN.encode("utf-16")}, "not UTF-8"),
        ({"a_jsonl": '\n\n{"text": "a"}\n{"text": '}, "line 4 is not valid JSON"),
        ({"a_json": '[\n {"text": "a"},\n {"text": '}, "not valid JSON: .* line 3"),
        ({"a_json": '[{"text": "a"}, {"prompt": "a"}]'}, "Record 2 of .* holds no text"),
        ({"a_jsonl": '{"text": " "}\n' * 99}, "only 0 tokens"),
        ({"a_jsonl": '{"prompt": "a"}'}, "line 1 holds no text"),
        ({"a_jsonl": '{"messages": [{"role": "user"}]}'}, "line 1 has a message"),
        ({"a_jsonl": "[" * 100_000}, "not valid JSON"),
        ({"a_jsonl": '{"text": "\\ud800"}'}, "not valid JSON"),
    ],
)
def test_bad_calibration_is_refused(source, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        windows_of(source, tmp_path, **files)


def test_scoring_windows_are_consecutive(source, tmp_path):
    (path := tmp_path / "a.txt").write_bytes((CLEAN * 9).encode())
    assert scoring_windows(path, source.tokenizer, 3).flatten().tolist() == source.tokenizer.encode(CLEAN * 9)[:1536]
    assert len(scoring_windows(path, source.tokenizer, 999)) == len(source.tokenizer.encode(CLEAN * 9)) // 512


def test_long_records_share_the_windows(source, tmp_path):
    records = "\n".join(json.dumps({"text": f"{letter} " * 50_000}) for letter in "qz")
    text = source.tokenizer.decode(windows_of(source, tmp_path, a_jsonl=records).flatten())
    assert "q" in text and "z" in text


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages[0].content + 1 }}", "{# empty #}"])
def test_a_chat_template_that_fails_is_refused(source, tmp_path, monkeypatch, template):
    monkeypatch.setattr(source.tokenizer, "chat_template", template)
    with pytest.raises(InputError, match="chat template"):
        writing.write_windows(source, 1, 8, 0, Machine(), 1)
    with pytest.raises(InputError, match="chat template"):
        windows_of(source, tmp_path, a_jsonl=json.dumps(CHAT))


def test_a_chat_does_not_depend_on_the_day(source, monkeypatch):
    monkeypatch.setattr(source.tokenizer, "chat_template", "{{ date_string or strftime_now('%d %b %Y') }}")
    assert source.tokenizer.decode(chat_tokens(source.tokenizer, CHAT)) == "01 Jan 2025"


def test_extra_text_is_the_users_own_and_is_not_measured(source, tmp_path):
    (path := tmp_path / "a.txt").write_text(" ".join(map(str, range(3000))), encoding="utf-8")
    found = read_windows([path], source.tokenizer, replace(FAST, window=16, extra_windows=30), 0)
    assert [len(x) for x in (found.fit, found.check, found.extra)] == [FAST.fit_windows, FAST.check_windows, 30]
    assert len(torch.cat([found.fit, found.check, found.extra]).unique(dim=0)) == 100


def test_built_in_chats_that_a_template_refuses_are_passed_over(source, monkeypatch):
    monkeypatch.setattr(source.tokenizer, "chat_template", "{{ raise_exception('No.') }}")
    assert builtin_windows(source, 20, 64, 0).shape == (20, 64)
