"""What `run` and `predict` feed a result: every item in order, prepared as the samples were."""

import os
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.importing import import_function
from nnexport.loading.messages import explained, listed
from nnexport.loading.raw.items import KINDS, Item, Items, Kind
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
            "--preprocess, or preprocess= in Python."
        )
    preparer.sample_rate, preparer.specs = report.data.sample_rate, specs


def warn_of(preparer: Preparer, *notes: str) -> None:
    for text in (*notes, *preparer.all_warnings()):
        warnings.warn(text, ShownWarning, stacklevel=4)


def python_preparer(values: list[Any], preprocess: Any, own: Processors, report: Report) -> Preparer:
    """For the items of `predict`, which are all of one kind."""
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
    is_path = isinstance(value, PathLike) or (preprocess and isinstance(value, str) and os.path.isfile(value))
    if is_path and Path(value).suffix.lower() in KINDS:
        return KINDS[Path(value).suffix.lower()]
    is_pixels = preprocess and isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    if is_pixels or isinstance(value, bytes | PathLike) or hasattr(value, "getbands"):
        return "picture"
    first = next(iter(value), None) if isinstance(value, list | tuple) else value
    return "text" if isinstance(first, str) else "row"


def _source(value: Any, kind: Kind, origin: str, columns: Sequence[str]) -> Any:
    if kind in ("picture", "recording"):
        return Path(value) if isinstance(value, str | PathLike) else value
    if isinstance(value, Mapping):  # a row of a table, or a pair as transformers' pipelines take it
        names = columns or (list(value) if kind == "row" else ["text"])
        if kind == "text" and "text" in value and ("text_pair" in value or not set(names) <= value.keys()):
            names = [name for name in ("text", "text_pair") if name in value]
        if missing := [name for name in names if name not in value]:
            raise InputError(f"There is no {listed(missing)} in {origin}, which holds {listed(value)}.")
        value = [value[name] for name in names] if kind == "row" or names[1:] else value[names[0]]
    if kind == "row":
        with explained(f"{origin} is no row of numbers", "Give every item in the same form."):
            return np.asarray(value, np.float64)
    texts = value if isinstance(value, list | tuple | np.ndarray) and len(value) == 2 else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"The model takes a text or a pair of texts, and {origin} is a {type(value).__name__}."
        )
    return value if isinstance(value, str) else tuple(value)
