"""Which columns of a table are fed to the model, and which holds the labels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.loading.raw.tables import Table, is_number
from nnexport.results.records import Settings

REMEDY = "Choose with --columns A,B and --label NAME."

_TEXTS = {"text", "sentence", "review", "content", "comment", "tweet", "message", "body", "document"}
_TEXTS |= {"input", "prompt", "utterance"}
_PAIRS = [("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")]
_PAIRS += [("sentencea", "sentenceb"), ("premise", "hypothesis"), ("question1", "question2")]
_PAIRS += [
    (x, y) for x in ("query", "question") for y in ("passage", "context", "document", "sentence", "text")
]
_LABELS = {"label", "target", "class", "y"}
_TEXT_LABELS = _LABELS | {"category", "sentiment", "intent", "labelid", "labeltext"}
_KNOWN = _TEXTS | _TEXT_LABELS | {name for pair in _PAIRS for name in pair}


class Columns(NamedTuple):
    """`--columns` and `--label`. Those that a result was made with apply to any table that has them."""

    fed: Sequence[str] = ()
    label: str | None = None
    stored: Settings | None = None

    def is_name(self, cell: str) -> bool:
        before = [*self.stored.columns, self.stored.label] if self.stored else []
        given = {_key(name) for name in (*self.fed, self.label, *before) if name and not name.isdigit()}
        return _key(cell) in _KNOWN or _key(cell) in given


BY_NAME = Columns()


class ColumnChoice(NamedTuple):
    names: list[str]  # of all columns; their numbers from 1, without a header
    fed: list[int]
    label: int | None
    is_text: bool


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
    """The user's choice, or else the result's, or else by the columns' names.

    `takes_text` says whether the model has a tokenizer. It is None if the user's function prepares the rows.
    """
    names = table.header or [str(n + 1) for n in range(len(table.columns))]
    keys = {n: _key(name) or name for n, name in enumerate(names) if name and table.columns[n]}
    words = [n for n in keys if not all(map(is_number, table.columns[n]))]

    def find(name: str) -> int | None:
        found = [n for n, x in enumerate(names) if x == name] or [n for n in keys if keys[n] == _key(name)]
        numbered = name.isdecimal() and 0 < int(name) <= len(names)
        return only(found, f"be `{shown(name)}`") if found else int(name) - 1 if numbered else None

    def require(name: str) -> int:
        if (found := find(name)) is None:
            raise InputError(f"{path} has no column `{shown(name)}`, but {listed(names)}. {REMEDY}")
        return found

    def only(found: Sequence[int], role: str) -> int | None:
        if len(found) > 1:
            which = listed(names[n] for n in found)
            raise InputError(f"The columns {which} of {path} could each {role}. {REMEDY}")
        return found[0] if found else None

    stored = given.stored or Settings()
    recalled = stored.columns and (
        None not in map(find, stored.columns) or (table.header and takes_text is False)
    )
    fed = [require(name) for name in given.fed or (stored.columns if recalled else ())]
    label = require(given.label) if given.label else find(stored.label) if stored.label else None
    if label in fed and not given.label:
        label = None
    elif label in fed:
        raise InputError(
            f"The column {shown(names[label or 0])} of {path} is both fed and the label. {REMEDY}"
        )
    free = {n: key for n, key in keys.items() if n not in fed and n != label}
    is_text = takes_text or any(
        keys.get(n) == "text" or (n in words and (takes_text is None or keys[n] in _TEXTS))
        for n in fed or free
    )
    if label is None and table.header:
        usual = _TEXT_LABELS if is_text else _LABELS - ({"y"} if "z" in keys.values() else set())
        named = [n for n in free if free[n] == "label"] or [n for n in free if free[n] in usual]
        label = only(named, "hold the labels")
    elif label is None and is_text and len(keys) == 2:
        label = only([n for n in free if _like_labels(table.columns[n], table.like_prose)], "hold the labels")
    free.pop(-1 if label is None else label, None)
    if not fed and is_text:
        by_key = {key: n for n, key in free.items()}
        pairs = ([by_key[x], by_key[y]] for x, y in _PAIRS if x in by_key and y in by_key)
        texts = [n for n in free if n in words]
        named = [n for n in free if free[n] == "text"] or [n for n in texts if free[n] in _TEXTS] or texts
        fed = next(pairs, []) or [n for n in [only(named, "hold the text")] if n is not None]
    if not (fed := fed if fed or is_text else list(free)):
        raise InputError(f"{path} has no column of {'text' if is_text else 'numbers'} to feed. {REMEDY}")
    if is_text and len(fed) > 2:
        raise InputError(f"The model takes one text or a pair, and not {len(fed)} columns. {REMEDY}")
    return ColumnChoice(names, fed, label, is_text)


def _key(name: str) -> str:
    """A name in any letter case or spacing, singular or plural."""
    key = re.sub(r"[\W_]", "", name.casefold())
    return key[:-1] if key[:-1] in _KNOWN and key.endswith("s") else key


def _like_labels(cells: Sequence[str], like_prose: bool) -> bool:
    """Numbers, or a few words. A first word that never comes again may be the column's name."""
    few = 2 * len(set(cells)) <= len(cells) and cells[0] in cells[1:] and " " not in "".join(cells)
    return all(map(is_number, cells)) or (few and not like_prose)
