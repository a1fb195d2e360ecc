"""The facts about a model that later stages need. They are found here, once, by running the original.

A fact never rests on a name, or on what the values look like. An input is a padding mask if it decides
whether a position reaches the outputs at other positions. Where that cannot be shown, there is no fact.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nnexport import structure
from nnexport.errors import InputError
from nnexport.graph.missing_weights import refuse_if_read
from nnexport.graph.original import Original
from nnexport.graph.reference import checked_original
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import listed
from nnexport.loading.model import Source
from nnexport.tensors import Axis, Batch, Padding

_SEARCHED = 64  # samples, for the values that a mask takes
_EDGE = 3  # positions that a convolution may add or lose


@dataclass(frozen=True)
class Program:
    """The checked original, which returns the outputs that the user asked for, and what is known of it."""

    original: Original
    first_outputs: Batch  # for the first sample
    padding: tuple[Padding, ...] = ()
    zeroed: int | None = None  # with --zero-padding, the mask's value at which the outputs are zero

    def padded(self, inputs: Batch, output: str, shape: Sequence[int]) -> np.ndarray | None:
        """The positions of an output that are known to be padding, ready to broadcast; None if unknown."""
        found = next((padding for padding in self.padding if output in padding.outputs), None)
        if found is None or len(shape) != self.first_outputs[output].ndim:
            return None
        batch, time = found.outputs[output]
        size = shape[batch] * (1 if found.value is None else shape[time])
        return found.where(inputs, output, shape) if inputs[found.name].size == size else None


def probe(
    source: Source, samples: Samples, wanted: Sequence[str] = (), zero_padding: bool = False
) -> Program:
    """`wanted` and `zero_padding` give up some of what `forward` returns, from now on."""
    keep_outputs(source.module, samples, wanted)
    if source.missing:
        refuse_if_read(source.missing, Original(source.module, samples.binding), samples[0])
    original = checked_original(source, samples)
    outputs = original(samples[0])
    lengths = None if zero_padding else {size for y in outputs.values() for size in y.shape}
    padding = tuple(find_padding(original, samples, lengths))
    if not zero_padding:
        return Program(original, outputs, padding)
    zeroed = _zero_padding(samples, padding)
    original = replace(original, binding=samples.binding)
    return Program(original, original(samples[0]), padding, zeroed)


def with_padding_filled(program: Program, samples: Samples, fills: Mapping[str, float]) -> Program:
    """From now on, the outputs in `fills` have that value wherever a mask is shown to hide a position."""
    if not fills:
        return program
    padding = program.padding or tuple(find_padding(program.original, samples))
    if not (
        mask := next((x for x in padding if x.value is not None and fills.keys() <= x.outputs.keys()), None)
    ):
        return program
    samples.binding = samples.binding.then(partial(_filled, mask, fills))
    samples.notes.append(
        f"{listed(fills)}: {max(fills.values()):g} where {mask.name} is {mask.value:g}, since the task never "
        "reads the padding."
    )
    original = replace(program.original, binding=samples.binding)
    return replace(program, original=original, first_outputs=original(samples[0]), padding=padding)


def keep_outputs(module: torch.nn.Module, samples: Samples, wanted: Sequence[str]) -> None:
    """Make `samples.binding` return only the `wanted` outputs, if any are named."""
    outputs = list(Original(module, samples.binding)(samples[0])) if wanted else []
    if unknown := [name for name in wanted if name not in outputs]:
        raise InputError(
            f"--output {unknown[0]}: the model has no such output. It returns {listed(outputs, 20)}."
        )
    if len(wanted) < len(outputs):
        samples.binding = samples.binding.then(partial(_selected, wanted))


def _named(result: Any, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return dict(zip(structure.output_names(result, inputs), structure.outputs(result), strict=True))


def _selected(wanted: Sequence[str], result: Any, inputs: Mapping[str, torch.Tensor]) -> Any:
    return {name: y for name, y in _named(result, inputs).items() if name in wanted}


def _zero_padding(samples: Samples, padding: Sequence[Padding]) -> int:
    mask = next((x for x in padding if x.value is not None and x.outputs), None)
    if mask is None:
        raise InputError(
            "--zero-padding needs a mask among the inputs that hides positions from the model, and an output "
            "with a value for each of those positions. Leave it out."
        )
    samples.binding = samples.binding.then(partial(_filled, mask, dict.fromkeys(mask.outputs, 0)))
    samples.notes.append(
        f"{listed(mask.outputs)}: zero where {mask.name} is {mask.value:g}, as --zero-padding asks."
    )
    return int(bool(mask.value))


def _filled(
    mask: Padding, fills: Mapping[str, float], result: Any, inputs: Mapping[str, torch.Tensor]
) -> Any:
    return {
        name: y.masked_fill(mask.where(inputs, name, y.shape), fills[name]) if name in fills else y
        for name, y in _named(result, inputs).items()
    }


def find_padding(
    original: Original, samples: Samples, lengths: Container[int] | None = None
) -> Iterator[Padding]:
    """With `lengths`, it looks only for what pads sequences of those sizes in the searched samples."""
    sample = samples[0]
    sequences = [
        (name, axis)
        for name, x in sample.items()
        for axis, size in enumerate(x.shape)
        if size > 2 and (lengths is None or size in lengths)
    ]
    for name, x in sample.items():
        if x.size != max(x.shape, default=0) or all(other == name for other, _ in sequences):
            continue
        values = np.unique(
            np.concatenate([samples[n][name].ravel() for n in range(min(len(samples), _SEARCHED))])
        )
        if lengths is None and x.size > 1 and np.isin(values, (0, 1)).all():
            values = np.array([0, 1], x.dtype)
        tried = (
            _confirmed(original, sample, padding, sequence, end, hiding, showing)
            for sequence in sequences
            if sequence[0] != name
            for padding, end, hiding, showing in _readings(
                samples, name, values, sample[sequence[0]].shape[sequence[1]]
            )
        )
        if found := next(filter(None, tried), None):
            yield found


def is_length(x: np.ndarray) -> bool:
    """Whether one sample's array has the form of a length."""
    return x.size == 1 and x.dtype.kind == "i"


def returned_length(original: Original, sample: Batch, positions: int) -> str | None:
    """The output in which a model that shortens `sample` to `positions` tells how many of them are real.

    It counts about all of them if a length among the inputs says that all are, and else in proportion.
    """
    for name in (name for name, x in sample.items() if is_length(x)):
        for size in {
            size for x in sample.values() for size in x.shape if size >= max(sample[name].item(), 2)
        }:
            whole, half = (
                original.attempt(sample | {name: np.full_like(sample[name], n)}) or {}
                for n in (size, size // 2)
            )
            for key in (key for key, y in whole.items() if key in half and is_length(y)):
                most, fewer = whole[key].item(), half[key].item()
                if fewer < most and max(abs(most - positions), abs(fewer - positions / 2)) <= _EDGE:
                    return key
    return None


def _readings(
    samples: Samples, name: str, values: np.ndarray, length: int
) -> Iterator[tuple[Padding, int, np.ndarray, np.ndarray]]:
    """Each way in which an input might mark padding: a position, and the input that hides it and shows it.

    An earlier position is tried too, since in a causal model the last one reaches no other in any case.
    """
    x = samples[0][name]
    for end in (length - 1, length - 2) if is_length(x) else ():
        yield Padding(name, None), end, np.full_like(x, end), np.full_like(x, length)
    if x.size == length and len(values) == 2:
        for end in (length - 1, 0):
            for padded, real in (values, values[::-1]):
                hiding: Any = np.where(np.arange(length).reshape(x.shape) == end, padded, real)
                padding = Padding(name, padded.item(), samples.batch_axes.get(name, 0))
                yield padding, end, hiding, np.full_like(x, real)


def _confirmed(
    original: Original,
    sample: Batch,
    padding: Padding,
    sequence: Axis,
    end: int,
    hiding: np.ndarray,
    showing: np.ndarray,
) -> Padding | None:
    """Another value at the position `end` has to reach other positions if it is shown, and not if hidden.

    For a length it is enough that the value reaches its own position if shown, and nothing at all if hidden.
    """
    name, axis = sequence
    rows = np.moveaxis(sample[name].copy(), axis, 0)
    rows[end] = next((row for row in rows if not np.array_equal(row, rows[end])), rows[end])
    other, only_end = {name: np.ascontiguousarray(np.moveaxis(rows, 0, axis))}, np.arange(len(rows)) == end

    if np.array_equal(other[name], sample[name]):  # as with a mask of ones: there is nothing to tell by
        return None

    def changes(marks: np.ndarray) -> dict[str, tuple[int, int] | None] | None:
        """The outputs that change; each with its axes if that is at `end` alone. None if the model fails."""
        before, after = (original.attempt(sample | {padding.name: marks} | x) for x in ({}, other))
        if before is None or after is None:
            return None
        changed = (key for key, y in before.items() if not np.array_equal(y, after[key]))
        return {key: _confined(before[key], after[key], only_end) for key in changed}

    hidden = changes(hiding)
    if hidden is None or None in hidden.values() or not (shown := changes(showing)):
        return None
    if None in shown.values() or (padding.value is None and not hidden):
        return replace(padding, outputs={key: axes for key, axes in hidden.items() if axes})
    return None


def _confined(before: np.ndarray, after: np.ndarray, positions: np.ndarray) -> tuple[int, int] | None:
    """The axes of the batch and of the positions, if one sample's output changes only at `positions`."""
    for axis in range(before.ndim) if before.shape == after.shape and 1 in before.shape else ():
        changed = np.moveaxis(before != after, axis, 0).reshape(before.shape[axis], -1).any(1)
        if np.array_equal(changed, positions):
            return before.shape.index(1), axis
    return None
