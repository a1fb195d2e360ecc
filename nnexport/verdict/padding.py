"""What marks the padding of a task's output, so that its answer can leave those positions out."""

from dataclasses import replace

import numpy as np

from nnexport.errors import InputError
from nnexport.graph.program import Program, is_length, returned_length
from nnexport.loading.data.samples import Samples
from nnexport.tasks.task import Task
from nnexport.tensors import BATCH, Padding

_TRIED = 8  # samples


def padding_of(task: Task, program: Program, samples: Samples) -> Padding | None:
    """The probe finds masks and lengths. Where it saw no axis for the positions, the task gives it."""
    name, dims = task.output, task.shapes.get(task.output, ())
    if known := next((x for x in program.padding if name in x.outputs), None):
        return replace(known, outputs={name: known.outputs[name]})
    given = [key for key, x in samples[0].items() if is_length(x)]
    if not (task.reads_positions and samples.batch_axes and (given or program.padding)):
        return None
    batch = dims.index(BATCH) if BATCH in dims else 0
    time = next(n for n, size in enumerate(dims) if n not in (batch, task.purpose.axis) and size != 1)
    calls = [program.original(samples[n]) | samples[n] for n in range(min(len(samples), _TRIED))]
    for padding in program.padding:
        if all(_fits(padding, call[padding.name], call[name].shape[time]) for call in calls):
            return replace(padding, outputs={name: (batch, time)})
    if key := returned_length(program.original, samples[0], calls[0][name].shape[time]):
        return Padding(key, None, outputs={name: (batch, time)})
    if not given:
        return None
    raise InputError(
        f"--task {task.name} cannot tell whether '{given[0]}' marks some positions of '{name}' as padding. "
        "Let the model return each item's number of positions too, or give --task FILE.py:NAME."
    )


def _fits(padding: Padding, marks: np.ndarray, positions: int) -> bool:
    """The probe looked only at sequences that are as long as some output's axis."""
    return marks.item() <= positions if padding.value is None else marks.size == positions
