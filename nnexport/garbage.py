"""Importing torch and tracing make millions of objects that last, and a full collection visits them all."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def few_full_collections() -> Iterator[None]:
    """One for about a million new objects. Young objects are collected as often as ever."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, 150))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
