"""The header and the rows of a .txt, .csv, .tsv or .jsonl file. Rows are read as they are asked for."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from nnexport.errors import InputError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")

Line = tuple[int, str]
Row = tuple[int, list[str]]  # its line's number, and its cells

_HEAD = 1000  # the lines that decide how a file is read
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?|nan|n/?a|[-+]?inf|true|false", re.IGNORECASE)
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*)"\s*')


class Table(NamedTuple):
    header: list[str] | None
    columns: list[list[str]]  # of the first rows, without empty cells
    rows: Iterator[Row]
    like_prose: bool = False  # a space follows the separator, as one follows a comma in a sentence


def read_table(path: Path, is_name: Callable[[str], bool]) -> Table:
    """`is_name` knows the names by which a header is recognized."""
    first = list(islice(rest := _lines(path), _HEAD))
    lines, filled = chain(first, rest), [line.strip() for _, line in first if line.strip()]
    if path.suffix.lower() == ".txt":
        if filled and all("\t" in line for line in filled):
            raise InputError(
                f"Every line of {path} holds a tab, so it seems to be a table, and its labels would be read "
                "as text. Rename it to .tsv. --columns and --label then choose among its columns."
            )
        return _table(["text"], ((n, [line.strip()]) for n, line in lines if line.strip()))
    if path.suffix.lower() == ".jsonl":
        names = list(dict.fromkeys(name for _, fields in _objects(path, iter(first)) for name in fields))
        return _table(names, ((n, [x.get(name, "") for name in names]) for n, x in _objects(path, lines)))
    separator = _separator(filled, is_name)
    tabs = Counter(line.count("\t") for _, line in first if "\t" in line).most_common(1)
    head = list(islice(rows := _split(path, lines, separator, tabs[0][0] if tabs else 0), _HEAD))
    places = [n for n, (_, cells) in enumerate(head) if any(cells)]
    if (at := _header_row([head[n][1] for n in places], is_name)) is None:
        return _table(None, chain(head, rows), all(f"{separator} " in line for line in filled))
    header = head[at := places[at]][1]  # it comes again where files were joined
    return _table(header, (row for row in chain(head[at + 1 :], rows) if row[1] != header))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _table(header: list[str] | None, rows: Iterator[Row], like_prose: bool = False) -> Table:
    head = list(islice(rows, _HEAD))
    width = len(header or max((cells for _, cells in head), key=len, default=()))
    columns = [[cells[n] for _, cells in head if any(cells[n : n + 1])] for n in range(width)]
    return Table(header, columns, chain(head, rows), like_prose)


def _lines(path: Path) -> Iterator[Line]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise InputError(f"{path} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
                yield number, line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _objects(path: Path, lines: Iterator[Line]) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in (x for x in lines if x[1].strip()):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not JSON. Put one object on each line.") from error
        if not isinstance(value, dict | str):
            raise InputError(f'Line {number} of {path} is not an object. Write it as {{"text": "..."}}.')
        fields = (value if isinstance(value, dict) else {"text": value}).items()
        cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields if v is not None}
        yield number, {name.strip().lower(): cell.strip() for name, cell in cells.items()}


def _separator(lines: Sequence[str], is_name: Callable[[str], bool]) -> str:
    """The one that gives the most known names, or else rows of one width. A lone column has none."""
    csv.field_size_limit(2**31 - 1)

    def merit(separator: str) -> tuple[int, int]:
        quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting))
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        names = [sum(map(is_name, cells)) for cells in rows[:5] if len(cells) > 1]
        return max(names, default=0), max(widths.values()) if 2 * widths.total() > len(rows) else 0

    names, alike = merit(best := max("\t;,|", key=merit))
    return best if names or (alike and not is_name(lines[0])) else "\0"


def _split(path: Path, lines: Iterator[Line], separator: str, tabs: int) -> Iterator[Row]:
    """Text is often written between tabs with no quoting, so there a line with all its tabs is a row."""
    for number, line in lines:
        cells = line.rstrip("\n").split(separator)
        cells = [x[1].replace('""', '"') if (x := _QUOTED.fullmatch(cell)) else cell for cell in cells]
        if '"' in line and not (separator == "\t" and len(cells) == tabs + 1):
            following = chain([line], (text for _, text in lines))
            reader = csv.reader(following, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
            except csv.Error as error:  # within one line, the quote is part of the text
                if reader.line_num > 1:
                    raise InputError(
                        f"Line {number} of {path} opens a quote that no cell closes. Put that text between "
                        "double quotes, and double those inside it."
                    ) from error
        if (
            any(cells := [cell.strip() for cell in cells]) or cells[1:]
        ):  # a row of empty cells keeps its number
            yield number, cells


def _header_row(rows: Sequence[list[str]], is_name: Callable[[str], bool]) -> int | None:
    """It has known names, or words above a column of numbers. A narrower title may stand above it."""
    widths = [sum(map(bool, cells)) for cells in rows[:5]]
    places = [n for n, width in enumerate(widths) if width > max(widths[:n], default=0)]
    if named := [n for n in places if any(map(is_name, rows[n]))]:
        return named[-1]
    for n in places[-1:]:
        columns = [column for column in zip(*rows[n:], strict=False) if column[0] and any(column[1:])]
        numeric = [top for top, *rest in columns if all(map(is_number, filter(None, rest)))]
        if not all(map(is_number, numeric)) and all(x[0] in numeric or " " not in x[0] for x in columns):
            return n
        if widths[n] > 2 and list(filter(None, rows[n])) == list(map(str, range(widths[n]))):
            return n  # pandas numbers the columns that have no name
    return None
