"""What marks the padding of a task's output, so that its answer can leave those positions out."""

from dataclasses import replace

import numpy as np

from nnexport.errors import InputError
from nnexport.graph.program import Program
from nnexport.loading.data.samples import Samples
from nnexport.tasks.task import Task
from nnexport.tensors import BATCH, Batch, Padding

_TRIED = 8  # samples
_EDGE = 3  # positions that a convolution may add or lose


def padding_of(task: Task, program: Program, samples: Samples) -> Padding | None:
    """A mask or the lengths among the inputs; or an output with the lengths, if the model shortens them."""
    name, dims = task.output, task.shapes.get(task.output, ())
    if known := next((x for x in program.padding if name in x.outputs), None):
        return replace(known, outputs={name: known.outputs[name]})
    given = [key for key, x in samples[0].items() if _is_length(x)]
    if not (task.reads_positions and samples.batch_axes and (given or program.padding)):
        return None
    batch = dims.index(BATCH) if BATCH in dims else 0
    time = next(n for n, size in enumerate(dims) if n not in (batch, task.purpose.axis) and size != 1)
    calls = [program.original(samples[n]) | samples[n] for n in range(min(len(samples), _TRIED))]
    for padding in program.padding:
        if all(_fits(padding, call[padding.name], call[name].shape[time]) for call in calls):
            return replace(padding, outputs={name: (batch, time)})
    for key in given:
        if _hides_the_last(program, samples[0], key, name, time):
            return Padding(key, None, outputs={name: (batch, time)})
    for key in (key for key, y in program.first_outputs.items() if _is_length(y)):
        if any(all(_is_scaled(x, key, source, x[name].shape[time]) for x in calls) for source in given):
            return Padding(key, None, outputs={name: (batch, time)})
    if not given:
        return None
    raise InputError(
        f"--task {task.name} cannot tell whether '{given[0]}' marks some positions of '{name}' as padding. "
        "Let the model return each item's number of positions too, or give --task FILE.py:NAME."
    )


def _is_length(x: np.ndarray) -> bool:
    return x.size == 1 and x.dtype.kind == "i"


def _fits(padding: Padding, marks: np.ndarray, positions: int) -> bool:
    """The probe looked only at sequences that are as long as some output's axis."""
    return marks.item() <= positions if padding.value is None else marks.size == positions


def _hides_the_last(program: Program, sample: Batch, length: str, output: str, time: int) -> bool:
    """In a causal model, where the probe sees nothing, one less changes the last position alone."""
    positions = program.first_outputs[output].shape[time]
    whole, cut = (
        program.original.attempt(sample | {length: np.full_like(sample[length], n)})
        for n in (positions, positions - 1)
    )
    if whole is None or cut is None or whole[output].shape[time] != positions:
        return False
    before, after = (np.moveaxis(y[output], time, 0) for y in (whole, cut))
    return np.allclose(before[:-1], after[: positions - 1], atol=1e-5) and not np.array_equal(before, after)


def _is_scaled(call: Batch, length: str, given: str, positions: int) -> bool:
    """Whether `length` is about the share of the positions that `given` is of some axis."""
    sizes = {size for x in call.values() for size in x.shape if size >= call[given].item()}
    return any(abs(call[length].item() - positions * call[given].item() / size) <= _EDGE for size in sizes)
