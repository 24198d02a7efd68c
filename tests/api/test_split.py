"""Files in parts, against llama-gguf-split and llama.cpp's loader."""

import random
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from support import oracle

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.formats.split import split_file
from lookatmyquant.model.source import open_source


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    return Path(lookatmyquant.convert(tiny_model, tmp_path_factory.mktemp("whole") / "whole.gguf").path)


def stored(*paths):
    return {t.name: (t.tensor_type, t.data.tobytes()) for path in paths for t in gguf.GGUFReader(path).tensors}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_llama_cpps_parts_are_read_from_any_of_them(tiny_model, whole, llama_cpp, tmp_path, text):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", whole, tmp_path / "a")
    parts = sorted(tmp_path.glob("a-*"))
    found, total = lookatmyquant.inspect(parts[2]), sum(part.stat().st_size for part in parts)
    assert (found.parts, found.bytes, found.types) == (list(map(str, parts)), total, lookatmyquant.inspect(whole).types)
    data = {t.name: parts[t.part].read_bytes()[t.offset : t.offset + t.bytes] for t in found.tensors}
    assert data == {name: content for name, (_, content) in stored(whole).items()}
    source = open_source(tiny_model)
    torch.testing.assert_close(oracle.decoded(parts[-1], source), oracle.decoded(whole, source), rtol=0, atol=0)
    assert lookatmyquant.eval(tiny_model, parts[1], text=text, windows=1).files[0].bytes == total


def test_a_missing_or_foreign_part_is_named(whole, llama_cpp, tmp_path):
    for name, tensors in {"a": 7, "b": 8, "c": 10}.items():
        llama_cpp("llama-gguf-split", "--split-max-tensors", tensors, whole, tmp_path / name)
    first, second, _ = sorted(tmp_path.glob("a-*"))
    for other, cause in {"b-00002-of-00003": "both hold", "c-00002-of-00002": "not marked as part 2 of 3"}.items():
        shutil.copyfile(tmp_path / f"{other}.gguf", second)
        with pytest.raises(InputError, match=cause) as refusal:
            lookatmyquant.inspect(first)
        assert second.name in str(refusal.value)
    second.unlink()
    with pytest.raises(InputError, match=f"{second.name} is missing"):
        lookatmyquant.inspect(first)
    with pytest.raises(InputError, match="its name does not say"):
        lookatmyquant.inspect(first.rename(tmp_path / "renamed.gguf"))


def test_no_part_is_too_large_and_earlier_parts_go(whole, tmp_path):
    generator, expected = random.Random(0), stored(whole)
    smallest = 512 * 256 * 2 + 192
    for limit in [smallest, *(generator.randrange(smallest, 1_500_000) for _ in range(5)), 10**9]:
        parts = split_file(shutil.copyfile(whole, tmp_path / "whole"), tmp_path / "[a].gguf", limit)
        assert names(tmp_path) == [*(part.name for part in parts), "whole"]
        assert max(part.stat().st_size for part in parts) <= limit and stored(*parts) == expected
    assert parts == [tmp_path / "[a]-00001-of-00001.gguf"]


def test_llama_cpp_loads_and_merges_our_parts(tiny_model, whole, llama_cpp, tmp_path):
    written = lookatmyquant.convert(tiny_model, tmp_path / "a.gguf", split_size="263KB")
    assert written.path == written.parts[0] and not stored(written.path)  # the table does not fit beside the metadata
    assert written.bytes == sum(part.stat().st_size for part in tmp_path.iterdir())
    llama_cpp("llama-gguf-split", "--merge", written.path, tmp_path / "merged.gguf")
    assert (
        stored(tmp_path / "merged.gguf") == stored(whole) and not lookatmyquant.inspect(tmp_path / "merged.gguf").parts
    )
    assert torch.equal(*(oracle.logits(llama_cpp, Path(path), "The keeper")[1] for path in (written.path, whole)))


def test_the_budget_holds_for_all_parts_and_types_are_chosen_to_fit(tiny_model, tiny_profile, tmp_path):
    size = lookatmyquant.plan(tiny_profile, bpw=7).bytes
    plan = lookatmyquant.plan(tiny_profile, size=size)
    with pytest.raises(InputError, match=r"over the plan's ceiling.*--split-size"):
        lookatmyquant.build(plan, tmp_path / "a.gguf", split_size="300KB")
    with pytest.raises(InputError, match="cannot be divided"):
        lookatmyquant.build(plan, tmp_path / "a.gguf", split_size="100KB")
    built = lookatmyquant.compile(tiny_model, tmp_path / "a.gguf", size=size, split_size="100KB", effort="fast")
    sizes = [part.stat().st_size for part in tmp_path.iterdir()]
    assert max(sizes) <= 100_000 and sum(sizes) == built.bytes <= size and len(sizes) == len(built.parts)
    assert built.command[2] == built.path == built.parts[0]
    plan = lookatmyquant.plan(tiny_profile, size=size, split_size="100KB")
    assert plan.pieces.items() <= {t.name: t.type for t in lookatmyquant.inspect(built.path).tensors}.items()


def test_what_cannot_be_split_is_refused_before_the_work(tiny_model, whole, tmp_path, monkeypatch):
    earlier = lookatmyquant.convert(tiny_model, tmp_path / "a.gguf", split_size="1MB")
    before, output = names(tmp_path), tmp_path / "a.gguf"
    monkeypatch.setattr("lookatmyquant.model.stored.Stored.read", None)
    with pytest.raises(InputError, match="also an input"):
        lookatmyquant.convert(tiny_model, output, base=earlier.path, split_size="2MB")
    with pytest.raises(InputError, match="also an input"):
        lookatmyquant.convert(tiny_model, earlier.parts[1], base=earlier.path)
    with pytest.raises(InputError, match=r"as BF16 cannot be divided.*--split-size 262\d+B"):
        lookatmyquant.convert(tiny_model, output, split_size="200KB")
    with pytest.raises(InputError, match="as F16 cannot be divided"):
        lookatmyquant.compile(tiny_model, output, bpw=8, pin="token_embd=F16", split_size="200KB")
    with pytest.raises(InputError, match="no unit"):
        lookatmyquant.convert(tiny_model, output, split_size="48")
    assert names(tmp_path) == before


def test_a_split_that_is_stopped_leaves_the_earlier_one(tiny_model, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    earlier = stored(*lookatmyquant.convert(tiny_model, tmp_path / "a.gguf", split_size="1MB").parts)
    monkeypatch.setattr("os.fsync", stop)
    with pytest.raises(KeyboardInterrupt):
        lookatmyquant.convert(tiny_model, tmp_path / "a.gguf", split_size="500KB")
    assert stored(*tmp_path.iterdir()) == earlier and len(names(tmp_path)) == 3
