"""`eval`'s --context and --cache, and files that are named by their repository."""

import hashlib
import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http, httpx
from support.tiny import TEXT, byte_level_tokenizer, save_model

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.api.candidates import as_places, open_candidate
from lookatmyquant.codes.cache import rounded
from lookatmyquant.formats.native import read as native
from lookatmyquant.formats.repositories import fetch
from lookatmyquant.machine.resources import Machine
from lookatmyquant.model.source import open_source
from lookatmyquant.text import choice
from lookatmyquant.text.scoring import scoring_windows

COMMIT = "a" * 40
SMALL = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 1100}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    (folder / "a.txt").write_text(TEXT * 2, encoding="utf-8")
    lookatmyquant.convert(save_model(folder / "model", **SMALL), folder / "16.gguf")
    lookatmyquant.run(folder / "model", folder / "a.lamq", program="Q8_0(calibrated=False)")
    return folder


def scored(small, files="16.gguf", **options):
    return lookatmyquant.eval(small / "model", small / files, **{"text": small / "a.txt", "windows": 1} | options)


@pytest.mark.parametrize("context", [2, 1100])
def test_a_window_has_the_length_asked_for(context, small):
    source, result = open_source(small / "model"), scored(small, context=context)
    tokens = torch.tensor([source.tokenizer.encode((TEXT * 2).replace("\r", ""))[:context]])
    loss = source.load(torch.float32)(tokens, labels=tokens).loss
    assert result.context == context and result.files[0].perplexity == pytest.approx(loss.exp().item(), rel=1e-3)


def test_long_windows_of_default_text_are_joined_from_passages(small, monkeypatch):
    source = open_source(small / "model")
    monkeypatch.setattr(choice, "WINDOW", 8)
    [passages], [joined] = (
        choice.scoring_text(source, n, size, 0, Machine()).values() for n, size in [(6, 8), (2, 20)]
    )
    assert torch.equal(joined, passages.view(2, 24)[:, :20])
    monkeypatch.setattr(choice, "windows_at_once", lambda *_: 0)
    for rows, shape in [(5, (1, 20)), (2, (1, 16))]:  # the built-in text runs out
        monkeypatch.setattr(choice, "builtin_windows", lambda *_, rows=rows: passages[:rows])
        assert choice.scoring_text(source, 2, 20, 0, Machine())[choice.BUILT_IN].shape == shape


def test_a_cache_type_is_what_transformers_gives_with_rounded_keys_and_values(small):
    from transformers import DynamicCache

    class Rounded(DynamicCache):
        def update(self, keys, values, *arguments, **options):
            return super().update(rounded(keys, "KV6"), rounded(values, "KV3"), *arguments, **options)

    model = (source := open_source(small / "model")).load(torch.float32)
    tokens = scoring_windows(small / "a.txt", source.tokenizer, 1, 64)
    p, q = (model(tokens, cache=cache).logits.log_softmax(-1) for cache in (None, Rounded(config=model.config)))
    result = scored(small, context=64, cache="kv6, KV3")
    assert result.files[0].kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)
    assert list(result.summary())[1].endswith("KV3 (2), KV6 (2)")


def test_a_native_file_is_checked_once_and_its_cache_can_be_replaced(small, monkeypatch):
    real, opened, checked = native.NativeWeights, native.checksum, []
    own = {f"cache.{layer}.keys": "KV2" for layer in range(2)}
    monkeypatch.setattr(native, "NativeWeights", lambda *fields: real(*fields[:-1], own))
    monkeypatch.setattr(native, "checksum", lambda *given: checked.append(1) or opened(*given))
    coarse, exact = (scored(small, "a.lamq", context=64, cache=cache).files[0] for cache in (None, "F16"))
    assert (coarse.cache, exact.cache, len(checked)) == ({"KV2": 2}, {}, 2) and exact.kl < coarse.kl / 10


def test_a_native_file_of_another_vocabulary_is_refused(small, tmp_path):
    save_model(tmp_path, **SMALL)
    byte_level_tokenizer(400).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match="another vocabulary"):
        open_candidate(small / "a.lamq", open_source(tmp_path), None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 1}, "from 2 to 32,768"),
        ({"context": 32769}, "from 2 to 32,768"),
        ({"context": 1101}, "has a context of 1,100 tokens"),
        ({"cache": "KV7"}, "not a cache type"),
        ({"cache": "KV4,KV4,KV4"}, "KEYS,VALUES"),
        ({"cache": "F16,Q4_0"}, "values of .* are 16 wide"),
    ],
)
def test_bad_options_are_refused(options, cause, small):
    with pytest.raises(InputError, match=cause):
        scored(small, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of "owner/repo", by name, on a hub that exists only in this process."""
    files = {".gitattributes": b"*"}

    def answer(request):
        path = request.url.path
        if "/owner/repo/" not in f"{path}/":
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            return httpx.Response(200, json=listed)
        if path.startswith("/api/"):
            return httpx.Response(200, json={"id": "owner/repo", "sha": COMMIT})
        name = path.partition(f"/{COMMIT}/")[2]
        return httpx.Response(200, content=files[name], headers={"X-Repo-Commit": COMMIT, "ETag": ids[name]})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", None)
    return files


def fetched(name):
    """The names of all that is in the cache afterwards."""
    folder = next(each for each in fetch(*as_places(name)).joinpath("x").parents if each.name == COMMIT)
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())


SPLIT = [f"Q8_0/M-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
PUBLISHED = ["M-BF16.gguf", "M.f16.gguf", "mmproj-F16.gguf", "M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("owner/repo:F16", ["M.f16.gguf"]),
        ("hf.co/owner/repo:q4_k", ["M-Q4_K.gguf"]),
        ("owner/repo:UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("owner/repo:Q8_0", SPLIT),
        ("owner/repo/M-Q4_K_M.gguf", ["M-Q4_K_M.gguf"]),
        (f"owner/repo/{SPLIT[1]}", SPLIT),
        ("owner/repo", r"(?s)matches 6 files(?!.*mmproj).*owner/repo/Q8_0/M-Q8_0-00001"),
        ("owner/repo:Q4_K_M", "matches 2 files"),
        ("owner/repo:Q5_0", r"(?s)matches no files.*M-BF16"),
        ("owner/repo/absent.gguf", "matches no files"),
        ("owner/absent:Q8_0", "neither a local path nor on the Hugging Face hub"),
    ],
)
def test_a_name_fetches_just_its_file(name, wanted, hub):
    hub |= {name: name.encode() for name in PUBLISHED}
    if isinstance(wanted, list):
        assert fetched(name) == wanted
    else:
        with pytest.raises(InputError, match=wanted):
            fetched(name)


def test_a_repository_of_one_split_file_is_scored_and_then_works_offline(small, hub, tmp_path, monkeypatch):
    written = lookatmyquant.convert(small / "model", tmp_path / "m.gguf", split_size="100KB")
    hub |= {Path(part).name: Path(part).read_bytes() for part in written.parts} | {"imatrix.gguf": b"x"}
    [file] = lookatmyquant.eval(small / "model", "owner/repo", text=small / "a.txt", windows=1, context=16).files
    assert (file.path, file.bytes) == ("owner/repo", written.bytes) and file.kl < 1e-6 and len(written.parts) > 1
    hub.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(fetched("owner/repo")) == len(written.parts)


def test_an_mlx_repository_is_fetched_without_its_code_and_an_unquantized_one_is_not(hub, tmp_path, monkeypatch):
    hub |= {"config.json": b"{}", "model.safetensors": b"w", "tokenizer.json": b"t", "modeling.py": b"code"}
    with pytest.raises(InputError, match="holds no GGUF model"):
        fetched("owner/repo")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "other"))
    hub["config.json"] = json.dumps({"quantization": {"bits": 4}}).encode()
    assert fetched("owner/repo") == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(
    "name", ["a.gguf", "otu/a.gguf", "otu/a.LAMQ", "out/mlx", "out/q/a.gguf", "./a/b", Path("a/b")]
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    with pytest.raises(InputError, match="There is no file or folder"):
        as_places(name)
