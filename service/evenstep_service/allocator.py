"""Tunes glibc's allocator for a server whose every request passes through buffers of a megabyte or more."""

import ctypes
import os
import platform

# By default such a buffer goes back to the kernel when it is freed, and each of its pages faults in again next time.
# mallopt's parameter: (the variable that a user may set instead, bytes)
_THRESHOLDS = {-3: ("MALLOC_MMAP_THRESHOLD_", 32 << 20), -1: ("MALLOC_TRIM_THRESHOLD_", 256 << 20)}


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, (variable, size) in _THRESHOLDS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, size)
