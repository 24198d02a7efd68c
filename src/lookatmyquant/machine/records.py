"""A journal's records as files: a pickle of the nest, its tensors' bytes, and a checksum.

torch.load checks a pickle by running it in Python, which takes longer than a small layer's pass.
"""

import io
import pickle
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

CHUNK = 2**24  # bytes checked at a time
SOUND = zlib.crc32(bytes(4))  # of any bytes that are followed by their own CRC


def write_record(path: Path, record: Any) -> None:
    (pickler := _Pickler(nest := io.BytesIO())).dump(record)
    total = 0
    with path.open("wb") as file:
        for data in (nest.tell().to_bytes(8, "little"), nest.getvalue(), *pickler.storages):
            file.write(data)
            total = zlib.crc32(data, total)
        file.write(total.to_bytes(4, "little"))


def read_record(path: Path, device: torch.device | str) -> Any:
    with path.open("rb") as file:
        return _Unpickler(file, device).load()


def is_sound(path: Path) -> bool:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            total = zlib.crc32(chunk, total)
        return total == SOUND and file.tell() > 8


class _Pickler(pickle.Pickler):
    def __init__(self, nest: io.BytesIO) -> None:
        super().__init__(nest)
        self.storages: list[Any] = []  # as buffers
        self._seen: dict[int, tuple[Any, ...]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._seen:
            x = value.detach().cpu()
            x = x.clone() if x.untyped_storage().nbytes() > x.nbytes else x  # not all of what a view is of
            data, view = _over(x, torch.uint8).numpy().data, (x.storage_offset(), tuple(x.shape), x.stride())
            self._seen[id(value)] = len(self.storages), len(data), x.dtype, view, value.requires_grad
            self.storages.append(data)
        return self._seen[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader, device: torch.device | str) -> None:
        super().__init__(io.BytesIO(file.read(int.from_bytes(file.read(8), "little"))))
        self._file, self._device, self._tensors = file, device, list[Tensor]()

    def find_class(self, module: str, name: str) -> Any:
        """Nothing that could run code."""
        found = vars(torch).get(name) if module == "torch" else None
        if not (isinstance(found, torch.dtype) or found is torch.Size or found is torch.device):
            raise pickle.UnpicklingError(f"a record cannot hold {module}.{name}")
        return found

    def persistent_load(self, described: Any) -> Tensor:
        index, size, dtype, view, requires_grad = described
        if index == len(self._tensors):
            data = torch.empty(size, dtype=torch.uint8)
            if self._file.readinto(data.numpy().data) != size:
                raise OSError(0, "a record is cut short")
            self._tensors.append(_over(data, dtype, *view).to(self._device).requires_grad_(requires_grad))
        return self._tensors[index]


def _over(tensor: Tensor, dtype: torch.dtype, *view: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(tensor.untyped_storage(), *view)
