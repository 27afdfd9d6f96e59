"""Tunes glibc's allocator for a server whose every request passes through buffers of a megabyte or more."""

import ctypes
import os
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
# By default such a buffer goes back to the kernel when it is freed, and each of its pages faults in again next time.
# mallopt's parameter: (the variable that a user may set instead, value)
_SETTINGS = {
    -8: ("MALLOC_ARENA_MAX", 1),  # a thread's own arena cannot hold a buffer of more than 64 MiB
    -4: ("MALLOC_MMAP_MAX_", 0),
    -1: ("MALLOC_TRIM_THRESHOLD_", 2**30),
}


def keep_freed_memory() -> None:
    for parameter, (variable, value) in _SETTINGS.items():
        if _IS_GLIBC and variable not in os.environ:
            ctypes.CDLL(None).mallopt(parameter, value)


def return_freed_memory() -> None:
    """Gives free memory back to the kernel. A load or a swap leaves far more than requests will use again."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
