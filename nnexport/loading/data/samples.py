"""The samples that a model is captured, calibrated and measured on, and the steps that load them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import RawData, listed_keys
from nnexport.loading.data.binding import Forward
from nnexport.loading.data.dataset import Dataset, checked
from nnexport.loading.data.layout import find_layout
from nnexport.loading.data.readers import read_path
from nnexport.loading.data.specs import merge_declared, parse_inputs
from nnexport.loading.data.synthetic import synthetic_data
from nnexport.loading.data.torch_readers import read_python
from nnexport.loading.messages import listed
from nnexport.loading.model import Source
from nnexport.tensors import Batch, TensorSpec


class Samples:
    """Single samples, read on demand. Where rows cannot be separated, a sample is one whole batch."""

    def __init__(
        self, dataset: Dataset, specs: list[TensorSpec] | None, synthetic: bool, notes: list[str]
    ) -> None:
        layout = dataset.layout
        self._dataset = dataset
        self.binding = layout.match.binding(layout.raw)
        self.batch_axes = dict(layout.axes) if layout.independent else {}
        self.specs = specs
        self.synthetic = synthetic
        self.notes = notes

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Batch:
        return self._dataset.read(index)

    def shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        return self._dataset.shapes(index)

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


def load_samples(source: Source, data: Any, inputs: Sequence[str] = ()) -> Samples:
    """Read `data`, or make some up if it is None; bind it to `forward`; check that the model runs on it."""
    forward = Forward(source.module)
    specs, dtypes = _declared_inputs(source, forward, inputs)
    raw = synthetic_data(source, specs, dtypes) if data is None else _read(data, len(forward.required))
    dtypes |= raw.dtypes
    layout = find_layout(source, raw, specs, dtypes)
    dataset = checked(Dataset(layout, raw.batches, specs), typed=dtypes)
    specs = [spec._replace(dtype=layout.dtypes[spec.name]) for spec in specs]
    return Samples(dataset, specs or None, data is None, raw.notes + _assumptions(dataset, raw.is_table))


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
    if isinstance(data, str | os.PathLike):
        return read_path(Path(data), input_count)
    raw = read_python(data, input_count)
    if not raw.batches:
        raise InputError("The data holds no batches. Give at least one; a generator can be read only once.")
    return raw


def _assumptions(dataset: Dataset, is_table: bool) -> list[str]:
    layout, notes = dataset.layout, []
    if ignored := layout.match.ignored(layout.raw):
        notes.append(
            f"Ignored {listed_keys(ignored, '`')}: forward does not need {'them' if ignored[1:] else 'it'}. "
            "To feed an optional argument, name it with --input."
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
    if dataset.left_over:
        notes.append(f"Left out {dataset.left_over} rows that do not fill a batch of {layout.step}.")
    return notes
