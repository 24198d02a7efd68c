import json
import socket
import sys

import pytest
import torch
from support.families import save_family
from support.oracle import decoded
from support.tiny import TEXT, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stack import Stack
from lookatmyquant.score.answers import Answerer, answering
from lookatmyquant.score.questions import read_questions

WORDS = TEXT.split()[:30]
SMALL = {"hidden_size": 64, "intermediate_size": 64}


def phrases(i):
    return [" ".join(WORDS[i + k : i + 2 * k + 1]) for k in range(4)]


GSM8K = [{"question": f"What is {i} + 1?", "answer": f"Add one.\n#### {i + 1}"} for i in range(12)]
MMLU = [{"question": f"{WORDS[i]}?", "subject": "sea_lore", "choices": phrases(i), "answer": i % 4} for i in range(9)]
ARC = [
    {"question": f"{WORDS[i]}?", "choices": {"text": phrases(i)[:3], "label": list("123")}, "answerKey": "123"[i % 3]}
    for i in range(9)
]
HELLASWAG = [{"query": f"Sea: {WORDS[i]}", "endings": phrases(i), "label": str(i % 4)} for i in range(9)]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it used the network"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "a.txt").write_text(TEXT[:100], encoding="utf-8")
    lookatmyquant.convert(save_model(folder / "model", **SMALL), folder / "16.gguf")
    return folder


def likelihood(model, prompt, choice):
    rows = model(torch.tensor([prompt + choice])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return rows[range(len(choice)), choice].sum().item()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_5", {"num_hidden_layers": 2, "full_attention_interval": 2}), ("gemma4", {"sliding_window": 4})],
)
def test_sharing_prefixes_and_batching_change_no_answer(family, settings, tmp_path):
    source = open_source(save_family(tmp_path, family, **SMALL, **settings))
    model, start = source.load(torch.float32), [9, 80, 33, 41, 200, 7]
    prompts, choices = [[*start, *range(50, 50 + 9 * n, n)][: 7 + n] for n in (3, 1, 4, 2)], [[5], [6, 70, 8], [90, 10]]

    def finished(answer):
        return len(answer) == 3 + answer[0] % 4

    def greedy(prompt, answer=()):
        answer = [*answer, model(torch.tensor([[*prompt, *answer]])).logits[0, -1].argmax().item()]
        return answer if finished(answer) else greedy(prompt, answer)

    with answering(Stack(source.config, torch.float32), source, 3) as answerer:
        assert answerer.written(prompts, finished, "") == [greedy(prompt) for prompt in prompts]
        found = answerer.likelihoods(start, [*choices, greedy(start)])
    assert [x for x, _ in found[:3]] == pytest.approx([likelihood(model, start, each) for each in choices], rel=1e-4)
    assert [likeliest for _, likeliest in found] == [False, False, False, True]


def test_choices_are_marked_as_a_direct_calculation_marks_them(small, llama_cpp, tmp_path, capfd):
    llama_cpp("llama-quantize", "--pure", small / "16.gguf", file := tmp_path / "4.gguf", "Q4_0", 1)
    files = [jsonl(tmp_path / f"{i}.jsonl", rows) for i, rows in enumerate([MMLU, ARC, HELLASWAG])]
    result = lookatmyquant.eval(small / "model", file, text=small / "a.txt", tasks=files, limit=8)
    assert capfd.readouterr() == ("", "")
    source = open_source(small / "model")
    opening = "The following are multiple choice questions (with answers) about sea lore.\n\n"
    lettered = "{}\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer:"
    asked = {
        "mmlu": [(opening + lettered.format(q["question"], *q["choices"]), "ABCD", q["answer"]) for q in MMLU],
        "arc_challenge": [
            (f"Question: {q['question']}\nAnswer:", q["choices"]["text"], int(q["answerKey"]) - 1) for q in ARC
        ],
        "hellaswag": [(q["query"], q["endings"], int(q["label"])) for q in HELLASWAG],
    }

    def mark(model, prompt, choices, right):
        tokens = source.tokenizer.encode(prompt)
        scores = [likelihood(model, tokens, source.tokenizer.encode(f" {each}")) / len(each) for each in choices]
        return float(scores.index(max(scores)) == right)

    models = source.load(torch.float32), source.load(torch.float32, decoded(file, source))
    for task, questions in asked.items():
        before, after = (torch.tensor([mark(model, *q) for q in questions[:8]]) for model in models)
        original, ours = result.tasks[task], result.files[0].tasks[task]
        found = original.accuracy, original.error, ours.accuracy, ours.change, ours.change_error
        change = after - before
        wanted = before.mean(), before.std() / 8**0.5, after.mean(), change.mean(), change.std() / 8**0.5
        assert found == pytest.approx([x.item() for x in wanted], abs=1e-6) and ours.questions == 8
    *_, table = result.summary()
    assert [row[:2] for row in table.rows] == [(task, name) for task in asked for name in ("original", str(file))]


def test_gsm8k_shows_worked_examples_and_marks_the_number_before_the_next_question(small, tmp_path, monkeypatch):
    tokenizer, seen = open_source(small / "model").tokenizer, []
    replies = [" So.\n#### 1\n\nQuestion: #### 9", " It is 2<|im_end|>#### 2", " #### 7" + " and so on" * 200]

    def written(self, prompts, finished, label):
        seen[:] = map(tokenizer.decode, prompts)
        answers = [tokenizer.encode(reply) for reply in replies]
        answers = [next(a[:n] for n in range(1, len(a)) if finished(a[:n])) for a in answers]
        assert len(answers[2]) == 256
        return answers

    monkeypatch.setattr(Answerer, "written", written)
    files = jsonl(tmp_path / "gsm8k_train.jsonl", GSM8K[6:]), jsonl(tmp_path / "test.jsonl", GSM8K[:3])
    score = lookatmyquant.eval(small / "model", small / "16.gguf", text=small / "a.txt", tasks=files).tasks["gsm8k"]
    worked = "".join(f"Question: {q['question']}\nAnswer: {q['answer']}\n\n" for q in GSM8K[6:11])
    assert seen == [f"{worked}Question: {q['question']}\nAnswer:" for q in GSM8K[:3]]
    assert (score.shots, score.accuracy, score.metrics["exact_match,flexible-extract"]) == (5, 1 / 3, 2 / 3)


def test_gsm8k_without_examples_keeps_its_last_problems_back(tmp_path):
    [found] = read_questions([jsonl(tmp_path / "a.jsonl", GSM8K)], None).values()
    assert (found.rows, found.examples) == (GSM8K[:7], GSM8K[7:])


def test_tasks_are_fetched_by_name(small, monkeypatch):
    import datasets

    raw = [{"activity_label": "Sea", "ctx_a": "[header] Waves.", "ctx_b": "he"} | q for q in HELLASWAG]
    hub = {
        ("openai/gsm8k", "main", "test"): GSM8K[:6],
        ("openai/gsm8k", "main", "train"): GSM8K[6:],
        ("cais/mmlu", "all", "test"): MMLU,
        ("Rowan/hellaswag", None, "validation"): [{k: v for k, v in q.items() if k != "query"} for q in raw],
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: datasets.Dataset.from_list(hub[*name, split]))
    found = read_questions(["gsm8k", "mmlu"], 3)
    assert (found["gsm8k"].rows, found["gsm8k"].examples) == (GSM8K[:3], GSM8K[6:11])
    assert found["mmlu"].rows != MMLU[:3] and all(row in MMLU for row in found["mmlu"].rows)
    with pytest.raises(InputError, match=r"ai2_arc is not cached.*JSON Lines"):
        read_questions(["arc_challenge"], 3)
    tokenizer, seen = open_source(small / "model").tokenizer, set()
    monkeypatch.setattr(Answerer, "likelihoods", lambda _, p, c: seen.add(tokenizer.decode(p)) or [(0, False)] * len(c))
    lookatmyquant.eval(small / "model", small / "16.gguf", text=small / "a.txt", tasks="HellaSwag", limit=1)
    assert seen == {"Sea: Waves. He"}


def test_a_cache_type_reaches_the_tasks(small, tmp_path, monkeypatch):
    real, seen = Answerer.likelihoods, []
    monkeypatch.setattr(Answerer, "likelihoods", lambda *given: seen.append(real(*given)) or seen[-1])
    options = {"text": small / "a.txt", "tasks": jsonl(tmp_path / "a.jsonl", ARC[:1]), "cache": "KV2"}
    [file] = lookatmyquant.eval(small / "model", small / "16.gguf", **options).files
    assert all(abs(a - b) > 1e-3 for (a, _), (b, _) in zip(*seen, strict=True))
    assert file.tasks["arc_challenge"].error is None


def test_files_as_people_save_them_give_the_same_questions(tmp_path):
    lines = [json.dumps({key.upper(): value for key, value in row.items()} | {"id": 1}) for row in ARC]
    (tmp_path / "a.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert read_questions([tmp_path / "a.txt"], None)["arc_challenge"].rows == ARC


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "holds no questions"),
        ([[1]], {}, "line 1 is not a JSON object"),
        ([{"text": "a"}], {}, "not those of any task"),
        ([MMLU[0], MMLU[1] | {"answer": 4}], {}, r"line 2 is not a mmlu question \(answer"),
        ([ARC[0] | {"answerKey": "E"}], {}, "one of the labels"),
        (MMLU, {"tasks": ["a.jsonl", "mmlu"]}, "are both mmlu"),
        (MMLU, {"tasks": "helaswag"}, "Did you mean hellaswag"),
        (MMLU, {"tasks": None, "limit": 3}, "Give --tasks"),
        (MMLU, {"limit": 0}, "--limit must be"),
        (MMLU, {"max_memory": "1GB"}, "Tasks hold the whole model.*--max-memory allows"),
    ],
)
def test_bad_tasks_are_refused_before_any_scoring(rows, options, cause, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lookatmyquant.api.scoring.scoring", None)
    with pytest.raises(InputError, match=cause):
        lookatmyquant.eval(small / "model", small / "16.gguf", **{"tasks": jsonl(tmp_path / "a.jsonl", rows)} | options)


def test_without_lm_eval_the_extra_is_named(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "lookatmyquant.score.tasks", raising=False)
    with pytest.raises(InputError, match=r"pip install \"\.\[tasks\]\""):
        lookatmyquant.eval("no model is opened", small / "16.gguf", tasks="mmlu")
