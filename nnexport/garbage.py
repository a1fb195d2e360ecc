"""When memory that is no longer used is collected, and given back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = platform.libc_ver()[0] == "glibc"


@contextmanager
def few_full_collections() -> Iterator[None]:
    """Importing torch and tracing make millions of objects that last, and a full collection visits them all.

    This leaves one for about a million new objects. Young objects are collected as often as ever.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, 150))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def release_freed_memory() -> None:
    """glibc keeps what the last stage freed for small blocks, so the next large ones would come on top."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
