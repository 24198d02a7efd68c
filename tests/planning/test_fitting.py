"""Plans for a machine, on made-up profiles. tests/api/test_machines.py compares the memory with llama.cpp's."""

import re
import sys
from types import SimpleNamespace

import pytest

from lookatmyquant import InputError
from lookatmyquant.planning import Budget, Tensor, check_feasible, load_plan, make_plan, parse_pins
from lookatmyquant.planning.caches import Cache
from lookatmyquant.planning.memory import hardware
from lookatmyquant.planning.memory.serving import Serving

MIB, GIB, LAYERS = 2**20, 2**30, 3


@pytest.fixture(scope="module")
def profiles(make_layout, make_profile):
    """Of 0.67 billion weights each, or 2.9 with experts."""

    def made(experts=0, tied=False):
        layout, tensors = make_layout(LAYERS, 4096, 12288, 8192, 4, tied), []
        for tensor in layout.tensors:
            if experts and re.search(r"ffn_(gate|up|down)", tensor.name):
                shape = experts, *(min(size, 4096) for size in tensor.shape)
                name = tensor.name.replace(".weight", "_exps.weight")
                tensor = tensor.model_copy(update={"name": name, "shape": shape, "idle": 1 - 2 / experts})
            tensors.append(tensor)
        routers = [f"blk.{i}.ffn_gate_inp.weight" for i in range(LAYERS) if experts]
        tensors += [Tensor(name=name, sources=(), shape=(experts, 4096), fixed="F32") for name in routers]
        sides = [(i, side) for i in range(LAYERS) for side in ("keys", "values")]
        caches = tuple(Cache(side=side, layers=(i,), heads=8, width=128, window=None) for i, side in sides)
        parameters = sum(tensor.weights for tensor in tensors)
        layout = layout.model_copy(update={"tensors": tuple(tensors), "caches": caches, "parameters": parameters})
        damages = {cache.name: {"Q4_0": 2e-2, "Q8_0": 1e-4, "F16": 0} for cache in caches}
        return make_profile(layout).model_copy(update={"caches": damages})

    return {"dense": made(), "tied": made(tied=True), "experts": made(experts=18)}


def planned(profile, text, pins=()):
    """With what every plan for a machine must hold."""
    plan = make_plan(profile, budget := Budget.of(text), parse_pins(pins))
    for place, size in plan.memory.items():
        gpu = int(place.removeprefix("GPU") or 0) if place != "host" else None
        given = budget.hardware
        assert size <= (given.ram or size) if gpu is None else size + given.margin <= given.gpus[gpu]
    assert plan.types_for(profile.layout) == plan.pieces and Budget.of(plan.budget) == budget
    return plan, Serving.of(plan.flags), 8 * plan.bytes / profile.layout.parameters


@pytest.mark.parametrize(
    ("model", "text", "shares", "cpu_moe", "least", "most"),
    [
        ("dense", "--vram 1.6GiB", (4,), 0, 5, 7),
        ("tied", "--vram 480MiB --margin 0 --ram 1GB", (4,), 0, 3.5, 5),
        ("dense", "--vram 420MiB --margin 0 --context 2048", (4,), 0, 3.4, 4.5),
        ("dense", "--vram 370MiB --margin 0 --context 2048", (1,), 0, 4.2, 5.5),  # not three bits, to stay on the GPU
        ("dense", "--vram 370MiB --margin 0 --context 2048 --ram 60MiB", (4,), 0, 2.8, 3.5),  # unless it must be
        ("dense", "--vram 500MiB+400MiB --margin 0 --context 2048", (2, 2), 0, 5, 8),
        ("dense", "--vram 80GB", (4,), 0, 16, 16.1),
        ("tied", "--ram 500MB", (), 0, 3.5, 5),
        ("experts", "--vram 3GiB", (4,), 0, 5, 6),
        ("experts", "--vram 2.1GiB --ram 8GB", (4,), 3, 4.2, 5.5),
    ],
)
def test_where_the_weights_go(model, text, shares, cpu_moe, least, most, profiles):
    _, serving, bits = planned(profiles[model], text)
    assert (serving.shares, serving.cpu_moe) == (shares, cpu_moe) and least <= bits <= most, bits


def test_the_memory_is_used_and_a_long_context_quantizes_the_cache(profiles):
    plans = [planned(profiles["tied"], f"--ram 1000MB --context {context}")[0] for context in (256, 32768)]
    assert [set(plan.cache.values()) for plan in plans] == [{"F16"}, {"Q8_0"}]
    assert all(plan.memory["host"] > 990e6 and {"--cache-ram", "0"} <= set(plan.flags) for plan in plans)


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("dense", "--ram 100MB"),
        ("tied", "--vram 1100MiB --context 32768"),
        ("dense", "--vram 1100MiB --ram 20MB"),
        ("experts", "--vram 1.5GiB --ram 200MB"),
        ("dense", "--vram 1030MiB+1040MiB --ram 100MB"),
    ],
)
def test_too_little_memory_is_refused_before_measuring_with_values_that_work(model, text, profiles):
    with pytest.raises(InputError, match="smallest possible") as refusal:
        check_feasible(profiles[model].layout, Budget.of(text))
    planned(profiles[model], f"{text} {re.search(r'Give (.*) or more', str(refusal.value))[1]}")


def test_an_edit_may_not_take_more_memory(profiles, tmp_path):
    layout, (plan, _, _) = profiles["dense"].layout, planned(profiles["dense"], "--vram 1.6GiB", ["token_embd=F16"])
    plan.save(tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json") == plan
    moved = plan.pieces | {"token_embd.weight": "Q2_K", "output.weight": "F16"}
    assert layout.file_bytes(moved) < plan.bytes
    for edit, message in [
        ({"pieces": moved}, "bytes of GPU memory"),
        ({"flags": tuple(word.replace("8192", "16384") for word in plan.flags)}, "memory, over"),
        ({"cache": dict.fromkeys(plan.cache, "Q4_0")}, "Make them agree"),
        ({"flags": ("-ngl", "all")}, "cannot be counted"),
        ({"memory": {}, "pieces": dict.fromkeys(moved, "F16")}, "max_bytes"),
    ]:
        with pytest.raises(InputError, match=message):
            plan.model_copy(update=edit).types_for(layout)


def test_a_profile_with_no_measured_cache_keeps_16_bits_and_an_old_one_is_refused(profiles, profile):
    plan, _, _ = planned(profiles["tied"].model_copy(update={"caches": {}}), "--ram 1000MB --context 32768")
    assert set(plan.cache.values()) == {"F16"}
    with pytest.raises(InputError, match="Measure again"):
        make_plan(profile, Budget.parse(ram="8GB"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vram": "8GB", "size": "4GB"}, "--size and --vram cannot"),
        ({"fit": True, "ram": "4GB"}, "--ram and --fit cannot"),
        ({"like": "Q4_0", "context": 4096}, "go with --vram"),
        ({"vram": "8"}, "no unit"),
        ({"vram": "8GB+"}, "not a size"),
        ({"vram": "1GB"}, "margin of 1,024 MiB"),
        ({"vram": "8GB", "margin": "-1GB"}, "not a size"),
        *(({"ram": "8GB", "context": tokens}, "whole number") for tokens in (0, -1, 2**30, 1.5, "32k", True)),
    ],
)
def test_refused_machines(arguments, message):
    with pytest.raises(InputError, match=message):
        Budget.parse(**arguments)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Linux with 32 GiB, 21 of them free, and no GPU. Call it to add a program."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "CARDS", tmp_path)
    monkeypatch.setattr(hardware, "CONTAINER_LIMITS", [tmp_path / "limit"])
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GIB, available=21 * GIB))
    monkeypatch.setattr(hardware, "platform", SimpleNamespace(system=lambda: "Linux", machine=lambda: "arm64"))

    def install(name, code):
        (tmp_path / name).write_text(f"#!{sys.executable} -IS\nimport sys\n{code}\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_fit_reads_linux(machine, tmp_path, monkeypatch):
    assert Budget.parse(fit=True).text == "--ram 20480MiB"
    (tmp_path / "limit").write_text(f"{9 * GIB}\n")
    (card := tmp_path / "card0/device").mkdir(parents=True)
    (card / "mem_info_vram_total").write_text(f"{16 * GIB}\n")
    (card / "mem_info_vram_used").write_text(f"{GIB}\n")
    assert Budget.parse(fit=True, context=4096).text == "--vram 15360MiB --ram 8192MiB --context 4096"
    machine("nvidia-smi", "print(12000 if '--id=1' in sys.argv else '24000\\r\\n12000')")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    with pytest.raises(InputError, match="another order"):
        Budget.parse(fit=True)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert Budget.parse(fit=True).hardware.gpus == (24000 * MIB, 12000 * MIB)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert Budget.parse(fit=True).hardware.gpus == (12000 * MIB,)
    machine("nvidia-smi", "print('[N/A]')")
    with pytest.raises(InputError, match="Give --vram or --ram"):
        Budget.parse(fit=True)


@pytest.mark.parametrize(("setting", "limit"), [("0", 21845), ("", 21845), ("28000", 28000)])
def test_fit_keeps_within_metals_limit_and_the_one_memory(setting, limit, machine):
    hardware.platform.system = lambda: "Darwin"
    machine("sysctl", f"print({setting!r})")
    found = Budget.parse(fit=True).hardware
    assert found.gpus == (limit * MIB,) and 29 * GIB < found.gpus[0] + found.ram <= 30 * GIB
