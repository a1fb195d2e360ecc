"""Text and its labels, from a .txt, .csv, .tsv or .jsonl file."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnexport.errors import InputError
from nnexport.loading.messages import listed

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")

Text = str | tuple[str, str]  # a pair is one input of a model that compares two sentences
_Record = tuple[int, list[str]]  # a line's number, and its cells

_TEXT_NAMES = {"text", "sentence", "review", "content", "comment", "tweet", "message", "body", "document"}
_TEXT_NAMES |= {"input", "prompt", "query", "question", "utterance"}
_PAIRS = [("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")]
_PAIRS += [("premise", "hypothesis"), ("question1", "question2"), ("query", "passage")]
_LABEL_NAMES = {"label", "target", "class", "category", "sentiment", "intent", "y", "labelid", "labeltext"}
_KNOWN = _TEXT_NAMES | _LABEL_NAMES | {name for pair in _PAIRS for name in pair}
_TITLE_ROWS = 5  # a header is sought among the first rows
_LONGEST_CELL = 1 << 30


class TextRow(NamedTuple):
    line: int
    text: Text
    label: str | None


def read_texts(path: Path) -> tuple[list[TextRow], list[str]]:
    """The rows that hold text, and notes on what was assumed."""
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in content:
        raise InputError(f"{path} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    lines = [(n, line.strip()) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    rows, notes = [TextRow(n, line, None) for n, line in lines], list[str]()
    if lines and path.suffix.lower() == ".txt":
        blank = lines[-1][0] - len(lines)
        notes += [f"Left out {blank:,} blank lines of {path}."] * bool(blank)
    elif lines:
        is_json = path.suffix.lower() == ".jsonl"
        rows, notes = _rows(path, *(_json_table(path, lines) if is_json else _csv_table(path, content)))
    if not rows:
        raise InputError(f"{path} holds no text. Give one text on each line or row.")
    return rows, notes


def _key(name: str) -> str:
    """A header in any letter case or spacing, singular or plural."""
    key = re.sub(r"[\W_]", "", name.casefold())
    return key[:-1] if key[:-1] in _KNOWN and key.endswith("s") else key


def _json_table(path: Path, lines: Sequence[tuple[int, str]]) -> tuple[list[str] | None, list[_Record]]:
    objects = []
    for number, line in lines:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not JSON. Put one object on each line.") from error
        if not isinstance(value, dict | str):
            raise InputError(f'Line {number} of {path} is not an object. Write it as {{"text": "..."}}.')
        fields = value if isinstance(value, dict) else {"text": value}
        objects.append(
            (number, {_key(k): str(v) for k, v in fields.items() if isinstance(v, str | int | float)})
        )
    header = list(dict.fromkeys(key for _, fields in objects for key in fields))
    return header, [(n, [fields.get(key, "").strip() for key in header]) for n, fields in objects]


def _csv_table(path: Path, content: str) -> tuple[list[str] | None, list[_Record]]:
    """The separator is the one that gives a header with a known name, or else rows of one width."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    if not any(_records(content, usual)):
        return None, []
    tables = [_with_header(list(_records(content, x))) for x in dict.fromkeys((usual, *"\t;,|"))]

    def merit(table: tuple[list[str] | None, list[_Record]]) -> tuple[bool, int, float]:
        header, records = table
        width, count = Counter(len(cells) for _, cells in records).most_common(1)[0] if records else (0, 0)
        share = count / max(len(records), 1)
        return header is not None, len(header or ()), share if width > 1 and share > 0.9 else 0.0

    header, records = max(tables, key=merit)
    if header is None and not merit((header, records))[2]:
        if usual != "\t" or not any(cells[1:] for _, cells in records):  # else some rows lack their label
            records = list(_records(content, "\0"))
    elif header is not None and len(header) == 1:  # in a lone column, a comma is part of the text
        header, records = _with_header(list(_records(content, "\0")))
    width = len(header) if header else Counter(len(cells) for _, cells in records).most_common(1)[0][0]
    for number, cells in records:
        if any(cells[width:]):
            raise InputError(
                f"Line {number} of {path} has {len(cells)} columns, and the others have {width}. "
                "Put a text that holds the separator between double quotes."
            )
    records = [(number, (cells + [""] * width)[:width]) for number, cells in records]
    if header is None and _stands_out(records):
        return records[0][1], records[1:]
    return header, records


def _records(content: str, separator: str) -> Iterator[_Record]:
    """Text is often written between tabs with no quoting, so there a stray quote is part of the text."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader]
    except csv.Error:
        rows = list(
            enumerate(csv.reader(io.StringIO(content), delimiter=separator, quoting=csv.QUOTE_NONE), 1)
        )
    for number, cells in rows:
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _with_header(records: list[_Record]) -> tuple[list[str] | None, list[_Record]]:
    """A title may stand above the header, and the header may come again where files were joined."""
    for index, (_, cells) in enumerate(records[:_TITLE_ROWS]):
        known = sum(_key(cell) in _KNOWN for cell in cells)
        if known > (index > 0 and len(records[0][1]) == len(cells) and all(records[0][1])):
            return cells, [record for record in records[index + 1 :] if record[1] != cells]
    return None, records


def _stands_out(records: Sequence[_Record]) -> bool:
    """Whether the first row is a header of unknown names: a word above numbers, or above a few classes."""
    for first, *rest in zip(*(cells for _, cells in records), strict=True):
        if rest and not _is_number(first) and first not in rest:
            few = len(rest) >= 4 * len(set(rest)) and " " not in "".join(records[0][1])
            if few or all(map(_is_number, rest)):
                return True
    return False


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d*)?", cell))


def _rows(path: Path, header: list[str] | None, records: list[_Record]) -> tuple[list[TextRow], list[str]]:
    if not records:
        return [], []
    columns = list(zip(*(cells for _, cells in records), strict=True))
    names = header or [f"column {n + 1}" for n in range(len(columns))]
    keys = {n: _key(name) for n, name in enumerate(names) if any(columns[n])}
    label = _label_column(path, names, keys)
    texts = _text_columns(path, names, {n: key for n, key in keys.items() if n != label}, columns)
    others = [n for n in keys if n not in texts and 2 * len(set(columns[n])) <= max(len(records), 4)]
    if header is None and len(others) > 1:
        raise InputError(
            f"{listed(names[n] for n in others)} of {path} could each hold the labels. "
            "Add a header that calls the columns text and label."
        )
    label = others[0] if header is None and others else label
    labels = "no column as the labels (name it label)" if label is None else f"{names[label]} as the labels"
    notes = []
    if len(keys) > len(texts) + (label is not None) or {keys[n] for n in texts} - _KNOWN:
        notes.append(f"Read {listed(names[n] for n in texts)} of {path} as the text, and {labels}.")
    rows = [
        TextRow(
            number,
            cells[texts[0]] if len(texts) == 1 else (cells[texts[0]], cells[texts[1]]),
            None if label is None else cells[label],
        )
        for number, cells in records
        if cells[texts[0]]
    ]
    if len(rows) < len(records):
        notes.append(f"Left out {len(records) - len(rows):,} rows of {path} that have no text.")
    return rows, notes


def _label_column(path: Path, names: Sequence[str], keys: dict[int, str]) -> int | None:
    found = [n for n, key in keys.items() if key == "label"]
    found = found or [n for n, key in keys.items() if key in _LABEL_NAMES]
    if len(found) > 1:
        raise _ambiguous(path, [names[n] for n in found], "label")
    return found[0] if found else None


def _text_columns(
    path: Path, names: Sequence[str], keys: dict[int, str], columns: Sequence[Sequence[str]]
) -> list[int]:
    by_key = {key: n for n, key in keys.items()}
    for first, second in _PAIRS:
        if first in by_key and second in by_key:
            return [by_key[first], by_key[second]]
    words = [n for n in keys if not all(_is_number(cell) or not cell for cell in columns[n])]
    prose = [n for n in words if 2 * sum(" " in cell for cell in columns[n]) >= len(columns[n])]
    named = [n for n in words if keys[n] in _TEXT_NAMES]
    found = [n for n in keys if keys[n] == "text"] or (list({*named, *prose}) if named else prose) or words
    if not found:
        raise InputError(f"{path} has no column of text. For a table of numbers, save the arrays as .npz.")
    if len(found) > 1:
        raise _ambiguous(path, [names[n] for n in sorted(found)], "text")
    return found


def _ambiguous(path: Path, names: Sequence[str], role: str) -> InputError:
    return InputError(
        f"{listed(names)} of {path} could each hold the {role}. Call one of them `{role}`, and only one."
    )
