"""What `--data` holds when it is not arrays: a folder of pictures or WAV files, or a table."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.readers import READERS, natural_order
from nnexport.loading.messages import listed, shown
from nnexport.loading.raw.cells import Numbers, label_in
from nnexport.loading.raw.columns import BY_NAME, REMEDY, ColumnChoice, Columns, choose_columns
from nnexport.loading.raw.media import Kind, kind_of_file
from nnexport.loading.raw.names import PAIRS, plain
from nnexport.loading.raw.tables import TABLE_SUFFIXES, Table, read_table

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum)\s*(:.*|\(.*\))?", re.IGNORECASE)


class Item(NamedTuple):
    origin: str  # the place, as messages name it
    source: Any  # a file, a text, a pair of texts or a row of numbers
    label: str | None = None
    row: int | None = None  # its place among a table's data rows, from 0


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
    if path.is_file() and (kind := kind_of_file(path)):
        return Items(path, kind, [Item(str(path), path)])
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return _in_table(path, columns, takes_text())
    return None


def _in_table(path: Path, columns: Columns, takes_text: bool | None) -> Items:
    table = read_table(path, columns.clues())
    if not any(table.columns):
        raise InputError(f"{path} holds no text and no numbers. Give one sample on each line or row.")
    chosen = choose_columns(path, table, columns, takes_text)
    fed = [chosen.names[n] for n in chosen.fed]
    notes = [f"Left out {_lines(table.title)} of {path}, above the header."] if table.title else []
    is_usual = tuple(map(plain, fed)) in (("text",), *PAIRS)
    others = [plain(name) for n, name in enumerate(chosen.names) if n not in chosen.fed]
    if chosen.is_assumed and (not is_usual or others not in ([], ["label"], ["answer"])):
        label = "no column" if chosen.label is None else shown(chosen.names[chosen.label])
        how = "by its header" if table.header else "by number"
        notes.append(
            f"Of the columns of {path}, {how}, fed {listed(fed)}, and took {label} for the labels. {REMEDY}"
        )
    items: Iterable[Item] = _table_items(path, table, chosen, notes)
    if chosen.kind in ("picture", "recording"):  # a missing file is named before any work is done
        items = list(items)
    return Items(path, chosen.kind, items, notes, columns=fed if table.header else [])


def _table_items(path: Path, table: Table, chosen: ColumnChoice, notes: list[str]) -> Iterator[Item]:
    numbers = Numbers.of((cell for n in chosen.fed for cell in table.columns[n]), table.separator)
    remedy = f"{REMEDY} Text needs a tokenizer, or --preprocess."
    for row, line, cells in _data_rows(path, table, chosen, notes):
        place, fed = f"line {line} of {path}", [cells[n] for n in chosen.fed]
        label = None if chosen.label is None else label_in(cells[chosen.label], place)
        if chosen.kind == "row":
            values = [numbers.read(cells[n], chosen.names[n], place, remedy) for n in chosen.fed]
            yield Item(place, np.array(values), label, row)
        elif chosen.kind == "text":
            yield Item(place, tuple(fed) if fed[1:] else fed[0], label, row)
        elif os.path.isfile(file := path.parent / fed[0].replace("\\", "/")):
            yield Item(f"{file} ({place})", file, label, row)
        else:
            raise InputError(
                f"There is no file {shown(file)}, which {place} names. Paths start from the table's folder."
            )


def _data_rows(
    path: Path, table: Table, chosen: ColumnChoice, notes: list[str]
) -> Iterator[tuple[int, int, list[str]]]:
    """The place, the line and the cells of each row that has something to feed. Other rows keep their place.

    A blank line is an empty row where a line is one cell. Elsewhere it is no row, as it is none to pandas.
    """
    width = max(n + 1 for n, name in enumerate(chosen.names) if name)
    is_list = len(chosen.names) == 1 and path.suffix.lower() != ".jsonl"
    repeats = table.separator and not is_list and not "".join(chosen.names).isdecimal()
    empty, blank, headers = list[int](), list[int](), list[int]()
    last: tuple[int, list[str]] | None = None
    for count, (line, cells) in enumerate(table.rows):
        if not cells and not is_list:
            blank.append(line)
        elif repeats and cells == table.header:  # files were joined
            headers.append(line)
        elif any(cells) and (len(cells) < width or any(cells[len(chosen.names) :])):
            raise InputError(
                f"Line {line} of {path} has {len(cells)} columns, and the first row has {len(chosen.names)}. "
                "Delete titles and footnotes, fill in every column, and put a text that holds the separator "
                "or a line break between double quotes."
            )
        elif any(cells) and (chosen.kind == "row" or any(cells[n] for n in chosen.fed)):
            yield count - len(blank), line, cells
            last = line, cells
        else:
            empty.append(line)
    if last is None:
        raise InputError(f"{path} holds nothing in {listed(chosen.names[n] for n in chosen.fed)}. {REMEDY}")
    _refuse_total(path, table, *last)
    for lines, why in ((empty, "have nothing to feed"), (headers, "repeat the header")):
        if lines:
            notes.append(f"Left out the rows of {path} that {why}: {_lines(lines)}. They count as rows.")
    if blank := [line for line in blank if line < last[0]]:
        notes.append(f"Left out the blank lines of {path}: {_lines(blank)}. They do not count as rows.")


def _refuse_total(path: Path, table: Table, line: int, cells: list[str]) -> None:
    place, first = next((n, cell) for n, cell in enumerate(cells) if cell)
    if table.separator and _TOTAL.fullmatch(first) and table.columns[place].count(first) < 2:
        raise InputError(
            f"The last row of {path}, line {line}, says '{shown(first)}', so it seems to sum up the others. "
            "Delete it, or move it up if it is a sample."
        )


def _lines(numbers: Sequence[int]) -> str:
    return f"line{'s' * (len(numbers) > 1)} {listed(numbers, 5)}"


def _in_folder(folder: Path) -> Items | None:
    files = list(_walk(folder, {folder.resolve()}))
    kinds: list[Kind] = ["picture", "recording"]
    by_kind = {kind: [x for x in files if kind_of_file(x) == kind] for kind in kinds}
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
