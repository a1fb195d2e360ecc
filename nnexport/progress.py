"""What the user is told while a command works."""

import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from itertools import pairwise
from typing import TypeVar, cast

from rich.console import Console

from nnexport.errors import ForTheUser, InputError
from nnexport.formatting import plain
from nnexport.garbage import release_freed_memory
from nnexport.keywords import respelled

T = TypeVar("T")
Progress = Callable[[str], None]

_listener: ContextVar[Progress | None] = ContextVar("progress", default=None)
_stage: ContextVar[str | None] = ContextVar("stage", default=None)
_starts: ContextVar[list[tuple[str, float]] | None] = ContextVar("starts", default=None)

_SECONDS_BETWEEN_LINES = 5
_BUG = "This is a bug in nnexport"


class ShownWarning(ForTheUser, UserWarning):
    """Unlike the libraries' warnings, the command shows it."""


class FallbackWarning(ShownWarning):
    """A result does not run where, or as, it was made to."""


def announce(stage: str) -> None:
    """Say which stage of a long run begins."""
    _tell(stage)
    _stage.set(stage)
    release_freed_memory()
    if (starts := _starts.get()) is not None:
        starts.append((stage, time.monotonic()))


def caution(text: str) -> None:
    """Say at once what the user may want to stop the run for. A command shows warnings only at its end."""
    if _listener.get():
        _tell(respelled(text))
    else:
        warnings.warn(text, ShownWarning, stacklevel=5)


def _tell(text: str) -> None:
    if listener := _listener.get():
        staging = _stage.set(None)  # a failure of the user's own callback is no bug of ours
        listener(text)
        _stage.reset(staging)


def counted(items: Iterable[T], stage: str, total: int | None = None) -> Iterator[T]:
    """`items`, as a stage that says every few seconds how far it is and how long is left."""
    announce(stage)
    total = len(cast(Sized, items)) if total is None else total
    start = told = time.monotonic()
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) > told + _SECONDS_BETWEEN_LINES:
            _tell(
                f"{stage}: {done / total:.0%}, about {math.ceil((now - start) * (total / done - 1))} s left"
            )
            told = now
        yield item


def stage_seconds() -> dict[str, float]:
    """How long each stage of this run has taken so far."""
    seconds: dict[str, float] = {}
    for (stage, start), (_, end) in pairwise([*(_starts.get() or ()), ("", time.monotonic())]):
        seconds[stage] = round(seconds.get(stage, 0) + end - start, 2)
    return seconds


def bug_note(error: BaseException) -> str | None:
    """What `announcing_to` has added to an exception that was not meant to happen."""
    return next((note for note in getattr(error, "__notes__", ()) if note.startswith(_BUG)), None)


@contextmanager
def announcing_to(listener: Progress | None) -> Iterator[None]:
    """Pass each stage on to `listener`, and name the last one in a note on any unexpected exception."""
    if listener is not None and not callable(listener):
        raise InputError(f"progress must be a function that takes a string, not a {type(listener).__name__}.")
    listening, staging, timing = _listener.set(listener), _stage.set("Starting"), _starts.set([])
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        stage = _stage.get()
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch's wording
            raise InputError(
                f'There is not enough memory for the stage "{stage}". Use smaller inputs or batches.'
            ) from error
        if stage and not bug_note(error):
            error.add_note(f'{_BUG}, in the stage "{stage}". Please report it with the traceback.')
        raise
    finally:
        _listener.reset(listening)
        _stage.reset(staging)
        _starts.reset(timing)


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
        with announcing_to(None), warnings.catch_warnings(record=True) as caught, redirect_stdout(sys.stderr):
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
