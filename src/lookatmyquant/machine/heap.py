"""Handing freed memory back to the system."""

import ctypes
import platform


def release_memory() -> None:
    """glibc keeps the gaps that tensors of up to 32 MB leave, which can add up to a gigabyte within a few layers."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
