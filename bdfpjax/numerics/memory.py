"""Giving memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Compiling frees half a gigabyte in small pieces, which glibc would keep but could not use for large arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
