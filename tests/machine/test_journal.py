import os
import threading
import time

import pytest
import torch

from lookatmyquant import InputError
from lookatmyquant.files import KEPT_SECONDS
from lookatmyquant.machine import journal as journals
from lookatmyquant.machine.cache import cache_folder, cache_path, keep, recall
from lookatmyquant.machine.journal import resumable, scratch
from lookatmyquant.machine.workers import ahead, in_threads


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMQ_CACHE", str(tmp_path))
    return cache_folder("work")


def interrupted(error=KeyboardInterrupt):
    with pytest.raises(error), resumable("job") as journal:
        journal.put("old", 0, 1)
        journal.finish("first")
        journal.put("kept", 0, {"values": torch.arange(1000.0)[:10], "none": None})
        journal.finish("second", drop=["old"])
        journal.put("half", 0, 1)
        raise error


def test_only_finished_steps_are_taken_up_and_success_leaves_nothing(work):
    interrupted()
    with resumable("another job") as journal:
        assert not journal.finished("first")
    with resumable("job") as journal:
        assert journal.finished("second") and not journal.has("old", 0) and not journal.has("half", 0)
        [record] = journal.series("kept")
        assert record["values"].tolist() == list(range(10)) and record["values"].untyped_storage().nbytes() == 40
    assert not [path for path in work.iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["kept.0", "log"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: bytes(len(b)), lambda b: b.replace(b"\0\0\x80?", b"\0\0\0\0").replace(b"[", b"")],
)
def test_damaged_work_is_never_used(work, name, damage):
    interrupted()
    [path] = work.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    with resumable("job") as journal:
        assert not journal.finished("first") and not journal.has("kept", 0)


def test_no_changed_byte_of_a_result_or_a_log_goes_unnoticed(work):
    interrupted()
    keep(result := cache_path(".result", 1), b"12345")
    sound = {path: path.read_bytes() for path in [result, *work.glob("*/*")]}
    for path in (result, *work.glob("*/log")):
        for place in range(2, len(sound[path]) - 1, 7):
            for each, content in sound.items():
                each.write_bytes(content)
            changed = bytearray(sound[path])
            changed[place] ^= 1
            path.write_bytes(changed)
            with pytest.raises(KeyboardInterrupt), resumable("job") as journal:
                assert (recall(result), journal.finished("first")) == (
                    (None, True) if path == result else (b"12345", False)
                )
                raise KeyboardInterrupt


def test_a_run_that_takes_weeks_keeps_its_work(work):
    with resumable("job") as journal, scratch() as states:
        for each in (journal, states):
            each.put("a", 0, 1)
        for path in (before := set(work.iterdir())):
            os.utime(path, (0, 0))
        journals.bytes_kept("another job")
        assert set(work.iterdir()) == before and len(before) == 3


def test_a_line_that_was_cut_short_costs_only_its_own_step(work):
    interrupted()
    with next(work.glob("*/log")).open("a") as log:
        log.write('{"step": "thi')
    with pytest.raises(KeyboardInterrupt), resumable("job") as journal:
        journal.finish("third")
        raise KeyboardInterrupt
    with resumable("job") as journal:
        assert journal.finished("second") and journal.finished("third")


def test_the_users_own_files_are_never_cleared_and_other_models_work_is_not_counted(work):
    (work / "lamq-thesis").mkdir()
    (work / "notes.txt").touch()
    for path in work.iterdir():
        os.utime(path, (0, 0))
    interrupted()
    assert journals.bytes_kept("job") > journals.bytes_kept("other") == 0
    assert (work / "lamq-thesis").exists() and (work / "notes.txt").exists()


def test_refused_and_stale_work_is_deleted(work):
    interrupted(InputError)
    assert not list(work.glob("*/log"))
    interrupted()
    for path in work.iterdir():
        os.utime(path, (0, time.time() - KEPT_SECONDS - 1))
    with resumable("job") as journal:
        assert not journal.finished("first")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
def test_a_full_disk_keeps_the_finished_work(work):
    with pytest.raises(InputError, match="No space left"), resumable("job") as journal:
        journal.finish("first")
        (next(work.glob("*/log")).parent / "big.0.partial").symlink_to("/dev/full")
        journal.put("big", 0, torch.zeros(100_000))
    with resumable("job") as journal:
        assert journal.finished("first")


def test_two_runs_of_one_job_take_turns():
    events = []

    def second():
        with resumable("job"):
            events.append("second")

    with resumable("job"):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.2)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


def test_overlapped_work_keeps_its_order_and_runs_at_once():
    both = threading.Barrier(2, timeout=10)
    assert list(in_threads(lambda i: (both.wait(), i * i)[1], range(6))) == [0, 1, 4, 9, 16, 25]
    made = threading.Event()
    items = ahead(i for i in range(3) if i == 0 or not made.set())
    assert next(items) == 0 and made.wait(10) and list(items) == [1, 2]
