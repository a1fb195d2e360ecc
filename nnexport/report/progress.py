"""What the user is told while a command works."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar

from rich.console import Console

from nnexport.report.terminal import plain

Progress = Callable[[str], None]

_listener: ContextVar[Progress | None] = ContextVar("progress", default=None)


class ShownWarning(UserWarning):
    """Unlike the libraries' warnings, the command shows it."""


class FallbackWarning(ShownWarning):
    """A result for a GPU runs on the CPU."""


def announce(stage: str) -> None:
    """Say which stage of a long run begins."""
    if listener := _listener.get():
        listener(stage)


@contextmanager
def announcing_to(listener: Progress | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def working() -> Iterator[Progress]:
    """Silence libraries, and keep standard output free of what they or the user's code print.

    Progress is plain lines, because a spinner's thread would disturb the timings.
    """
    start = time.monotonic()
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught, redirect_stdout(sys.stderr):
            yield lambda step: print_to_stderr(f"[{time.monotonic() - start:3.0f} s] {step}", "dim")
        for text in dict.fromkeys(str(x.message) for x in caught if issubclass(x.category, ShownWarning)):
            print_to_stderr(f"Warning: {text}", "yellow")
    finally:
        logging.disable(logging.NOTSET)
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def print_to_stderr(message: str, style: str = "") -> None:
    Console(stderr=True).print(plain(message, style), soft_wrap=True)
