"""The memory that llama.cpp may use: as a user gives it, or as this machine has it. Needs no torch."""

import os
import platform
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...errors import InputError
from ...progress import say
from .serving import HOST

MIB, GIB = 2**20, 2**30
MARGIN = GIB  # of each GPU, for its driver
SYSTEM = GIB  # of free host memory, for llama.cpp's own code and whatever starts later
MACOS = 2 * GIB  # of all memory, for the system too
MAX_GPUS = 16
CARDS = Path("/sys/class/drm")
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[int, ...]
    ram: int | None
    margin: int  # left free on each GPU or, with none, on the host
    context: int | None

    @property
    def rooms(self) -> dict[int, int]:
        """By place."""
        host = 2**60 if self.ram is None else self.ram - self.margin * (not self.gpus)
        return {gpu: size - self.margin for gpu, size in enumerate(self.gpus)} | {HOST: host}


def this_machine() -> tuple[str | None, str]:
    """`--vram` and `--ram`."""
    memory = psutil.virtual_memory()
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        gpus = [_working_set(memory.total)]
        ram = memory.total - gpus[0] - MACOS  # the two are one memory
    else:
        gpus = [free for free in _nvidia() or _amd() if free > MARGIN + MIB]
        ram = min([memory.available, *container_limits()]) - SYSTEM
    vram, host = "+".join(f"{free // MIB}MiB" for free in gpus) or None, f"{max(ram, SYSTEM // 2) // MIB}MiB"
    none = (
        f"Found no NVIDIA, AMD or Apple GPU with memory free, so planning for --ram {host}. For another, give --vram."
    )
    say(f"This machine has --vram {vram} --ram {host}." if vram else none)
    return vram, host


def container_limits() -> list[int]:
    limits = []
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
            limits.append(int(Path(path).read_bytes()))
    return limits


def _working_set(total: int) -> int:
    """Metal's limit: the one that was set, or else the lowest that a macOS has by default."""
    [limit] = _numbers("sysctl", "-in", "iogpu.wired_limit_mb") or [0]  # -i: macOS 13 has no such key
    return min(limit * MIB or (total * 3 // 4 if total > 36 * GIB else total * 2 // 3), total - MACOS - SYSTEM // 2)


def _nvidia() -> list[int]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shutil.which("nvidia-smi") or visible in ("", "-1"):
        return []
    query = "nvidia-smi", "--format=csv,noheader,nounits"
    unequal = len(set(_numbers(*query, "--query-gpu=memory.total"))) > 1
    if unequal and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise InputError(
            "This machine's GPUs differ in size, and llama.cpp may number them in another order than nvidia-smi. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID here and for llama-server, or give --vram in llama.cpp's order."
        )
    chosen = [[f"--id={gpu.strip()}"] for gpu in visible.split(",")] if visible else [[]]
    return [free * MIB for gpu in chosen for free in _numbers(*query, "--query-gpu=memory.free", *gpu)]


def _amd() -> list[int]:
    """Only the largest, since the others may be built into the processor."""
    totals = CARDS.glob("card*/device/mem_info_vram_total")
    free = [int(total.read_bytes()) - int(total.with_name("mem_info_vram_used").read_bytes()) for total in totals]
    return sorted(free)[-1:]


def _numbers(*command: str) -> list[int]:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=30)
        return [int(line) for line in done.stdout.split()]
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise InputError(f"{command[0]} does not tell the GPU's memory. Give --vram or --ram, not --fit.") from error
