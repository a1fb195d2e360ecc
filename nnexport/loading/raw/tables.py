"""The header and the rows of a .txt, .csv, .tsv or .jsonl file. Rows are read as they are asked for."""

import csv
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.loading.raw.names import plain

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")

Line = tuple[int, str]
Row = tuple[int, list[str]]  # its line's number, and its cells; a blank line has none

_HEAD = 1000  # the lines that decide how a file is read
_NO_SEPARATOR = "\0"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?|nan|n/?a|[-+]?inf|true|false", re.IGNORECASE)
_WHOLE = re.compile(r"-?\d{1,18}")
_FRACTION = re.compile(r"[-+]?\d*([.,]\d+|([.,]\d+)?e[-+]?\d+)", re.IGNORECASE)
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*)"\s*')


class Table(NamedTuple):
    header: list[str] | None
    columns: list[list[str]]  # of the first rows, without empty cells
    rows: Iterator[Row]
    separator: str | None = None  # None for .txt and .jsonl
    title: Sequence[int] = ()  # the lines above the header


class HeaderClues(NamedTuple):
    """What tells a header from data."""

    names: Collection[str]  # the usual ones and the user's, as `plain` spells them
    fed: Sequence[str]  # the columns that the user chose, now or for the result
    numbers: Sequence[str]  # what --columns and --label give, if that is all numbers

    def count_in(self, cells: Sequence[str]) -> int:
        return sum(plain(cell.strip()) in self.names for cell in cells)


def read_table(path: Path, clues: HeaderClues) -> Table:
    first = list(islice(rest := _lines(path), _HEAD))
    lines = chain(first, rest)
    if path.suffix.lower() == ".txt":
        if {"\t" in line.strip() for _, line in first if line.strip()} == {True}:
            raise InputError(
                f"Every line of {path} holds a tab, so it seems to be a table, and its labels would be read "
                "as text. Rename it to .tsv. --columns and --label then choose among its columns."
            )
        return _table(["text"], ((n, [line.strip()] if line.strip() else []) for n, line in lines))
    if path.suffix.lower() == ".jsonl":
        return _json_table(path, first, lines)
    separator, width = _layout(first, clues)
    rows = dropwhile(lambda row: not any(row[1]), _split(path, lines, separator, width))
    head = list(islice(rows, _HEAD))
    at = _below_title([cells for _, cells in head], clues)
    if not head or not _is_header(path, head[at], [x for _, x in head[at + 1 :]], clues):
        return _table(None, chain(head, rows), separator)
    if separator == _NO_SEPARATOR and head[1:]:
        _refuse_title(path, head[0][1][0], "".join(head[1][1]), clues)
    table = _table(head[at][1], chain(head[at + 1 :], rows), separator)
    return table._replace(title=[line for line, cells in head[:at] if any(cells)])


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _table(header: list[str] | None, rows: Iterator[Row], separator: str | None = None) -> Table:
    head = list(islice(rows, _HEAD))
    width = len(header or next((cells for _, cells in head), ()))
    data = [cells for _, cells in head if width == 1 or cells != header]
    columns = [[cells[n] for cells in data if any(cells[n : n + 1])] for n in range(width)]
    return Table(header, columns, chain(head, rows), separator)


def _lines(path: Path) -> Iterator[Line]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for number, line in enumerate(_with_plain_ends(file), 1):
                if "\0" in line:
                    raise InputError(f"{path} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
                yield number, line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _with_plain_ends(lines: Iterable[str]) -> Iterator[str]:
    """On Windows, the `csv` module and pandas end a line in CR CR LF if they write to a file in text mode."""
    for before, line in pairwise(chain([""], lines)):
        if not (before.endswith("\r") and line == "\r\n"):
            yield line.rstrip("\r\n") + "\n" * line.endswith(("\r", "\n"))


def _json_table(path: Path, first: list[Line], lines: Iterator[Line]) -> Table:
    """Two spellings of a key are one column, unless an object has both, as with `T` and `t`."""
    objects = [_fields(path, *line) for line in first if line[1].strip()]
    distinct = set[str]()
    for keys in map(sorted, (map(plain, fields) for fields in objects)):
        distinct.update(key for key, following in pairwise(keys) if key == following)

    def column(name: str) -> str:
        return name if plain(name) in distinct else plain(name)

    def cells(number: int, line: str) -> list[str]:
        fields = {column(name): cell for name, cell in _fields(path, number, line).items()}
        return [fields.get(key, "") for key in names]

    names = dict[str, str]()
    for name in chain.from_iterable(objects):
        names.setdefault(column(name), name)
    return _table(list(names.values()), ((n, cells(n, line) if line.strip() else []) for n, line in lines))


def _fields(path: Path, number: int, line: str) -> dict[str, str]:
    try:
        value = json.loads(line, parse_float=Decimal)  # which keeps 3.50 as it was written
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"Line {number} of {path} is not JSON. Put one object on each line.") from error
    if not isinstance(value, dict | str):
        raise InputError(f'Line {number} of {path} is not an object. Write it as {{"text": "..."}}.')

    def cell(x: object) -> str:
        if isinstance(x, str | Decimal):
            return str(x).strip()
        return "" if x is None else json.dumps(x, default=float, ensure_ascii=False)

    return {name: cell(x) for name, x in (value if isinstance(value, dict) else {"text": value}).items()}


def _layout(lines: Sequence[Line], clues: HeaderClues) -> tuple[str, int]:
    """The separator and the width. The best gives the header known names, and most rows its width."""
    csv.field_size_limit(2**31 - 1)

    def merit(separator: str) -> tuple[int, int, int]:
        rows = list[list[str]]()
        with suppress(csv.Error):
            reader = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True)
            rows.extend(cells for cells in reader if "".join(cells).strip())
        header = rows[_below_title(rows, clues)] if rows else []
        known, width = clues.count_in(header), len(header)
        if width == 1 and not known and all(len(cells) > 2 for cells in rows[len(rows) // 2 :]):
            width = len(rows[-1])  # a title stands above it, and the message about its width will say so
        return known, sum(len(cells) == width > 1 for cells in rows), width

    merits = {separator: merit(separator) for separator in "\t;|,"}  # a comma may be a decimal mark
    best = max(merits, key=lambda separator: merits[separator][:2])
    return best if (width := merits[best][2]) > 1 else _NO_SEPARATOR, width


def _split(path: Path, lines: Iterator[Line], separator: str, width: int) -> Iterator[Row]:
    """The `csv` module reads quoted cells. A quote that it cannot read is part of the text."""
    ahead = deque[Line]()  # the lines that it has seen, and that belong to no row yet

    def texts() -> Iterator[str]:
        yield from [line for _, line in ahead]
        for line in lines:
            ahead.append(line)
            yield line[1]

    while (line := next(texts(), None)) is not None:
        number = ahead[0][0]
        reader = csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, count = next(reader), reader.line_num
        except csv.Error as error:
            cells, count = [_unquoted(cell) for cell in line.split(separator)], 1
            if reader.line_num > 1 and (separator, len(cells)) != ("\t", width):  # tabs need no quoting
                raise _stray_quote(path, number, "no cell closes") from error
        tabs = {ahead.popleft()[1].count("\t") for _ in range(count)}
        if count > 1 and separator == "\t" and tabs == {width - 1}:
            raise _stray_quote(path, number, f"joins {count} lines, though each could be a row")
        yield number, [cell.strip() for cell in cells] if line.strip(" \n") else []


def _unquoted(cell: str) -> str:
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell


def _stray_quote(path: Path, line: int, fault: str) -> InputError:
    return InputError(
        f"Line {line} of {path} opens a quote that {fault}. Put that text between double quotes and double "
        "those inside it, or save the table as .jsonl."
    )


def _below_title(rows: Sequence[list[str]], clues: HeaderClues) -> int:
    """Where the table begins. A title is lone cells above a wider row that has a known name and no number."""
    place = next((n for n, cells in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
    if not place or not clues.count_in(rows[place]) or any(map(is_number, rows[place])):
        return 0
    is_list = any(len(cells) == 1 for cells in rows[place:])  # of texts, one of which holds the separator
    return 0 if is_list and clues.count_in(rows[0]) else place


def _refuse_title(path: Path, first: str, second: str, clues: HeaderClues) -> None:
    """Above a lone column, a title such as `Reviews` may spell a usual name. The next line shows it."""
    is_respelled = first != plain(first) and first not in clues.fed and clues.count_in([first])
    if is_respelled and second != first and (not second or clues.count_in([second])):
        raise InputError(
            f"The first row of {path}, `{shown(first)}`, could be a header or a title. If it is the header, "
            "name it with --columns. Otherwise delete the title."
        )


def _is_header(path: Path, top: Row, below: list[list[str]], clues: HeaderClues) -> bool:
    """The first row is the header, unless it holds numbers or the columns were given by number."""
    (line, cells), numbers = top, clues.numbers
    names, firsts = [x for x in cells if x], [row[0] for row in below if row]
    has_index = not cells[0] and firsts == _counted(firsts)
    if (has_index or names == _counted(names)) and set(numbers) <= set(names):  # as pandas writes it
        if not cells[0] or names[2:]:
            return True
        data = [cell for row in below for cell in row if cell]
        if not all(map(is_number, data)) or not any(cell.lstrip("-").isdecimal() for cell in data):
            return True  # among words or fractions, 0 and 1 are no data
        if not numbers:
            raise InputError(
                f"Line {line} of {path} ({listed(names)}) could be data, or the header that pandas gives "
                "to columns without names. Begin the file with a row of names."
            )
    if set(clues.fed) <= set(names) and set(clues.fed) - set(map(str, range(1, len(cells) + 1))):
        return True  # a name may be a number that no column has, such as a year
    has_name, has_number = clues.count_in(names) > 0, any(map(is_number, names))
    columns = list(zip(cells, *(row for row in below if any(row)), strict=False))
    if not numbers:
        if _could_be_names(names, columns):
            raise InputError(
                f"Line {line} of {path} ({listed(names)}) could be data, or a header of numbers. If it is "
                "the header, name the model's columns with --columns, or put names in its place. "
                "Otherwise begin the file with a row of names."
            )
        return has_name or not has_number
    above_numbers = any(x and rest and all(map(is_number, rest)) for x, *rest in columns)
    if not has_number and (has_name or above_numbers):
        raise InputError(
            f"Line {line} of {path} seems to be a header, and a table that has one is read by name. "
            f"Choose among {listed(names)}, with --columns and --label."
        )
    return False


def _could_be_names(first: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Distinct whole numbers: a run of places or of years in any order, or above a column of fractions."""
    if not all(map(_WHOLE.fullmatch, first)) or len(numbers := set(map(int, first))) < len(first):
        return False
    start = min(numbers, default=0)
    is_run = len(numbers) > 2 and max(numbers) - start < len(numbers) and (start == 0 or start >= 1000)
    filled = ([cell for cell in rest if cell] for name, *rest in columns if name)
    return is_run or any(cells and all(map(_FRACTION.fullmatch, cells)) for cells in filled)


def _counted(cells: Sequence[str]) -> list[str]:
    return [str(n) for n in range(len(cells))]
