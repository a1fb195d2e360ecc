"""Finds how a batch is fed to the model: which arguments and dtypes it takes, and how it splits into samples.

Candidates are tried on the model, likeliest first. If none runs, the error names the cause.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from nnexport.errors import InputError
from nnexport.loading.data.arrays import (
    MAX_TRIAL_BYTES,
    Array,
    Axes,
    Shape,
    byte_size,
    cast,
    is_float,
    read_rows,
    whole,
    with_batch_axis,
)
from nnexport.loading.data.batches import RawBatch, RawData, arrays_in, is_mask
from nnexport.loading.data.binding import ArgumentMatch, Forward, lacks_message, match_arguments
from nnexport.loading.data.specs import (
    channels_last_remedy,
    check_batch,
    fixed_axes,
    fixed_rows,
    lacks_batch_axis,
)
from nnexport.loading.data.trial import Trial, find_batch_axes, possible_axes, rows_are_independent, try_model
from nnexport.loading.messages import listed
from nnexport.loading.model import Source
from nnexport.tensors import Batch, TensorSpec

_FIXED_BATCH_SIZES = (1, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100, 128, 256)


@dataclass(frozen=True)
class BatchLayout:
    """One sample is `step` entries along `axes`, or a whole batch if there are none."""

    module: torch.nn.Module
    raw: RawBatch
    match: ArgumentMatch
    dtypes: dict[str, str]
    adds_axis: bool = False
    axes: Axes = field(default_factory=dict)
    step: int = 1
    independent: bool = False  # whether samples may be stacked along `axes`

    def arrays(self, raw: RawBatch | None = None) -> dict[str, Array]:
        arrays = self.match.arrays(raw or self.raw)
        return {name: with_batch_axis(a) for name, a in arrays.items()} if self.adds_axis else arrays

    def run(self, batch: Batch) -> Trial:
        binding = self.match.binding(self.raw)
        try:
            typed = {name: cast(batch[name], self.dtypes[name], name) for name in binding.paths}
        except InputError as error:
            return Trial(error=str(error).partition(". ")[0])
        return try_model(self.module, binding, typed)

    def shapes(self, arrays: Mapping[str, Array]) -> dict[str, Shape]:
        """Of one sample."""
        return {
            name: tuple(self.step if axis == self.axes.get(name) else n for axis, n in enumerate(array.shape))
            for name, array in arrays.items()
        }


def find_layout(
    source: Source, data: RawData, specs: Sequence[TensorSpec], dtypes: Mapping[str, str]
) -> BatchLayout:
    """The first candidate that the model runs on. `dtypes` are the declared ones."""
    # Axes of length 1 say little about which axis counts samples.
    raw = min(data.batches, key=lambda raw: sum(a.shape.count(1) for a in arrays_in(raw.content).values()))
    layouts = list(_candidates(source.module, raw, specs, dtypes))
    failures = []
    for layout in [*layouts, *(replace(layout, adds_axis=True) for layout in layouts if not specs)]:
        for part in _small_parts(layout, specs):
            trial = layout.run(part)
            if trial.ran:
                return _with_batch_axes(_without_unused(layout, part), specs, data.is_table)
            if layout.match is layouts[0].match and layout.adds_axis == layouts[0].adds_axis:
                failures.append(trial)
    _refuse_other_axis_order(layouts[0])
    for layout in layouts[:2]:
        if fixed := _in_groups(layout, _FIXED_BATCH_SIZES):
            return fixed
    furthest = max(
        failures, key=lambda trial: trial.steps, default=Trial(error="it is too large for one batch")
    )
    raise InputError(_explain_failure(layouts[0], furthest, [hint.name for hint in source.hints or []]))


def _candidates(
    module: torch.nn.Module, raw: RawBatch, specs: Sequence[TensorSpec], declared: Mapping[str, str]
) -> Iterator[BatchLayout]:
    """Each match that agrees with the declared shapes, with each likely choice of dtypes."""
    names = list(dict.fromkeys([*(spec.name for spec in specs), *declared]))
    matches = match_arguments(raw, Forward(module.forward), names)
    for match in matches:
        try:
            layout = _with_declared_shapes(BatchLayout(module, raw, match, {}), specs)
        except InputError:
            if match is matches[0]:
                raise
            continue
        arrays = layout.arrays()
        options = [[declared[n]] if n in declared else _likely_dtypes(a.dtype) for n, a in arrays.items()]
        likeliest = [choices[0] for choices in options]
        changed = [
            [*likeliest[:index], other, *likeliest[index + 1 :]]
            for index, choices in enumerate(options)
            for other in choices[1:]
        ]
        all_changed = [choices[:2][-1] for choices in options]
        for choice in dict.fromkeys(map(tuple, [likeliest, *changed, all_changed])):
            yield replace(layout, dtypes=dict(zip(arrays, choice, strict=True)))


def _likely_dtypes(saved: np.dtype) -> list[str]:
    if is_float(saved):
        return ["float32", "int64", "bool"]
    kept = [saved.name] if saved.name in ("bool", "uint8", "int32") else []
    return [*kept, "int64", "float32", *(["bool"] if saved.kind != "b" else [])]


def _with_declared_shapes(layout: BatchLayout, specs: Sequence[TensorSpec]) -> BatchLayout:
    """Follow the declared shapes, which may ask for a batch axis or for batches of one size."""
    if lacks_batch_axis(layout.shapes(layout.arrays()), specs):
        layout = replace(layout, adds_axis=True)
    shapes = layout.shapes(layout.arrays())
    if step := fixed_rows(shapes, specs):
        count = max(shapes[s.name][0] for s in specs if s.shape[:1] == (step,) and shapes[s.name])
        layout = replace(
            layout, axes={name: 0 for name, shape in shapes.items() if shape[:1] == (count,)}, step=step
        )
    check_batch(layout.shapes(layout.arrays()), specs, layout.raw.origin)
    return layout


def _small_parts(layout: BatchLayout, specs: Sequence[TensorSpec]) -> Iterator[Batch]:
    """Small parts of the batch that the model may run on: two rows, or else all of it."""
    arrays = layout.arrays()
    if layout.axes:
        yield read_rows(arrays, layout.axes, layout.step)
        return
    for axes in () if layout.adds_axis else itertools.islice(possible_axes(arrays, first_only=True), 3):
        if not fixed_axes(specs) & axes.items():
            yield read_rows(arrays, axes, 2)
    if everything := whole(arrays):
        yield everything


def _without_unused(layout: BatchLayout, part: Batch) -> BatchLayout:
    """Drop each extra input whose presence and values do not change the outputs."""
    if not layout.match.maybe_unused:
        return layout
    expected = layout.run(part).outputs

    def is_unchanged(trial: Trial) -> bool:
        same = len(trial.outputs) == len(expected) and all(map(torch.equal, trial.outputs, expected))
        return trial.ran and same

    for path in layout.match.maybe_unused:
        name = layout.match.forward.input_name(path)
        routes = {to: source for to, source in layout.match.routes.items() if to != path}
        smaller = replace(layout, match=ArgumentMatch(layout.match.forward, routes))
        flipped = {name: (part[name] == 0).astype(part[name].dtype)} if name in part else {}
        if smaller.arrays() and is_unchanged(smaller.run(part)) and is_unchanged(layout.run(part | flipped)):
            layout = smaller
    return layout


def _with_batch_axes(layout: BatchLayout, specs: Sequence[TensorSpec], is_table: bool) -> BatchLayout:
    if layout.axes:
        return layout
    arrays = layout.arrays()
    if axes := find_batch_axes(layout.run, arrays, specs):
        return replace(layout, axes=axes, independent=True)
    # torch's layers also run on a sample with no batch axis. Several such inputs are meant, as in a graph.
    if len(arrays) == 1 and not specs and not layout.adds_axis:
        batched = replace(layout, adds_axis=True, axes=dict.fromkeys(arrays, 0), independent=True)
        if rows_are_independent(batched.run, batched.arrays(), batched.axes):
            return batched
    rows = next((array.shape[0] for array in arrays.values() if array.ndim), 0)
    is_fixed = any(spec.shape and isinstance(spec.shape[0], int) for spec in specs)
    if is_table and rows >= 16 and not is_fixed:
        return _in_groups(layout, (min(32, rows // 8), 2)) or layout
    everything = whole(arrays)
    return layout if everything and layout.run(everything).ran else _in_groups(layout, (2,)) or layout


def _in_groups(layout: BatchLayout, sizes: Sequence[int]) -> BatchLayout | None:
    """Cut the rows into batches of the first size that the model runs on."""
    arrays = layout.arrays()
    first_axes = {name: array.shape[0] for name, array in arrays.items() if array.ndim}
    if layout.axes or len(set(first_axes.values())) != 1:
        return None
    axes = dict.fromkeys(first_axes, 0)
    row_bytes = sum(byte_size(arrays[name]) // rows for name, rows in first_axes.items())
    for size in sizes:
        if size > 2 and size * row_bytes > MAX_TRIAL_BYTES:
            continue
        if size < max(first_axes.values()) and layout.run(read_rows(arrays, axes, size)).ran:
            return replace(layout, axes=axes, step=size)
    return None


def _refuse_other_axis_order(layout: BatchLayout) -> None:
    """Raise if the model runs once an input's axes are rearranged. Doing that silently could misread it."""
    arrays = layout.arrays()
    if _row_counts_differ(arrays):
        return
    part = read_rows(arrays, {name: 0 for name, array in arrays.items() if array.ndim}, 2)
    for name, array in arrays.items():
        as_float = replace(layout, dtypes=layout.dtypes | {name: "float32"})
        for changed, remedy in _other_axis_orders(part[name]):
            if as_float.run(part | {name: changed}).ran:
                raise InputError(f"{name} in {layout.raw.origin} has shape {array.shape}. {remedy}")


def _other_axis_orders(rows: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    if rows.ndim > 2:
        yield np.moveaxis(rows, -1, 1), channels_last_remedy(rows.ndim)
    if rows.ndim > 1:
        yield rows[:, None], "The channel axis is missing: save array[:, None]."


def _explain_failure(layout: BatchLayout, trial: Trial, likely_inputs: Sequence[str]) -> str:
    if trial.own_fault:
        return trial.own_fault
    arrays, forward = layout.arrays(), layout.match.forward
    first = forward.slot(0)
    if (
        isinstance(layout.raw.content, dict)
        and first
        and first not in layout.match.routes
        and not trial.steps
    ):
        return (
            f"{lacks_message(layout.raw, forward, first[:1])} Read as it is, the model says: {trial.error}."
        )
    given = listed(f"{name} {array.shape} {array.dtype.name}" for name, array in arrays.items())
    remedy = "Give the samples in the size and layout that forward takes; the first axis counts samples."
    if trial.bad_index:
        remedy = "Use the tokenizer or vocabulary that belongs to this model."
    elif absent := [name for name in likely_inputs if name not in arrays and not is_mask(name)]:
        remedy = f"This model also takes {listed(absent)}: add that to the data."
    elif _row_counts_differ(arrays):
        remedy = "Check that every input holds the same number of samples."
    elif trial.passed_a_layer:
        remedy = (
            "The samples got through its first layers. If they have the size that it was trained on, "
            "the fault is in the model: check that it runs in PyTorch, in eval mode and in float32."
        )
    return f"The model does not run on {layout.raw.origin} ({given}): {trial.error}. {remedy}"


def _row_counts_differ(arrays: Mapping[str, Array]) -> bool:
    return len({array.shape[0] for array in arrays.values() if array.ndim}) > 1
