"""Repeat some samples to a larger size, because a result accepts sizes that the data does not show.

A longer input reaches new positions, and with them activations outside the ranges of the given size.
"""

from nnexport.drift.outputs import Runner
from nnexport.drift.shapes import agrees
from nnexport.export import standard
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part, Split
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Axis

_FACTORS = (1.25, 1.5, 2)  # the first that the model accepts
_SHARE, _FEWEST = 4, 8  # one sample in four


def add_larger_samples(split: Split, graph: Graph, exported: Exported, scratch: Scratch) -> None:
    dynamic = {axis for group in axes.named_axes(graph.inputs).values() for axis in group}
    dynamic -= set(split.calibration.samples.batch_axes.items())
    if dynamic and split.calibration:
        run = scratch.open(standard.lowered(exported.model))
        for part in (split.calibration, split.search):
            part.larger = _larger(part, dynamic, graph.original, run)


def _larger(part: Part, dynamic: set[Axis], original: Original, run: Runner) -> Part | None:
    """None if the model or its float export takes no larger size."""
    samples = part.samples
    shapes = [samples.shapes(index) for index in part.indices]
    longest = max(shapes, key=lambda shape: sum(shape[name][axis] for name, axis in dynamic))
    chosen = [index for index, shape in zip(part.indices, shapes, strict=True) if shape == longest]
    chosen = chosen[: max(_FEWEST, len(part) // _SHARE)]
    for factor in _FACTORS:
        sizes = {(name, axis): int(longest[name][axis] * factor) for name, axis in dynamic}
        found = Part(samples, chosen, part.batch_size, sizes)
        if all(agrees(original, run, batch) for batch in found):
            return found
    return None
