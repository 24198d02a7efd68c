"""The device, memory and workers that one verb may use."""

import shutil
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..errors import InputError, SmallGpuError
from ..planning.memory.hardware import container_limits
from .cluster import ray_map
from .workers import Item, Map, ahead, in_threads

CPU = torch.device("cpu")
PROGRAM_BYTES = 500 * 2**20  # Python with its libraries loaded, and a tokenizer


@dataclass(frozen=True)
class Machine:
    device: torch.device = CPU
    max_memory: int | None = None  # bytes, if the user gave a limit
    cluster: Map | None = None

    @property
    def dtype(self) -> torch.dtype:
        return fastest_dtype(self.device)

    @property
    def map(self) -> Map:
        """For passes through the model."""
        return self.cluster or map

    @property
    def map_encoders(self) -> Map:
        return self.cluster or (map if self.device == CPU else in_threads)

    def overlapped(self, items: Iterable[Item]) -> Iterable[Item]:
        """Make the next item while this one is used, if the two would not compete for the same cores."""
        return items if self.device == CPU and not self.cluster else ahead(items)

    def memory(self) -> int:
        """The most that this process may hold, apart from file cache."""
        if self.max_memory:
            return self.max_memory
        return min([psutil.virtual_memory().available + psutil.Process().memory_info().rss, *container_limits()])

    def device_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return min(self.memory(), torch.mps.recommended_max_memory()) if self.device.type == "mps" else self.memory()

    def check_memory(self, needed: int) -> None:
        if needed > (limit := self.memory()):
            raise InputError(
                f"This needs about {gigabytes(needed)} of memory, and "
                + (
                    f"--max-memory allows {gigabytes(limit)}. Raise it."
                    if self.max_memory
                    else f"{gigabytes(limit)} is free. Close other programs, or give a larger --max-memory to use swap."
                )
            )
        if needed > (limit := self.device_memory()):
            raise SmallGpuError(
                f"This needs about {gigabytes(needed)} on the GPU, which has {gigabytes(limit)} free. "
                "Free some, or give --device cpu."
            )


@contextmanager
def open_machine(device: str, max_memory: int | None, ray: str | None) -> Iterator[Machine]:
    """`device` is auto, cpu, cuda or mps."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name in present if present[name])
    if not present[device]:
        raise InputError(f"This PyTorch finds no {device} device. Install a build that has it, or give --device cpu.")
    chosen = torch.device(device)
    if device == "cuda":
        # torch loads its solvers on first use, and fails if two threads get there together.
        torch.linalg.cholesky(torch.ones(1, 1, device=chosen))
        warnings.filterwarnings("ignore", ".*there was no current CUDA context")  # it gives each new thread one itself
    with ray_map(ray, chosen) if ray else nullcontext() as cluster:
        try:
            yield Machine(chosen, max_memory, cluster)
        except torch.OutOfMemoryError as error:
            raise InputError("The GPU ran out of memory. Free some and run again, or give --device cpu.") from error


def fastest_dtype(device: torch.device = CPU) -> torch.dtype:
    """bfloat16 where the processor multiplies it natively."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        able = torch.cpu.get_capabilities()
        native = device == CPU and bool(able.get("avx512_bf16") or able.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def check_disk(needs: Sequence[tuple[Path, int]]) -> None:
    """Of bytes in each folder. Folders on one disk share its space."""
    totals: Counter[int] = Counter()
    for folder, size in needs:
        totals[folder.stat().st_dev] += size
    for folder, _ in needs:
        if (needed := totals[folder.stat().st_dev]) > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"This needs about {gigabytes(needed)} on the disk of {folder}, which has {gigabytes(free)} free. "
                "Free some space, or put the output or LAMQ_CACHE on another disk."
            )


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
