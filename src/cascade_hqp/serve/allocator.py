"""Configures the C allocator for a long-running server."""

import ctypes
import os
import platform

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def limit_malloc_arenas() -> None:
    """Make all threads share one heap under glibc, unless `MALLOC_ARENA_MAX` is set. Call it before any starts.

    By default each thread gets one of up to eight arenas for each core, and an arena's free memory serves no other.
    Image buffers of varying size then fragment every arena, and resident memory grows for thousands of requests.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
