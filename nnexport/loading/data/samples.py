"""The samples that a model is captured, calibrated and measured on, and how they are loaded and checked."""

import bisect
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array, Axes, Shape, cast, chunks, count_rows, read_rows
from nnexport.loading.data.batches import RawBatch, RawData, leaves, listed_keys, not_finite
from nnexport.loading.data.binding import ArgumentMatch, Binding, Forward
from nnexport.loading.data.layout import BatchLayout, find_layout
from nnexport.loading.data.readers import read_path
from nnexport.loading.data.specs import check_batch, merge_declared, parse_inputs
from nnexport.loading.data.synthetic import synthetic_data
from nnexport.loading.data.torch_readers import read_python
from nnexport.loading.data.trial import Trial
from nnexport.loading.messages import listed
from nnexport.loading.model import Source
from nnexport.tensors import Batch, TensorSpec

_Extreme = tuple[float, int]  # an input's lowest or highest value, and the sample that holds it

_INCOMPLETE_TRIALS = 256  # a later sample whose NaN reaches an output fails the verdict
_CHANNELS = {1, 3, 4}  # of a picture
_RAW_PEAK = 100  # normalized pictures stay far below this
_SCALED = 0.75  # the most that is left of the peak after scaling, or after subtracting a mean pixel
_TRAINED_SPREAD = 6  # a BatchNorm's input is near 1 on the kind of data it was trained on


class Samples:
    """Single samples, read on demand. Where rows cannot be separated, a sample is one whole batch."""

    def __init__(self, data: RawData, layout: BatchLayout, specs: Sequence[TensorSpec]) -> None:
        self.layout = layout
        self.binding = layout.match.binding(layout.raw)
        self.batch_axes = dict(layout.axes) if layout.independent else {}
        self.specs = [spec._replace(dtype=layout.dtypes[spec.name]) for spec in specs] or None
        self.synthetic = data.synthetic
        self.warnings, self.sample_rate = data.warnings, data.sample_rate
        self.given: list[RawBatch] = []  # with whatever forward does not take, such as labels
        self.incomplete: set[str] = set()  # the inputs in which NaN or infinity marks a missing value
        self.origins: list[str] = []
        self.batches: list[dict[str, Array]] = []
        self.starts = [0]  # the index of each batch's first sample, then the total
        left_over = 0
        first = layout.arrays()
        for raw in data.batches:
            if layout.match.binding(raw) != self.binding:
                raise InputError(
                    f"The arguments that are not tensors differ between {layout.raw.origin} and "
                    f"{raw.origin}. They become constants of the exported model: make them equal, or tensors."
                )
            arrays = layout.arrays(raw)
            for name, array in arrays.items():
                if array.ndim != first[name].ndim:
                    raise InputError(
                        f"{name} has shape {first[name].shape} in {layout.raw.origin} but {array.shape} in "
                        f"{raw.origin}. Give every batch the same axes."
                    )
            check_batch(layout.shapes(arrays), specs, raw.origin)
            rows = count_rows(arrays, layout.axes, raw.origin)
            count, rest = divmod(rows, layout.step)
            left_over += rest
            if count:
                self.given.append(raw)
                self.origins.append(raw.origin)
                self.batches.append(arrays)
                self.starts.append(self.starts[-1] + count)
        self.notes = data.notes + _assumptions(layout, data.is_table, left_over)

    def remade(
        self, batches: list[RawBatch], binding: Binding, axes: Axes, specs: list[TensorSpec]
    ) -> "Samples":
        """Samples that we have made from these, keyed by the names of `binding`. They need no trial."""
        first, independent = batches[0], self.layout.independent
        match = ArgumentMatch(Forward(lambda **inputs: None), {("inputs", x): (x,) for x in binding.paths})
        dtypes = {name: x.dtype.name for name, x in first.content.items()}
        layout = BatchLayout(
            self.layout.module,
            first,
            match,
            dtypes,
            axes=axes if independent else {},
            independent=independent,
        )
        data = RawData(
            batches, synthetic=self.synthetic, warnings=self.warnings, sample_rate=self.sample_rate
        )
        result = Samples(data, layout, specs)
        result.binding, result.notes, result.incomplete = binding, list(self.notes), self.incomplete
        return result

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Batch:
        batch, row = self.locate(index)
        saved = read_rows(self.batches[batch], self.layout.axes, self.layout.step, row)
        return {name: self.cast(values, name, batch) for name, values in saved.items()}

    def shapes(self, index: int) -> dict[str, Shape]:
        return self.layout.shapes(self.batches[self.locate(index)[0]])

    def sizes(self, groups: Mapping[str, Sequence[tuple[str, int]]]) -> dict[str, list[int]]:
        """Every sample's size along each named group of equal axes."""
        shapes = [self.shapes(index) for index in range(len(self))]
        return {name: [shape[x][axis] for shape in shapes] for name, ((x, axis), *_) in groups.items()}

    def stack(self, indices: Sequence[int]) -> Batch:
        """Samples of equal shapes as one batch. An input that a batch shares comes from the first of them."""
        if len(indices) > 1 and not self.batch_axes:
            raise ValueError("samples without a batch axis cannot be stacked")
        samples = [self[index] for index in indices]
        return samples[0] | {
            name: np.concatenate([sample[name] for sample in samples], axis)
            for name, axis in self.batch_axes.items()
        }

    def locate(self, index: int) -> tuple[int, int]:
        """The batch that holds a sample, and the sample's first row in it."""
        index = range(len(self))[index]
        batch = bisect.bisect_right(self.starts, index) - 1
        return batch, (index - self.starts[batch]) * self.layout.step

    def place(self, index: int) -> str:
        batch, row = self.locate(index)
        if self.given[batch].labels and self.layout.axes:
            return self.given[batch].labels[min(row, len(self.given[batch].labels) - 1)].origin
        return f"sample {row} of {self.origins[batch]}" if self.layout.axes else self.origins[batch]

    def cast(self, values: np.ndarray, name: str, batch: int) -> np.ndarray:
        return cast(values, self.layout.dtypes[name], f"{name} in {self.origins[batch]}")


def load_samples(source: Source, data: Any, inputs: Sequence[str] = ()) -> Samples:
    """Read `data`, or make some up if it is None; bind it to `forward`; check that the model runs on it."""
    forward = Forward(source.module.forward)
    specs, dtypes = _declared_inputs(source, forward, inputs)
    raw = synthetic_data(source, specs, dtypes) if data is None else _read(data, len(forward.required))
    dtypes |= raw.dtypes
    layout = find_layout(source, raw, specs, dtypes)
    return _checked(Samples(raw, layout, specs), typed=dtypes)


def _declared_inputs(
    source: Source, forward: Forward, flags: Sequence[str]
) -> tuple[list[TensorSpec], dict[str, str]]:
    """What `--input` and the model's file declare, and those dtypes that were stated outright."""
    given, typed = parse_inputs(flags)
    forward.bind_names([spec.name for spec in given])  # refuses a name that forward does not take
    specs = merge_declared(source.declared or [], given, typed)
    typed |= {spec.name for spec in source.declared or []}
    return specs, {spec.name: spec.dtype for spec in specs if spec.name in typed}


def _read(data: Any, input_count: int) -> RawData:
    if isinstance(data, RawData):
        return data
    if isinstance(data, str | os.PathLike):
        return read_path(Path(data), input_count)
    raw = read_python(data, input_count)
    if not raw.batches:
        raise InputError("The data holds no batches. Give at least one; a generator can be read only once.")
    return raw


def _checked(samples: Samples, typed: Collection[str]) -> Samples:
    """Go through all the data once, so that a bad sample is reported now and not halfway through a run.

    `typed` are the inputs whose dtype was declared, which is how a user says that raw pixels are meant.
    """
    ranges = {name: _scan(samples, name) for name in samples.batches[0]}
    suspects = _extreme_shapes(samples)
    for name, (low, high) in ranges.items():
        if np.dtype(samples.layout.dtypes[name]).kind == "i":  # an index may lie outside its table
            suspects |= {low[1], high[1]}
    for index in sorted(suspects):
        _run(samples, index)
    for name, (low, high) in ranges.items():
        if name not in typed:
            _check_pixels(samples, name, low[0], *high)
    return samples


def _scan(samples: Samples, name: str) -> tuple[_Extreme, _Extreme]:
    lowest, highest = (math.inf, 0), (-math.inf, 0)
    incomplete: set[int] = set()
    for batch, arrays in enumerate(samples.batches):
        for start, saved in chunks(arrays[name]):
            values = samples.cast(saved, name, batch)
            if (bad := not_finite(name, values)).any():
                if (overflows := bad & np.isfinite(saved)).any():
                    index = _sample_at(samples, name, batch, start, values, int(overflows.argmax()))
                    raise InputError(
                        f"{name} holds a value beyond float32 in {samples.place(index)}. Remove or repair "
                        "that sample."
                    )
                holders = _sample_at(samples, name, batch, start, values, np.flatnonzero(bad))
                incomplete.update(np.unique(holders).tolist())
                values = np.where(bad, 0, values)
            low, high = (
                (float(values.flat[at]), _sample_at(samples, name, batch, start, values, int(at)))
                for at in (values.argmin(), values.argmax())
            )
            lowest, highest = min(lowest, low), max(highest, high)
    for index in sorted(incomplete)[:_INCOMPLETE_TRIALS]:
        _check_filled_in(samples, name, index)
        samples.incomplete.add(name)
    return lowest, highest


def _check_filled_in(samples: Samples, name: str, index: int) -> None:
    """NaN and infinity may mark missing values, if the model replaces them."""
    trial = samples.layout.run(samples[index])
    floats = [y for y in trial.outputs if y.is_floating_point()]
    reaches_a_layer = not math.isfinite(trial.first_layer_peak.get(name, 0))  # an argmax would hide it
    stays = any((y.isnan() | y.isposinf()).any() for y in floats) if floats else reaches_a_layer
    if stays or not trial.ran:
        raise InputError(
            f"{name} holds {'NaN' if np.isnan(samples[index][name]).any() else 'infinity'} in "
            f"{samples.place(index)}, and the model does not replace it. Remove or repair that sample. If "
            f"it marks a missing value, fill it in first in forward, as `{name}.nan_to_num(0, 0, 0)` does."
        )


def _sample_at(samples: Samples, name: str, batch: int, start: int, chunk: np.ndarray, position: Any) -> Any:
    """The sample that holds each flat position of a chunk, which begins at row `start` of its batch."""
    axis = samples.layout.axes.get(name)
    row = 0 if axis is None else np.unravel_index(position, chunk.shape)[axis] + (0 if axis else start)
    return np.minimum(
        samples.starts[batch] + row // samples.layout.step, samples.starts[batch + 1] - 1
    ).tolist()


def _extreme_shapes(samples: Samples) -> set[int]:
    """The first sample, and those that are shortest or longest along any axis."""
    firsts = samples.starts[:-1]
    sizes = np.array([[n for shape in samples.shapes(index).values() for n in shape] for index in firsts])
    return {0, *(firsts[batch] for batch in (*sizes.argmin(0), *sizes.argmax(0)))}


def _run(samples: Samples, index: int) -> Trial:
    trial = samples.layout.run(samples[index])
    if trial.own_fault:
        raise InputError(trial.own_fault)
    if not trial.ran:
        shapes = listed(f"{name} {shape}" for name, shape in samples.shapes(index).items())
        raise InputError(
            f"The model does not run on {samples.place(index)} ({shapes}): {trial.error}. "
            "Remove that sample, or prepare it as the model's other inputs were."
        )
    return trial


def _check_pixels(samples: Samples, name: str, low: float, high: float, brightest: int) -> None:
    """Refuse pictures from 0 to 255, unless the model scales or normalizes them, or was trained on them."""
    shape = samples.shapes(0)[name]
    has_channels = len(shape) in (4, 5) and bool(_CHANNELS & {shape[1], shape[-3], shape[-1]})
    is_flattened = (low, high) == (0, 255) and math.prod(shape) >= 256
    if samples.layout.dtypes[name] not in ("float32", "uint8"):
        return
    if not (is_flattened or (has_channels and low >= 0 and _RAW_PEAK <= high <= 255)):
        return
    spread = np.linspace(0, len(samples) - 1, 9).astype(int).tolist()
    if np.median([samples[index][name].max() for index in spread]) < _RAW_PEAK:  # only a few are bright
        return
    trial = _run(samples, brightest)
    if trial.is_normalized or trial.first_layer_peak.get(name, 0) < _SCALED * high:
        return
    if trial.first_norm_spread is not None and trial.first_norm_spread < _TRAINED_SPREAD:
        return
    raise InputError(
        f"{name} looks like raw 0-255 pixels, and the model does not scale them. Normalize them as in "
        f"training or, if the model takes them raw, say so: --input {_input_flag(samples, name)}"
    )


def _input_flag(samples: Samples, name: str) -> str:
    """It declares the dtype. Only the channels get a number, so the picture's size can stay dynamic."""
    if declared := [spec for spec in samples.specs or () if spec.name == name]:
        return f"{name}={','.join(map(str, declared[0].shape))}:{declared[0].dtype}"
    axes = [str(n) if n in _CHANNELS else f"{name}_{axis}" for axis, n in enumerate(samples.shapes(0)[name])]
    if name in samples.layout.axes:
        axes[samples.layout.axes[name]] = "batch"
    return f"{name}={','.join(axes)}:{samples.layout.dtypes[name]}"


def _assumptions(layout: BatchLayout, is_table: bool, left_over: int) -> list[str]:
    notes = []
    if ignored := [path for path in leaves(layout.raw.content) if path not in layout.match.routes.values()]:
        notes.append(
            f"Did not feed {listed_keys(ignored, '`')}: forward does not need "
            f"{'them' if ignored[1:] else 'it'}. To feed an optional argument, name it with --input."
        )
    forward = layout.match.forward
    for (argument, *_), source in layout.match.routes.items():
        by_position = len(source) == 1 and isinstance(source[0], int) and source[0] > 0
        if by_position and argument in forward.named and argument not in forward.required:
            notes.append(
                f"Took {listed_keys([source])} of each batch for the optional argument {argument}. "
                "If it holds labels, leave it out."
            )
    if layout.adds_axis:
        notes.append("The data has no batch axis, so each array was read as one sample.")
    if not layout.independent:
        size = f" of {layout.step}" if layout.axes else ""
        notes.append(
            f"The model's batch size is fixed or its rows depend on each other, so whole batches{size} "
            "count as samples."
        )
    elif is_table and (moved := [f"axis {axis} of {name}" for name, axis in layout.axes.items() if axis]):
        doubt = " If its first axis counts samples, swap the two." if all(layout.axes.values()) else ""
        notes.append(
            f"The model counts samples along {listed(moved)}, not the first axis, and the data was read "
            f"that way.{doubt}"
        )
    if left_over:
        notes.append(f"Left out {left_over} rows that do not fill a batch of {layout.step}.")
    return notes
