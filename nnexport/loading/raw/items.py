"""What `--data` holds when it is not arrays: a folder of pictures or WAV files, or a table."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.readers import READERS, natural_order
from nnexport.loading.messages import listed, shown
from nnexport.loading.raw.columns import BY_NAME, REMEDY, ColumnChoice, Columns, choose_columns
from nnexport.loading.raw.tables import TABLE_SUFFIXES, Table, read_table

Kind = Literal["picture", "recording", "text", "row"]

_PICTURES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
KINDS: dict[str, Kind] = {**dict.fromkeys(_PICTURES, "picture"), ".wav": "recording"}
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)([eE].*)?")  # unlike 1,234
_WORDS = {"": "nan", "na": "nan", "n/a": "nan", "true": "1", "false": "0"}


class Item(NamedTuple):
    origin: str  # the place, as messages name it
    source: Any  # a file, a text, a pair of texts or a row of numbers
    label: str | None = None
    row: int | None = None  # its number in a table, from 0


@dataclass
class Items:
    """A table's items can be gone through once, and its notes are complete after that."""

    path: Path
    kind: Kind
    items: Iterable[Item]
    notes: list[str] = field(default_factory=list)
    beside_arrays: bool = False  # the folder could also be read as a folder of batches
    columns: list[str] = field(default_factory=list)  # the names of those that are fed


def find_items(
    path: Path, columns: Columns = BY_NAME, takes_text: Callable[[], bool | None] = lambda: None
) -> Items | None:
    """None if `path` holds arrays, or nothing that we know."""
    if path.is_dir():
        return _in_folder(path)
    if path.is_file() and (kind := KINDS.get(path.suffix.lower())):
        return Items(path, kind, [Item(str(path), path)])
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return _in_table(path, columns, takes_text())
    return None


def _in_table(path: Path, columns: Columns, takes_text: bool | None) -> Items:
    table = read_table(path, columns.is_name)
    if not any(table.columns):
        raise InputError(f"{path} holds no text and no numbers. Give one sample on each line or row.")
    chosen, notes = choose_columns(path, table, columns, takes_text), []
    fed = [chosen.names[n] for n in chosen.fed]
    if len(chosen.names) > 1 and [name.lower() for name in chosen.names] != ["text", "label"]:
        label = "no column" if chosen.label is None else shown(chosen.names[chosen.label])
        notes.append(
            f"Of the columns of {path}, fed {listed(fed)}, and took {label} for the labels. {REMEDY}"
        )
    items = _rows(path, table, chosen, notes)
    return Items(path, "text" if chosen.is_text else "row", items, notes, columns=fed if table.header else [])


def _rows(path: Path, table: Table, chosen: ColumnChoice, notes: list[str]) -> Iterator[Item]:
    width, needed, empty, count = len(chosen.names), max(*chosen.fed, chosen.label or 0) + 1, 0, 0
    comma = any(_DECIMAL_COMMA.fullmatch(cell) for n in chosen.fed for cell in table.columns[n])
    for count, (line, cells) in enumerate(table.rows, 1):
        if not any(cells):
            empty += 1
            continue
        if any(cells[width:]) or len(cells) < needed:
            raise InputError(
                f"Line {line} of {path} has {len(cells)} columns, and the table has {width}. Fill in every "
                "column, and put a text that holds the separator or a line break between double quotes."
            )
        place, fed = f"line {line} of {path}", [cells[n] for n in chosen.fed]
        label = None if chosen.label is None else cells[chosen.label]
        if not chosen.is_text:
            values = [_number(cells[n], comma, chosen.names[n], place) for n in chosen.fed]
            yield Item(place, np.array(values), label, count - 1)
        elif any(fed):
            yield Item(place, tuple(fed) if fed[1:] else fed[0], label, count - 1)
        else:
            empty += 1
    if empty == count:
        raise InputError(f"{path} holds no text in {listed(chosen.names[n] for n in chosen.fed)}. {REMEDY}")
    notes += [
        f"Left out {empty:,} rows of {path} that have no {'text' if chosen.is_text else 'numbers'}."
    ] * bool(empty)


def _number(cell: str, comma: bool, column: str, place: str) -> float:
    """An empty cell is a missing value."""
    try:
        return float(_WORDS.get(cell.lower(), cell.replace(".", "?").replace(",", ".") if comma else cell))
    except ValueError:
        raise InputError(
            f"The column {shown(column)} holds '{shown(cell)}' in {place}, which is not a plain number "
            f"such as {'1234,5' if comma else '1234.5'}. {REMEDY} Text needs a tokenizer, or --preprocess."
        ) from None


def _in_folder(folder: Path) -> Items | None:
    files = list(_walk(folder, {folder.resolve()}))
    by_kind = {kind: [x for x in files if KINDS.get(x.suffix.lower()) == kind] for kind in KINDS.values()}
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    arrays = sum(x.parent == folder and x.suffix.lower() in READERS for x in files)
    if len(chosen := by_kind[kind]) <= arrays:
        return None
    inside = [x for x in chosen if x.parent != folder]
    labelled = 2 * len(inside) > len(chosen)
    notes = []
    if labelled and len(inside) < len(chosen):
        notes.append(f"Left out {len(chosen) - len(inside)} {kind}s that are in no class's subfolder.")
    if others := len(files) - len(chosen):
        notes.append(f"Left out {others:,} files of {folder} that are not {kind}s.")
    if not labelled:
        return Items(folder, kind, [Item(str(x), x) for x in chosen], notes, bool(arrays))
    paths = [x.relative_to(folder).parts[:-1] for x in inside]
    # With train/cat and val/cat, or a lone wrapping folder, the classes are one level further down.
    level = 0
    while all(len(parts) > level + 1 for parts in paths) and _is_split({parts[level] for parts in paths}):
        level += 1
    items = [Item(str(x), x, parts[level]) for x, parts in zip(inside, paths, strict=True)]
    return Items(folder, kind, items, notes, bool(arrays))


def _is_split(names: set[str]) -> bool:
    return len(names) == 1 or {x.lower() for x in names} <= {"train", "val", "valid", "validation", "test"}


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Files in natural order, without hidden ones and what archivers add. Links are followed once."""
    try:
        with os.scandir(folder) as found:
            entries = sorted(
                (Path(x.path), x.is_dir()) for x in found if not x.name.startswith((".", "__MAC"))
            )
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    for path, is_folder in sorted(entries, key=lambda entry: natural_order(entry[0])):
        if not is_folder:
            yield path
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            yield from _walk(path, seen)
