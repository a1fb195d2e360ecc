"""Named arrays and their declared shapes: the vocabulary that every stage shares."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Batch = dict[str, np.ndarray]
Runner = Callable[[Batch], Batch]  # a model: its inputs by name, to its outputs by name
Axis = tuple[str, int]  # an input's name, and one of its axes
Dims = tuple[int | str, ...]  # a declared shape: a number is a fixed axis, and a name is a dynamic one
BATCH = "batch"  # the name of the dynamic axis that counts samples


class TensorSpec(NamedTuple):
    """An input or output."""

    name: str
    shape: Dims
    dtype: str

    def __str__(self) -> str:
        """The spelling that `--input` takes."""
        suffix = "" if self.dtype == "float32" else f":{self.dtype}"
        return f"{self.name}={','.join(map(str, self.shape))}{suffix}"


def resized(batch: Batch, axes: Sequence[Axis], size: int) -> Batch:
    """`batch` cut or repeated along `axes`, so that its values stay ones that the model accepts."""
    result = dict(batch)
    for name, axis in axes:
        x = result[name]
        result[name] = np.take(x, np.arange(size), axis=axis, mode="clip" if is_ascending(x) else "wrap")
    return result


def digest(batch: Batch) -> str:
    """Equal batches, and no others, have the same."""
    found = hashlib.sha1(usedforsecurity=False)
    for x in batch.values():
        found.update(str(x.shape).encode() + x.tobytes())
    return found.hexdigest()


def is_ascending(x: np.ndarray) -> bool:
    """A list of integers in order, such as the offsets of bags. Out of order it would be invalid."""
    return x.ndim == 1 and x.dtype.kind == "i" and bool((x[:-1] <= x[1:]).all())
