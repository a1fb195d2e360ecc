"""Batches as the user gave them: arrays, alone or nested in dicts and tuples, and the names they go by."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array
from nnexport.loading.messages import listed

KeyPath = tuple[str | int, ...]

MAX_NESTING = 16
_LABEL = re.compile(r"(.*_)?(labels?|targets?|y|ys|class|classes|gt)(_.*)?|idx|index|indices", re.IGNORECASE)


class Label(NamedTuple):
    """A sample's class as the user wrote it, if there is one, and where."""

    text: str | None
    origin: str


class RawBatch(NamedTuple):
    """Arrays, alone or in dicts and tuples, as the user gave them. `origin` names the place in messages."""

    origin: str
    content: Any
    labels: tuple[Label, ...] = ()  # one for each picture, text or recording that the batch was made from


@dataclass
class RawData:
    """What reading gives, before the model has had a say."""

    batches: list[RawBatch]
    is_table: bool = False  # one batch that holds all the data, and whose first axis counts samples
    notes: list[str] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)  # known only for inputs that were made up
    synthetic: bool = False
    warnings: list[str] = field(default_factory=list)
    sample_rate: int | None = None  # of recordings, after resampling


def is_batch_list(content: Any, input_count: int) -> bool:
    """A list holds batches, unless it can only be the arguments of one call, as [x, labels] is."""
    if not isinstance(content, list):
        return False
    kinds = {(item.ndim, item.dtype.kind) if isinstance(item, Array) else type(item) for item in content}
    if any(isinstance(item, Array) for item in content):
        return len(kinds) == 1 and input_count <= 1
    return True


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """`value` as plain dicts, lists and tuples, with `function` applied to everything else."""
    if depth > MAX_NESTING:
        raise InputError(f"The data is nested over {MAX_NESTING} levels deep. Save a flat dict of arrays.")
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def leaves(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Every array by its path. A container without any array, such as a list of sizes, is one leaf."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = {inner: leaf for key, item in items for inner, leaf in leaves(item, (*path, key)).items()}
    return found if any(isinstance(leaf, Array) for leaf in found.values()) else {path: value}


def arrays_in(value: Any, path: KeyPath = ()) -> dict[KeyPath, Array]:
    return {inner: leaf for inner, leaf in leaves(value, path).items() if isinstance(leaf, Array)}


def flat_name(path: KeyPath) -> str:
    return "_".join(map(str, path))


def is_label(key: str | int) -> bool:
    return bool(_LABEL.fullmatch(str(key)))


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def is_segmentation(path: KeyPath, array: Array) -> bool:
    """Masks with a class for each pixel. An attention mask has fewer axes, or a longer name."""
    return flat_name(path).lower() in ("mask", "masks") and array.ndim > 2 and array.dtype.kind in "biu"


def not_finite(name: str, values: np.ndarray) -> np.ndarray:
    """An additive attention mask may hold minus infinity."""
    bad = np.asarray(~np.isfinite(values))
    if bad.any():
        masked = np.isneginf(values)
        if is_mask(name) or "bias" in name.lower() or (masked | (values == 0)).all():
            return bad & ~masked
    return bad


def lone_input(paths: Iterable[KeyPath]) -> KeyPath | None:
    """The only array, or the only one that is not a label."""
    paths = list(paths)
    if len(paths) > 1:
        paths = [path for path in paths if not is_label(flat_name(path))]
    if len(paths) > 1:
        paths = [path for path in paths if flat_name(path).lower() != "masks"]
    return paths[0] if len(paths) == 1 else None


def listed_keys(paths: Iterable[KeyPath], quote: str = "") -> str:
    """Paths as a message names them: keys, or positions in a tuple."""

    def name(path: KeyPath) -> str:
        return f"item {flat_name(path)}" if isinstance(path[0], int) else quote + flat_name(path) + quote

    return listed(name(path) if path else "one unnamed array" for path in paths)
