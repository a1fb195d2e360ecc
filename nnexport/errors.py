"""The errors and the warning that users are meant to see."""

from nnexport.keywords import respelled


class ForTheUser(Exception):
    """Its message names options as the user gives them: as flags, or as keyword arguments."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(respelled(x) if isinstance(x, str) else x for x in arguments))


class InputError(ForTheUser, ValueError):
    """The model, data or options cannot be used. The message gives the cause and the remedy (exit 2)."""


class DriftWarning(ForTheUser, UserWarning):
    """The result was written, but it is over its budget or failed verification (exit 1)."""


def first_line(error: BaseException, limit: int = 300) -> str:
    """A library's exception, cut down to what fits inside one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
