"""Tunes glibc's allocator for the command's process. The library never changes it."""

import ctypes
import platform

# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 512 << 20, -2: 64 << 20, -3: 32 << 20}


def retain_freed_memory() -> None:
    """By default glibc returns freed blocks to the system, and a forward pass page-faults on them in every layer."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, size)
