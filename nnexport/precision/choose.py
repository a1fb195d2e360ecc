"""Choose each layer's precision: the lowest that is asked for, is faster, and stays inside the budget."""

from dataclasses import replace

from nnexport.export import standard
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part, Split
from nnexport.optional import optional
from nnexport.precision.fp16 import convert_to_fp16, for_int8, fp16_between_layers
from nnexport.precision.plan import Kernels, Precisions
from nnexport.precision.quantize import quantize
from nnexport.results.records import Settings
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Axis, Runner
from nnexport.verdict.budget import Budget
from nnexport.verdict.shapes import agrees

_FACTORS = (1.25, 1.5, 2)  # by which samples are enlarged: the first that the model accepts
_SHARE, _FEWEST = 4, 8  # one sample in four is


def choose_precisions(
    graph: Graph,
    exported: Exported,
    split: Split,
    budget: Budget,
    settings: Settings,
    kernels: Kernels,
    scratch: Scratch,
) -> Precisions:
    """`kernels` are the target's, and `scratch` opens candidates as the target would run them."""
    if settings.lowest_precision != "fp32":
        with optional(f"the conversion to {settings.lowest_precision}"):
            return _lowered(graph, exported, split, budget, settings, kernels, scratch)
    return Precisions(exported)


def _lowered(
    graph: Graph,
    exported: Exported,
    split: Split,
    budget: Budget,
    settings: Settings,
    kernels: Kernels,
    scratch: Scratch,
) -> Precisions:
    split = _with_larger_samples(split, graph, exported, scratch)
    if settings.lowest_precision == "fp16":
        return convert_to_fp16(exported, graph.original, split, budget, settings, scratch)
    chosen = quantize(graph, exported, split, for_int8(budget, kernels), settings, kernels, scratch)
    if kernels.fp16 and chosen.plan.weights:
        chosen = fp16_between_layers(chosen, kernels, graph.original, split, budget, settings, scratch)
    if not (larger := split.calibration.larger) or chosen.precision != "int8":
        return chosen
    groups = axes.named_axes(graph.inputs).items()
    sizes = ", ".join(f"{name}={larger.sizes[axis]}" for name, (axis, *_) in groups if axis in larger.sizes)
    return replace(chosen, notes=[f"int8 is calibrated up to {sizes}; larger inputs may drift more."])


def _with_larger_samples(split: Split, graph: Graph, exported: Exported, scratch: Scratch) -> Split:
    """Repeat some samples to a larger size, because a result accepts sizes that the data does not show.

    A longer input reaches new positions, and with them activations outside the ranges of the given size.
    """
    dynamic = axes.dynamic_axes(graph.inputs) - set(split.calibration.samples.batch_axes.items())
    if not dynamic or not split.calibration:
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
        found = Part(samples, chosen, part.batch_size, sizes)
        if all(agrees(original, run, batch) for batch in found.first(2)):
            return found
    return None
