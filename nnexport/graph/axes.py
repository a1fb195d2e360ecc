"""Which input axes are dynamic, and what they are called."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from traceback import StackSummary
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from nnexport import torch_private
from nnexport.loading.messages import is_users, users_line
from nnexport.tensors import Axis, Batch, TensorSpec, resized

_LAYERS = os.path.dirname(torch.nn.modules.__file__)
_LONG = 64


@dataclass(frozen=True)
class Fixing:
    """How a trace came to fix an axis."""

    where: str  # the user's line, or empty
    as_number: bool  # something needed a plain number; otherwise the size was found equal to one
    in_layer: bool  # inside one of torch's layers, which is where weights decide a size

    @property
    def reason(self) -> str:
        if self.as_number:
            return f"its size becomes a plain number{self.where or ' in a layer of the model'}"
        return f"the model needs that very size{self.where}"


def fixings(
    inputs: Mapping[str, torch.Tensor], heard: Mapping[Any, tuple[StackSummary, bool]]
) -> dict[Axis, Fixing]:
    """What `watching_fixed_sizes` heard, by the axes of the traced `inputs`."""
    found = {}
    for name, x in inputs.items():
        for axis, size in enumerate(x.shape):
            if entry := heard.get(torch_private.size_symbol(size)):
                stack, as_number = entry
                start = next((n for n, frame in enumerate(stack) if frame.name == "_call_impl"), len(stack))
                frames = stack[start:]  # those before the model's call are of whoever called nnexport
                last = max((n for n, frame in enumerate(frames) if is_users(frame.filename)), default=-1)
                in_layer = any(frame.filename.startswith(_LAYERS) for frame in frames[last + 1 :])
                found[name, axis] = Fixing(users_line(frames), as_number, in_layer)
    return found


def dynamic_shapes(specs: Sequence[TensorSpec]) -> tuple[dict[int, Any], ...]:
    """Ask torch.export to keep each named axis dynamic if the model allows it."""
    return tuple(
        {axis: Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)} for spec in specs
    )


def requested(
    example: Batch, batch_axes: Mapping[str, int], declared: Sequence[TensorSpec] = ()
) -> list[TensorSpec]:
    """The shapes to try for: as declared, and elsewhere with every axis named."""
    known = {spec.name: spec.shape for spec in declared}
    return [
        TensorSpec(name, known.get(name) or _default_names(name, x, batch_axes.get(name)), x.dtype.name)
        for name, x in example.items()
    ]


def _default_names(name: str, x: np.ndarray, batch_axis: int | None) -> tuple[str, ...]:
    return tuple("batch" if axis == batch_axis else f"{name}_{axis}" for axis in range(x.ndim))


def granted(specs: Sequence[TensorSpec], traced: Sequence[Sequence[Any]]) -> list[TensorSpec]:
    """`specs` after tracing: fixed where the trace fixed them, with one name for axes found equal."""
    names: dict[str, str] = {}
    result = []
    for spec, sizes in zip(specs, traced, strict=True):
        shape: list[int | str] = []
        for wanted, size in zip(spec.shape, sizes, strict=True):
            if str(size).isdigit():
                shape.append(int(str(size)))
            else:
                generated = str(wanted).startswith(f"{spec.name}_")
                first = names.setdefault(str(size), str(wanted))
                shape.append(first if generated else wanted)
        result.append(spec._replace(shape=tuple(shape)))
    return result


def pinned(specs: Sequence[TensorSpec], example: Batch, names: Sequence[str]) -> list[TensorSpec]:
    """`specs` with the named axes fixed at the example's sizes."""
    return [
        spec._replace(
            shape=tuple(
                actual if size in names else size
                for size, actual in zip(spec.shape, example[spec.name].shape, strict=True)
            )
        )
        for spec in specs
    ]


def named_axes(specs: Sequence[TensorSpec]) -> dict[str, list[Axis]]:
    found: dict[str, list[Axis]] = {}
    for spec in specs:
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                found.setdefault(size, []).append((spec.name, axis))
    return found


def shrunk(batch: Batch, specs: Sequence[TensorSpec], kept: Collection[Axis]) -> Batch:
    """A cheaper input for a trial of the `kept` axes: one row, and a quarter of every other long axis."""
    for name, group in named_axes(specs).items():
        size = batch[group[0][0]].shape[group[0][1]]
        smaller = 1 if name == "batch" else size // 4 if size >= _LONG else size
        if smaller != size and not any(axis in kept for axis in group):
            batch = resized(batch, group, smaller)
    return batch


def dynamic_axes(specs: Sequence[TensorSpec]) -> set[Axis]:
    return {axis for group in named_axes(specs).values() for axis in group}
