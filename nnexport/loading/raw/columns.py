"""Which columns of a table are fed to the model, and which holds the labels."""

from collections.abc import Sequence
from typing import NamedTuple

from nnexport.errors import InputError
from nnexport.results.records import Settings


class Columns(NamedTuple):
    """`--columns` and `--label`. Those that a result was made with apply to any table that has them."""

    fed: Sequence[str] = ()
    label: str | None = None
    stored: Settings | None = None


BY_NAME = Columns()


def given_columns(
    columns: Sequence[str] | str | None, label: str | None, stored: Settings | None = None
) -> Columns:
    names = columns.split(",") if isinstance(columns, str) else [] if columns is None else columns
    if not isinstance(names, Sequence) or not all(isinstance(x, str) and x.strip() for x in names):
        raise InputError(f"--columns takes the names of columns, as in question,answer, not {columns!r}.")
    if not isinstance(label, str | None):
        raise InputError(f"--label takes the name of one column, not {label!r}.")
    return Columns([name.strip() for name in names], label, stored)
