"""Named arrays and their declared shapes: the vocabulary that every stage shares."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Batch = dict[str, np.ndarray]
Runner = Callable[[Batch], Batch]  # a model: its inputs by name, to its outputs by name
Axis = tuple[str, int]  # an input's name, and one of its axes
Dims = tuple[int | str, ...]  # a declared shape: a number is a fixed axis, and a name is a dynamic one
Range = tuple[int, int, int]  # of an axis: the least, the usual and the greatest size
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


def resized_with_lengths(batch: Batch, axes: Sequence[Axis], size: int) -> Batch:
    """`resized`, and where a list of integers may hold each row's length, none is beyond the new size."""
    own, result = batch[axes[0][0]].shape[axes[0][1]], resized(batch, axes, size)
    lists = (name for name, x in batch.items() if x is result[name] and x.ndim <= 1 and x.dtype.kind == "i")
    lengths = [name for name in lists if size < batch[name].max(initial=0) <= own]
    return result | {name: np.asarray(batch[name].clip(None, size)) for name in lengths}


def named_ranges(given: Mapping[str, Range], specs: Sequence[TensorSpec]) -> dict[str, Range]:
    """Those of --shape-range's ranges that are for an axis, by its name. `x_1` also names axis 1 of `x`."""
    names = {f"{x.name}_{n}": size for x in specs for n, size in enumerate(x.shape) if isinstance(size, str)}
    names |= {name: name for name in names.values()}
    return {names[name]: sizes for name, sizes in given.items() if name in names}


def ranges_by_axis(given: Mapping[str, Range], specs: Sequence[TensorSpec]) -> dict[Axis, Range]:
    named = named_ranges(given, specs)
    return {(x.name, n): named[str(size)] for x in specs for n, size in enumerate(x.shape) if size in named}


def digest(batch: Batch) -> str:
    """Equal batches, and no others, have the same."""
    found = hashlib.sha1(usedforsecurity=False)
    for x in batch.values():
        found.update(str(x.shape).encode() + x.tobytes())
    return found.hexdigest()


def is_ascending(x: np.ndarray) -> bool:
    """A list of integers in order, such as the offsets of bags. Out of order it would be invalid."""
    return x.ndim == 1 and x.dtype.kind == "i" and bool((x[:-1] <= x[1:]).all())


@dataclass(frozen=True)
class Padding:
    """An input that hides positions from the model: a mask, or each row's length."""

    name: str
    value: float | None  # what the mask holds at a padded position; None for lengths
    batch_axis: int = 0  # of the mask
    outputs: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the batch's axis, the positions'

    def where(self, inputs: Mapping[str, Any], output: str, shape: Sequence[int]) -> Any:
        """True at the padded positions, ready to broadcast to `shape`. A mask may be a torch tensor."""
        (batch, time), given = self.outputs[output], inputs[self.name]
        if self.value is None:
            padded = np.arange(shape[time]) >= given.reshape(-1, 1)
        else:
            padded = (given == self.value).swapaxes(0, self.batch_axis).reshape(-1, shape[time])
        index = tuple(slice(None) if axis in (batch, time) else None for axis in range(len(shape)))
        return (padded if batch < time else padded.T)[index]
