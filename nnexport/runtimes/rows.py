"""`nnexport run -o OUT.csv` or `OUT.jsonl`: one row for each item, written as it comes."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.results.folder import check_rows_file
from nnexport.results.staging import flush, staging_folder

ROW_SUFFIXES = (".csv", ".jsonl")

_FORMULA = re.compile(r"(?![-+][\d.]+\Z)(\s*[-+=@]|[\t\r])")


def write_rows(rows: Iterator[dict[str, Any]], out: Path, reads: Sequence[Path]) -> tuple[int, list[str]]:
    """The file appears whole or not at all. Returns the number of rows, and their fields."""
    if (first := next(rows, None)) is None:
        raise InputError("The data holds no samples.")
    fields, is_csv, out, count = list(first), out.suffix.lower() == ".csv", out.resolve(), 0
    check = partial(check_rows_file, out, reads, partial(_is_header if is_csv else _has_keys, fields))
    check()
    with staging_folder(out) as folder:
        with (folder / out.name).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            table = csv.writer(file)
            table.writerows([map(_cell, fields)] if is_csv else [])
            for row in chain([first], rows):
                count += 1
                if is_csv:
                    table.writerow(map(_cell, row.values()))
                else:
                    print(json.dumps(_plain(row)), file=file)
        flush(folder / out.name)
        check()  # someone may have saved a file there in the meantime
        (folder / out.name).replace(out)
    return count, fields


def _is_header(fields: list[str], line: str) -> bool:
    return next(csv.reader([line[:10_000]])) == list(map(_cell, fields))


def _has_keys(fields: list[str], line: str) -> bool:
    return isinstance(row := json.loads(line), dict) and list(row) == fields


def _plain(value: Any) -> Any:
    """Arrays become lists, at any depth. JSON has null for what is not finite."""
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    array = np.asarray(value)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return np.where(np.isfinite(array), array, np.array(None)).tolist()
    return value if isinstance(value, str) else array.tolist()


def _cell(value: Any) -> str:
    """What is no text is JSON. An apostrophe keeps a spreadsheet from running a text as a formula."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if (plain := _plain(value)) is None else json.dumps(plain)
