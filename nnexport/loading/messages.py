"""What loading's messages share: how names are listed, and how a failure becomes an `InputError`."""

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


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever a damaged file or the user's own code raises into one short message."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} ({type(error).__name__}: {first_line(error, 200)}). {remedy}") from error
