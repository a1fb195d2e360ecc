"""Which columns of a table are fed to the model, and which holds the labels.

The model gets the columns that the user names, or else those that the result was made with, or else those
with a usual name, or else what is left beside the label. What that leaves open is asked for.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.loading.raw import names as usual
from nnexport.loading.raw.media import Kind, kind_of_file
from nnexport.loading.raw.names import place_of, plain
from nnexport.loading.raw.tables import HeaderClues, Table, is_number
from nnexport.results.records import Settings

REMEDY = "Choose with --columns A,B and --label NAME."

_FIRST_ROW = "The first row must name the columns: add such a row, or delete a title above it."
_INDEX = re.compile(r"(Unnamed: [\d.]+)?")  # pandas' index has no name, and this one once it is read again


class Columns(NamedTuple):
    """`--columns` and `--label`. Those that a result was made with apply to any table that has them."""

    fed: Sequence[str] = ()
    label: str | None = None
    stored: Settings | None = None

    def clues(self) -> HeaderClues:
        stored = self.stored or Settings()
        given = [name for name in (*self.fed, self.label) if name]
        words = {plain(x) for x in (*given, *stored.columns, stored.label) if x and not is_number(x)}
        numbers = given if all(map(str.isdecimal, given)) else []
        return HeaderClues(usual.USUAL | words, self.fed or stored.columns, numbers)


BY_NAME = Columns()


class ColumnChoice(NamedTuple):
    names: list[str]  # of all columns; their numbers from 1, without a header
    fed: list[int]
    label: int | None
    kind: Kind
    is_assumed: bool  # whether anything but the user or the result named these columns


def given_columns(
    columns: Sequence[str] | str | None, label: str | None, stored: Settings | None = None
) -> Columns:
    names = columns.split(",") if isinstance(columns, str) else [] if columns is None else columns
    if not isinstance(names, Sequence) or not all(isinstance(x, str) and x.strip() for x in names):
        raise InputError(f"--columns takes the names of columns, as in question,answer, not {columns!r}.")
    if not isinstance(label, str | None):
        raise InputError(f"--label takes the name of one column, not {label!r}.")
    return Columns([name.strip() for name in names], label, stored)


def choose_columns(path: Path, table: Table, given: Columns, takes_text: bool | None) -> ColumnChoice:
    """`takes_text` says whether the model takes only text. It is None if the user's function is given."""
    stored = given.stored or Settings()
    names = table.header or [str(n + 1) for n in range(len(table.columns))]
    if usual.counts_otherwise([*stored.columns, *filter(None, [stored.label])], names):
        stored = Settings()
    chooser = _Chooser(path, table, names, {*given.fed, given.label, *stored.columns, stored.label})
    fed = [chooser.require(name) for name in given.fed] or chooser.recalled(stored.columns, needed=False)
    label = chooser.require(given.label) if given.label else chooser.find(stored.label)
    if given.label and label in fed:
        raise InputError(f"The column {shown(given.label)} of {path} is both fed and the label. {REMEDY}")
    label = None if label in fed else label
    free = [n for n, x in enumerate(names) if table.columns[n] and not _INDEX.fullmatch(x)]
    free = [n for n in free if n != label and n not in fed]
    kind = chooser.kind(fed, free, takes_text)
    fed = fed or chooser.recalled(stored.columns, needed=kind == "row")
    is_assumed = not fed
    fed = fed or chooser.by_usual_name(kind, free)
    free = [n for n in free if n not in fed]
    if label is None:
        label = chooser.label(kind, fed, free)
        is_assumed |= label is not None and not stored.columns  # else `optimize` has said so
    if not fed and kind == "text" and label is None:
        _require_header(path, table.header)
    fed = fed or chooser.left(kind, [n for n in free if n != label])
    if kind != "row" and len(fed) > (2 if kind == "text" else 1):
        takes = "one text or a pair" if kind == "text" else f"one {kind}"
        raise InputError(f"The model takes {takes}, and not {len(fed)} columns. {REMEDY}")
    return ColumnChoice(names, fed, label, kind, is_assumed)


def _require_header(path: Path, header: list[str] | None) -> None:
    """Where no name is known, the first row of a table of text must at least look like a header."""
    if header is None:
        raise InputError(f"{path} has no header to say which column holds the text. {_FIRST_ROW}")
    is_pandas = not header[0] or is_number(header[0])
    is_unsure = not any(header[1:]) or " " in "".join(header)
    if is_unsure and not is_pandas and not usual.USUAL.intersection(map(plain, header)):
        raise InputError(
            f"The first row of {path}, `{listed(filter(None, header))}`, could be a header, a title or a "
            "text. If it is the header, name the text's column with --columns. Otherwise delete the title, "
            "add a header, or save the texts alone as .txt."
        )


@dataclass
class _Chooser:
    """Columns go by their places from 0. Those that are `free` have data, and no role yet."""

    path: Path
    table: Table
    names: list[str]
    wanted: Collection[str | None]

    def find(self, name: str | None) -> int | None:
        return place_of(name, self.names, self.wanted, self.path) if name else None

    def require(self, name: str) -> int:
        if (place := self.find(name)) is None:
            names = listed(filter(None, self.names))
            offer = f"but {names}. {REMEDY}" if self.table.header else "and no header."
            raise InputError(f"{self.path} has no column `{shown(name)}`, {offer} {_FIRST_ROW}")
        return place

    def recalled(self, stored: Sequence[str], needed: bool) -> list[int]:
        """The result's columns. A table without names holds them in their order."""
        found = [self.find(name) is not None for name in stored]
        has_names = not all(is_number(name) for name in self.names if name)
        return list(map(self.require, stored)) if all(found) or (has_names and (needed or any(found))) else []

    def kind(self, fed: list[int], free: list[int], takes_text: bool | None) -> Kind:
        if takes_text:
            return "text"
        for place in fed[:1] or self._named(usual.PATHS, free):
            if kind := kind_of_file(next(iter(self.table.columns[place]), "")):
                return kind
        words = self._words(fed or free)
        if takes_text is None and set(words) - set(self._named(usual.LABELS, free)):
            return "text"
        return "text" if self._named(usual.TEXTS, words) or self._named({"text"}, fed or free) else "row"

    def by_usual_name(self, kind: Kind, free: list[int]) -> list[int]:
        if kind != "text":
            return [] if kind == "row" else self._one(self._named(usual.PATHS, free), "name the files")
        if pair := usual.usual_pair([self.names[n] for n in free]):
            return [self._one(self._named({name}, free), f"be the {name}")[0] for name in pair]
        texts = self._named({"text"}, free) or self._named(usual.TEXTS, self._words(free))
        return self._one(texts, "hold the text")

    def label(self, kind: Kind, fed: list[int], free: list[int]) -> int | None:
        choices = [{"label"}, usual.TEXT_LABELS]
        if kind == "row":  # y is a coordinate beside z
            choices = [{"label"}, usual.LABELS - ({"y"} if self._named({"z"}) else set())]
        elif kind == "recording":
            choices = [{"text"}, *choices, usual.TRANSCRIPTS]
        elif kind == "picture":
            choices += [{"text"}]
        elif tuple(plain(self.names[n]) for n in fed) == usual.QUESTION:
            choices = [{"answer"}, *choices]
        places = next(filter(None, (self._named(names, free) for names in choices)), [])
        return next(iter(self._one(places, "hold the labels")), None)

    def left(self, kind: Kind, free: list[int]) -> list[int]:
        """All the numbers, or the only column of words."""
        unnamed = [n for n, name in enumerate(self.names) if n and not name and self.table.columns[n]]
        if kind == "row" and unnamed:
            raise InputError(f"A column of {self.path} has data and no name. {_FIRST_ROW} {REMEDY}")
        if not (fed := free if kind == "row" else self._one(self._words(free), "hold the text")):
            what = "numbers" if kind == "row" else "text"
            raise InputError(f"{self.path} has no column of {what} to feed. {REMEDY}")
        return fed

    def _named(self, names: Collection[str], among: Sequence[int] | None = None) -> list[int]:
        places = range(len(self.names)) if among is None else among
        return [n for n in places if plain(self.names[n]) in names]

    def _words(self, among: Sequence[int]) -> list[int]:
        return [n for n in among if not all(map(is_number, self.table.columns[n]))]

    def _one(self, places: list[int], role: str) -> list[int]:
        if places[1:]:
            which = listed(self.names[n] for n in places)
            raise InputError(f"The columns {which} of {self.path} could each {role}. {REMEDY} {_FIRST_ROW}")
        return places
