"""Indexes all the batches by sample, and checks them.

The check goes through all the data once, so that a bad sample is reported now and not halfway through a run.
"""

import bisect
import math
from collections.abc import Collection, Sequence

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array, RawBatch, cast, chunks, not_finite, read, shapes_of
from nnexport.loading.data.layout import BatchLayout
from nnexport.loading.data.specs import Shape, count_rows
from nnexport.loading.data.trial import Trial
from nnexport.loading.messages import listed
from nnexport.tensors import Batch, TensorSpec

_Extreme = tuple[float, int]  # an input's lowest or highest value, and the sample that holds it

_RAW_PEAK = 100  # normalized pictures stay far below this
_SCALED = 0.75  # the most that is left of the peak after scaling, or after subtracting a mean pixel
_TRAINED_SPREAD = 6  # a BatchNorm's input is near 1 on the kind of data it was trained on


class Dataset:
    """Reads every batch as `layout` says. It holds where the values lie, not the values."""

    def __init__(self, layout: BatchLayout, raws: Sequence[RawBatch], specs: Sequence[TensorSpec]) -> None:
        self.layout = layout
        self.origins: list[str] = []
        self.batches: list[dict[str, Array]] = []
        self.starts = [0]  # the index of each batch's first sample, then the total
        self.left_over = 0
        first = layout.arrays()
        binding = layout.match.binding(layout.raw)
        for raw in raws:
            if layout.match.binding(raw) != binding:
                raise InputError(
                    f"The arguments that are not tensors differ between {layout.raw.origin} and {raw.origin}. "
                    "They become constants of the exported model: make them equal, or tensors."
                )
            arrays = layout.arrays(raw)
            for name, array in arrays.items():
                if array.ndim != first[name].ndim:
                    raise InputError(
                        f"{name} has shape {first[name].shape} in {layout.raw.origin} but {array.shape} in "
                        f"{raw.origin}. Give every batch the same axes."
                    )
            layout.check(raw, specs)
            rows = count_rows(shapes_of(arrays), layout.axes, raw.origin)
            count, rest = divmod(rows, layout.step)
            self.left_over += rest
            if count:
                self.origins.append(raw.origin)
                self.batches.append(arrays)
                self.starts.append(self.starts[-1] + count)

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """The batch that holds a sample, and the sample's first row in it."""
        index = range(len(self))[index]
        batch = bisect.bisect_right(self.starts, index) - 1
        return batch, (index - self.starts[batch]) * self.layout.step

    def place(self, index: int) -> str:
        batch, row = self.locate(index)
        return f"sample {row} of {self.origins[batch]}" if self.layout.axes else self.origins[batch]

    def shapes(self, index: int) -> dict[str, Shape]:
        return self.layout.shapes(self.batches[self.locate(index)[0]])

    def read(self, index: int) -> Batch:
        batch, row = self.locate(index)
        return {
            name: self.cast(read(array, self.layout.axes.get(name), row, row + self.layout.step), name, batch)
            for name, array in self.batches[batch].items()
        }

    def cast(self, values: np.ndarray, name: str, batch: int) -> np.ndarray:
        return cast(values, self.layout.dtypes[name], f"{name} in {self.origins[batch]}")


def checked(dataset: Dataset, typed: Collection[str]) -> Dataset:
    """`typed` are the inputs whose dtype was declared, which is how a user says that raw pixels are meant."""
    ranges = {name: _scan(dataset, name) for name in dataset.batches[0]}
    suspects = _extreme_shapes(dataset)
    for name, (low, high) in ranges.items():
        if np.dtype(dataset.layout.dtypes[name]).kind == "i":  # an index may lie outside its table
            suspects |= {low[1], high[1]}
    for index in sorted(suspects):
        _run(dataset, index)
    for name, (low, high) in ranges.items():
        if name not in typed:
            _check_pixels(dataset, name, low[0], *high)
    return dataset


def _scan(dataset: Dataset, name: str) -> tuple[_Extreme, _Extreme]:
    lowest, highest = (math.inf, 0), (-math.inf, 0)
    for batch, arrays in enumerate(dataset.batches):
        for start, saved in chunks(arrays[name]):
            values = dataset.cast(saved, name, batch)
            if (bad := not_finite(name, values)).any():
                index = _sample_at(dataset, name, batch, start, values, int(bad.argmax()))
                value = saved.flat[bad.argmax()]
                what = (
                    "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else "a value beyond float32"
                )
                raise InputError(
                    f"{name} holds {what} in {dataset.place(index)}. Remove or repair that sample."
                )
            low, high = (
                (float(values.flat[at]), _sample_at(dataset, name, batch, start, values, int(at)))
                for at in (values.argmin(), values.argmax())
            )
            lowest, highest = min(lowest, low), max(highest, high)
    return lowest, highest


def _sample_at(dataset: Dataset, name: str, batch: int, start: int, chunk: np.ndarray, position: int) -> int:
    """The sample that holds a flat position of a chunk, which begins at row `start` of its batch."""
    axis = dataset.layout.axes.get(name)
    row = 0 if axis is None else int(np.unravel_index(position, chunk.shape)[axis]) + (0 if axis else start)
    return min(dataset.starts[batch] + row // dataset.layout.step, dataset.starts[batch + 1] - 1)


def _extreme_shapes(dataset: Dataset) -> set[int]:
    """The first sample, and those that are shortest or longest along any axis."""
    firsts = dataset.starts[:-1]
    sizes = np.array([[n for shape in dataset.shapes(index).values() for n in shape] for index in firsts])
    return {0, *(firsts[batch] for batch in (*sizes.argmin(0), *sizes.argmax(0)))}


def _run(dataset: Dataset, index: int) -> Trial:
    trial = dataset.layout.run(dataset.read(index))
    if not trial.ran:
        shapes = listed(f"{name} {shape}" for name, shape in dataset.shapes(index).items())
        raise InputError(
            f"The model does not run on {dataset.place(index)} ({shapes}): {trial.error}. "
            "Remove that sample, or prepare it as the model's other inputs were."
        )
    return trial


def _check_pixels(dataset: Dataset, name: str, low: float, high: float, brightest: int) -> None:
    """Refuse pictures from 0 to 255, unless the model scales them or was evidently trained on them."""
    shape = dataset.shapes(0)[name]
    has_channels = len(shape) in (4, 5) and bool({1, 3, 4} & {shape[1], shape[-3], shape[-1]})
    is_flattened = (low, high) == (0, 255) and math.prod(shape) >= 256
    if dataset.layout.dtypes[name] not in ("float32", "uint8"):
        return
    if not (is_flattened or (has_channels and low >= 0 and _RAW_PEAK <= high <= 255)):
        return
    trial = _run(dataset, brightest)
    if trial.first_layer_peak.get(name, 0) < _SCALED * high:
        return
    if trial.first_norm_spread is not None and trial.first_norm_spread < _TRAINED_SPREAD:
        return
    raise InputError(
        f"{name} looks like raw 0-255 pixels, and the model does not scale them. Normalize them as in "
        f"training or, if the model takes them raw, say so: --input {_input_flag(dataset, name)}"
    )


def _input_flag(dataset: Dataset, name: str) -> str:
    shapes = [dataset.shapes(index)[name] for index in dataset.starts[:-1]]
    axes = [
        "batch"
        if axis == dataset.layout.axes.get(name)
        else f"axis{axis}"
        if len(set(sizes)) > 1
        else str(sizes[0])
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    ]
    return f"{name}={','.join(axes)}:{dataset.layout.dtypes[name]}"
