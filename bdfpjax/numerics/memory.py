"""Giving memory back to the system."""

import ctypes
import gc
import platform
from pathlib import Path

import jax

MAPPED_SHARE = 0.6


def release_freed_memory() -> None:
    """Compiling frees half a gigabyte in small pieces, which glibc would keep but could not use for large arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_room_for_code() -> None:
    """Forget compiled programs before the process runs out of memory mappings, which would abort it.

    On CPU each sampler takes several thousand, and Linux allows 65,530 by default.
    """
    limit = Path("/proc/sys/vm/max_map_count")
    if limit.exists() and Path("/proc/self/maps").read_bytes().count(b"\n") > MAPPED_SHARE * int(limit.read_text()):
        jax.clear_caches()
        gc.collect()
