"""What `run` and `predict` feed a result: every item in order, prepared as the samples were."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.importing import import_function
from nnexport.loading.messages import explained, listed
from nnexport.loading.raw.items import Item, Items
from nnexport.loading.raw.media import Kind, kind_of_file
from nnexport.loading.raw.names import PATHS, TEXTS, counts_otherwise, place_of, plain, usual_pair
from nnexport.loading.raw.preparing import Preparer
from nnexport.loading.raw.processors import Processors
from nnexport.progress import ShownWarning
from nnexport.results.records import Report
from nnexport.tensors import TensorSpec


def set_up(preparer: Preparer, report: Report, specs: Sequence[TensorSpec]) -> None:
    """A result folder never makes us run code, so the user's function has to be named again."""
    if report.settings.preprocess and preparer.function is None:
        raise InputError(
            f"The result's samples were prepared by {report.settings.preprocess}. Name it again with "
            "--preprocess."
        )
    preparer.sample_rate, preparer.specs = report.data.sample_rate, specs


def warn_of(preparer: Preparer, *notes: str) -> None:
    for text in (*notes, *preparer.all_warnings()):
        warnings.warn(text, ShownWarning, stacklevel=4)


def python_preparer(values: list[Any], preprocess: Any, own: Processors, report: Report) -> Preparer:
    """For the items of `predict`, which are all of one kind."""
    values = [_named(value, f"item {number}") for number, value in enumerate(values)]
    kind = _kind(values[0], preprocess, own, report)
    items = []
    for number, value in enumerate(values):
        origin = str(value) if kind != "text" and isinstance(value, str | PathLike) else f"item {number}"
        if kind == "row" and _holds_inputs(value, report):
            with explained(f"The inputs of {origin} are not arrays", "Give rows of equal length."):
                items.append(Item(origin, {name: np.asarray(x)[None] for name, x in value.items()}))
        else:
            items.append(Item(origin, _source(value, kind, origin, report.settings.columns)))
    found = Items(Path("The list"), kind, items)
    function = None if preprocess is None else import_function("preprocess", preprocess)
    return Preparer(found, function, None if function else own)


def frame_rows(frame: Any) -> list[dict[Any, Any]]:
    """The rows of a pandas DataFrame, as dicts."""
    _require_distinct(list(frame.columns), "the table")
    return list(frame.to_dict("records"))


def _require_distinct(names: Sequence[Any], origin: str) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"Two values of {origin} have the same name: it holds {listed(names)}. Rename one.")


def _named(value: Any, origin: str) -> Any:
    """A named tuple, a NumPy record, a pandas Series or a database's row, as a dict."""
    if hasattr(value, "_fields"):
        names, values = list(value._fields), list(value)
    elif isinstance(value, np.void) and value.dtype.names:
        names, values = list(value.dtype.names), list(value.item())
    elif hasattr(value, "keys") and not isinstance(value, Mapping):
        names, values = list(value.keys()), list(value)
    else:
        return value
    _require_distinct(names, origin)
    return dict(zip(names, values, strict=True))


def _holds_inputs(value: Any, report: Report) -> bool:
    given = [value.get(x.name) for x in report.inputs] if isinstance(value, Mapping) else [None]
    return all(isinstance(x, list) or getattr(x, "ndim", 0) for x in given)


def _kind(value: Any, preprocess: Any, own: Processors, report: Report) -> Kind:
    """What the model's own files prepare, or else what the value looks like."""
    if _holds_inputs(value, report):
        return "row"
    if own.kinds and preprocess is None:
        return own.kinds[0]
    if report.data.sample_rate:
        return "recording"
    if isinstance(value, Mapping) and preprocess:
        value = _by_name(value, None, "item 0", report.settings.columns)[0]
    is_path = isinstance(value, PathLike) or (preprocess and isinstance(value, str) and os.path.isfile(value))
    if is_path and (kind := kind_of_file(value)):
        return kind
    is_pixels = preprocess and isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    if is_pixels or isinstance(value, bytes | PathLike) or hasattr(value, "getbands"):
        return "picture"
    first = next(iter(value), None) if isinstance(value, list | tuple) else value
    return "text" if isinstance(first, str) else "row"


def _source(value: Any, kind: Kind, origin: str, columns: Sequence[str]) -> Any:
    if kind in ("picture", "recording"):
        if isinstance(value, Mapping) and "sampling_rate" not in value:  # a row of a table of files
            (value, *_) = _by_name(value, kind, origin, columns)
        return Path(value) if isinstance(value, str | PathLike) else value
    if isinstance(value, Mapping):
        values = _by_name(value, kind, origin, columns)
        value = values if kind == "row" or values[1:] else values[0]
    if kind == "row":
        with explained(f"{origin} is no row of numbers", "Give every item in the same form."):
            return np.asarray(value, np.float64)
    texts = value if isinstance(value, list | tuple | np.ndarray) and len(value) == 2 else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"The model takes a text or a pair of texts, and {origin} is a {type(value).__name__}."
        )
    return value if isinstance(value, str) else tuple(value)


def _by_name(value: Mapping[Any, Any], kind: Kind | None, origin: str, columns: Sequence[str]) -> list[Any]:
    """The values that the model takes, in its order. `kind` is None if it is not known yet."""
    keys, values = tuple(map(str, value)), list(value.values())
    if places := _places(keys, kind, tuple(columns)):
        return [values[place] for place in places]
    if columns or kind not in ("row", None):
        wanted = columns or ["text" if kind == "text" else "path"]
        missing = [name for name in wanted if place_of(name, keys, wanted, origin) is None] or wanted
        raise InputError(f"There is no {listed(missing)} in {origin}, which holds {listed(keys)}.")
    raise InputError(
        f"The values of {origin} have names ({listed(keys)}), and the result was made without names, so "
        "their order is unknown. Give lists or an array in the model's order, as DataFrame.to_numpy() "
        "does, or optimize with a table that has a header."
    )


@lru_cache(16)
def _places(keys: tuple[str, ...], kind: Kind | None, columns: tuple[str, ...]) -> list[int]:
    """By the result's columns, or the usual names, or pandas' numbers. The keys' order never matters."""
    choices: list[Sequence[str]] = [] if counts_otherwise(columns, keys) else [columns]
    if kind in ("text", None):  # text_pair is never dropped for the result's one column
        choices = [["text", "text_pair"], *choices, usual_pair(keys), ["text"]]
    usual = {"text": TEXTS, "row": set(), None: TEXTS | PATHS}.get(kind, PATHS)
    lone = [key for key in keys if plain(key) in usual] or (
        keys if kind in ("row", None) and not columns else []
    )
    choices += [lone if len(lone) == 1 else [], [str(n) for n in range(len(keys))]]
    for names in filter(None, choices):
        places = [place_of(name, keys, names, "an item") for name in names]
        if None not in places:
            return cast(list[int], places)
    return []
