"""Each sample's label, where the data has labels, as the number of one of the model's classes."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array, is_numeric, read
from nnexport.loading.data.batches import (
    KeyPath,
    Label,
    arrays_in,
    flat_name,
    is_label,
    is_segmentation,
    listed_keys,
)
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import listed, shown

_NUMBER = re.compile(r"(?:label_)?(\d+(?:[.,]\d*)?(?:e[-+]?\d+)?)")
_WORDNET_ID = re.compile(r"n\d{8}")
_NOT_LABELS = re.compile(r"idx|index|indices|.*mask.*", re.IGNORECASE)


@dataclass
class SampleLabels:
    """`labels[index]` has a row for each of a sample's rows: one, unless a sample is a whole batch."""

    samples: Samples
    arrays: list[Array]  # one for each batch
    names: list[str] | None = None  # of the classes, where they follow from the data
    note: str | None = None

    def __getitem__(self, index: int) -> np.ndarray:
        (batch, row), layout = self.samples.locate(index), self.samples.layout
        if not self.arrays[batch].ndim or (layout.adds_axis and not self.samples.given[batch].labels):
            return read(self.arrays[batch])[None]
        return (
            read(self.arrays[batch], 0, row, row + layout.step) if layout.axes else read(self.arrays[batch])
        )

    def verbatim(self, index: int) -> list[str | list[str]]:
        """The written label of each of a sample's rows, letter for letter; a list for several answers."""
        (batch, row), layout = self.samples.locate(index), self.samples.layout
        labels = self.samples.given[batch].labels
        return [_texts(x.text or "") for x in (labels[row : row + layout.step] if layout.axes else labels)]


def _texts(text: str) -> str | list[str]:
    with suppress(ValueError, RecursionError):
        if text.startswith("[") and all(isinstance(x, str) for x in json.loads(text)):
            return json.loads(text)
    return text


def written_labels(samples: Samples) -> list[Label]:
    """Subfolders' names, or a table's column."""
    found = [label for raw in samples.given for label in raw.labels]
    return found if any(label.text for label in found) else []


def stored_labels(samples: Samples) -> SampleLabels | None:
    """The one array of each batch that forward does not take, and that is named or placed like labels."""
    layout = samples.layout
    unfed = {path: x for path, x in arrays_in(layout.raw.content).items() if path}
    unfed = {path: x for path, x in unfed.items() if path not in layout.match.routes.values()}
    paths = [path for path in unfed if _looks_like_labels(path)]
    paths = paths or [path for path, x in unfed.items() if is_segmentation(path, x)]
    paths = [path for path in paths if flat_name(path).lower() in ("label", "labels")] or paths
    if len(paths) != 1:
        return None
    arrays = [arrays_in(raw.content).get(paths[0]) for raw in samples.given]
    for array, start, stop in zip(arrays, samples.starts, samples.starts[1:], strict=False):
        if array is None or not is_numeric(array.dtype):
            return None
        if layout.axes and not layout.adds_axis and (array.shape or (1,))[0] // layout.step != stop - start:
            return None
    note = f"The task's score takes {listed_keys(paths, '`')} of the data for the labels."
    return SampleLabels(samples, [array for array in arrays if array is not None], note=note)


def _looks_like_labels(path: KeyPath) -> bool:
    name = flat_name(path)
    return not _NOT_LABELS.fullmatch(name) and (is_label(name) or bool(re.fullmatch(r"(arr_)?\d+", name)))


def numbered(samples: Samples, classes: int, names: Sequence[str] | None) -> SampleLabels:
    """Written labels are the model's `names` for its classes, or their numbers."""
    first = {label.text or "": label for label in reversed(written_labels(samples))}
    if "" in first:
        raise InputError(
            f"There is no label at {first[''].origin}. Give every sample one, or add --metric off."
        )
    known = _by_name(names or ())
    numbers = {text: known.get(_plain(text)) for text in first}
    if None in numbers.values():
        numbers = {
            text: _number(text, classes) if n is None or _NUMBER.fullmatch(text) else n
            for text, n in numbers.items()
        }
    unknown = sorted(text for text, number in numbers.items() if number is None)
    in_order = len(unknown) == len(first) == classes and (not names or all(map(_WORDNET_ID.fullmatch, first)))
    if in_order:
        numbers = {text: n for n, text in enumerate(unknown)}
    elif unknown:
        choices = f"{listed(names, 6)}; or their numbers" if names else f"the numbers from 0 to {classes - 1}"
        raise InputError(
            f"The label '{shown(unknown[0])}' at {first[unknown[0]].origin} is none of the model's "
            f"{classes:,} classes, which are {choices}. Rename it, or add --metric off to do without the "
            "task's score."
        )
    note = (
        f"The classes are numbered in sorted order, as torchvision's ImageFolder does: {listed(unknown, 4)}."
    )
    arrays: list[Any] = [np.array([numbers[x.text or ""] for x in raw.labels]) for raw in samples.given]
    return SampleLabels(samples, arrays, *((unknown, note) if in_order else ()))


def has_lists(samples: Samples) -> bool:
    """A .jsonl file may give a sample several labels."""
    return any((label.text or "").startswith("[") for label in written_labels(samples))


def as_written(samples: Samples) -> SampleLabels:
    """Numbers if they all are, or lists of numbers of one length, or else text. An empty label is NaN.

    A task whose labels are text reads them with `verbatim`, where "3.50" is not 3.5.
    """
    texts = [[label.text or "" for label in raw.labels] for raw in samples.given]
    try:
        arrays = [np.array([_value(text) for text in each], float) for each in texts]
    except (ValueError, TypeError):
        arrays = []
    return SampleLabels(
        samples, [*arrays] if len({x.shape[1:] for x in arrays}) == 1 else [*map(np.array, texts)]
    )


def _value(text: str) -> Any:
    return json.loads(text) if text.startswith("[") else text.replace(",", ".") or "nan"


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _by_name(names: Sequence[str]) -> dict[str, int]:
    """ImageNet's names list synonyms, as in "tench, Tinca tinca". A name that two classes share is none."""
    found: list[dict[str, set[int]]] = [defaultdict(set), defaultdict(set)]
    for number, name in enumerate(names):
        found[1][_plain(name)].add(number)
        for synonym in name.split(","):
            found[0][_plain(synonym)].add(number)
    return {key: min(numbers) for key, numbers in (found[0] | found[1]).items() if len(numbers) == 1}


def _number(text: str, classes: int) -> int | None:
    words = {"false": 0, "true": 1} if classes == 2 else {}
    digits = _NUMBER.fullmatch(text.casefold())
    number = float(digits[1].replace(",", ".")) if digits else words.get(text.casefold(), -1)
    return int(number) if 0 <= number < classes and number == int(number) else None
