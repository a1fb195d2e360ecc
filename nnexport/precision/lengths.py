"""Longer samples, for linear layers with a fixed range. The guard protects convolutions at any size."""

from dataclasses import replace

from nnexport.export import standard
from nnexport.export.editing import source
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part, Split
from nnexport.precision.bounds import normalized_values
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Axis, Runner
from nnexport.verdict.shapes import agrees

_FACTORS = (1.25, 1.5, 2)  # by which samples are enlarged: the first that the model accepts
_SHARE, _FEWEST = 4, 8  # one sample in four is


def with_longer_samples(split: Split, graph: Graph, exported: Exported, scratch: Scratch) -> Split:
    """Repeat some samples to a larger size, because a result accepts sizes that the data does not show.

    A longer input reaches new positions, and with them activations outside the ranges of the given size.
    """
    dynamic = axes.dynamic_axes(graph.inputs) - set(split.calibration.samples.batch_axes.items())
    dynamic -= split.layers.longest.keys()  # no layer of a decoding step has a fixed range
    normalized = normalized_values(exported.model.graph)
    has_fixed_ranges = any(x.op_type == "Linear" and source(x) in normalized for x in exported.model.graph)
    if not dynamic or not split.calibration or not has_fixed_ranges:
        return split
    run = scratch.open(standard.lowered(exported.model))
    calibration, search = (
        replace(part, larger=_larger(part, dynamic, graph.original, run))
        for part in (split.calibration, split.search)
    )
    return replace(split, calibration=calibration, search=search)


def _larger(part: Part, dynamic: set[Axis], original: Original, run: Runner) -> Part | None:
    """None if the model or its float export takes no larger size."""
    samples = part.samples
    shapes = [samples.shapes(index) for index in part.indices]
    longest = max(shapes, key=lambda shape: sum(shape[name][axis] for name, axis in dynamic))
    chosen = [index for index, shape in zip(part.indices, shapes, strict=True) if shape == longest]
    chosen = chosen[: max(_FEWEST, len(part) // _SHARE)]
    for factor in _FACTORS:
        sizes = {(name, axis): int(longest[name][axis] * factor) for name, axis in dynamic}
        found = replace(part, indices=chosen, sizes=sizes)
        if all(agrees(original, run, batch) for batch in found.first(1)):
            return found
    return None
