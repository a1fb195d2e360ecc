"""What loading's messages share: how names are listed, and how a failure becomes an `InputError`."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nnexport.errors import InputError, first_line

DAMAGED = "It may be truncated or damaged: copy or save it again."


class NeedsTrust(InputError):
    """The file can be opened only by letting it run code."""


def needs_trust(problem: str, remedy: str = "Give the original model instead") -> NeedsTrust:
    return NeedsTrust(
        f"{problem}. {remedy}; or, if you trust the file, add --trust-pickle, which lets it run any code."
    )


def shown(name: object) -> str:
    """`name`, printable and short whatever a file put in it."""
    text = str(name)[:120]
    return text if text.isprintable() else ascii(text)


def listed(names: Iterable[object], limit: int = 8) -> str:
    texts = [shown(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def is_users(filename: str) -> bool:
    """Code that is not ours, torch's or Python's."""
    is_python = filename.startswith(os.path.dirname(traceback.__file__)) and "-packages" not in filename
    packages = (sys.modules[name] for name in ("torch", "nnexport") if name in sys.modules)
    libraries = (f"{folder}{os.sep}" for package in packages for folder in package.__path__)
    return not (is_python or filename.startswith((*libraries, "<")))


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost of `frames` in the user's code, as ` at net.py:7 (`code`)`; empty if there is none.

    The file's folder is left out, since this text goes into reports, which people pass on.
    """
    lines = [
        f" at {os.path.basename(x.filename)}:{x.lineno}" + (f" (`{shown(x.line)}`)" if x.line else "")
        for x in frames
        if is_users(x.filename)
    ]
    return lines[-1] if lines else ""


def raised_at(error: BaseException) -> str:
    return users_line(traceback.extract_tb(error.__traceback__))


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever a damaged file or the user's own code raises into one short message."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise failure(what, error, remedy) from error


def failure(what: str, error: BaseException, remedy: str) -> InputError:
    return InputError(
        f"{what} ({type(error).__name__}: {first_line(error, 200)}){raised_at(error)}. {remedy}"
    )
