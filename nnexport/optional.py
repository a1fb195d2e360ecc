"""A stage that only improves or describes a result may fail. That costs the stage, and never the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nnexport.errors import InputError, first_line

_warnings: ContextVar[list[str] | None] = ContextVar("lost_stages", default=None)


@contextmanager
def optional(stage: str) -> Iterator[None]:
    """Leave the block if it fails, with a warning. The caller sets what holds without it beforehand.

    A refusal and a full disk are the user's to mend, so they pass. So does everything outside `tolerating`.
    """
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        if (warnings := _warnings.get()) is None:
            raise
        _warn(warnings, stage, error)


def _warn(warnings: list[str], stage: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {first_line(error, 160)}"
    warning = f"Left out {stage}, which failed through a bug in nnexport ({cause})."
    if warning not in warnings:  # the model may be captured several times
        warnings.append(warning)


@contextmanager
def tolerating() -> Iterator[None]:
    """One run of a command, which tells its user of `lost_stages`."""
    token = _warnings.set([])
    try:
        yield
    finally:
        _warnings.reset(token)


def lost_stages() -> list[str]:
    """A warning for each stage that has failed in this run."""
    return list(_warnings.get() or ())
