"""The optimization profile: the least, the usual and the greatest size of each dynamic axis."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import median_low

import onnx_ir as ir

from nnexport.errors import InputError
from nnexport.graph import axes
from nnexport.graph.conditions import Condition, broken
from nnexport.graph.graph import Graph
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Part
from nnexport.runtimes.engines import value_name
from nnexport.targets.shape_ranges import SizeTrial, given_profile
from nnexport.tensors import Batch, Range, TensorSpec

_BATCH = (1, 8, 32)  # data does not tell the batch size in service; `nnexport run` uses up to 32
_IMAGE_RANK = 4
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
# The input from which on an operator's inputs decide the shape of its result.
_FIRST_SIZE = {"Range": 0, "ConstantOfShape": 0, "Resize": 2} | dict.fromkeys(
    ("Reshape", "Expand", "Slice", "Split", "Tile", "Pad", "TopK"), 1
)


def make_profile(
    graph: Graph, samples: Samples, given: Mapping[str, Range], read_as_sizes: Collection[str] = ()
) -> dict[str, Range]:
    """Ranges that are not `given` come from the data. Those of axes are tried on the original model."""
    groups, values = axes.named_axes(graph.inputs), _value_ranges(samples, read_as_sizes)
    chosen = given_profile(graph, samples, given, values)
    seen = samples.sizes(groups)
    trial = SizeTrial(graph, samples)
    profile: dict[str, Range] = {}
    for names in trial.tied(seen):
        if names[0] in chosen:
            sizes = chosen[names[0]]
        elif set(groups[names[0]]) & set(samples.batch_axes.items()):
            sizes = _for_batch(trial, names)
        else:
            is_image = all(len(samples.shapes(0)[x]) >= _IMAGE_RANK for x, _ in groups[names[0]])
            sizes = _from_data(trial, names, seen[names[0]], widen=not is_image)
        profile |= dict.fromkeys(names, sizes)
    profile = _within_conditions(graph, {name: profile[name] for name in groups}, samples, chosen)
    return profile | {name: given.get(name, found) for name, found in values.items()}


def shape_inputs(model: ir.Model) -> list[str]:
    """The inputs whose values set a size, as `n` does in `x[:, :n]`. TensorRT calls them shape tensors.

    They are integer scalars or vectors of a fixed length. A size that depends on any other input is one that
    the engine finds out as it runs.
    """
    behind: dict[ir.Value | None, frozenset[ir.Value]] = {x: frozenset([x]) for x in model.graph.inputs}
    small = {x for x in model.graph.inputs if x.dtype in _INTEGERS and x.shape is not None}
    small = {x for x in small if x.shape is not None and x.shape.is_static() and len(x.shape) <= 1}
    found: set[ir.Value] = set()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        read = [behind.get(x, frozenset()) for x in node.inputs]
        for inputs in read[_FIRST_SIZE.get(node.op_type, len(read)) :]:
            found |= inputs if inputs <= small else set()
        if node.op_type not in ("Shape", "Size"):
            behind |= dict.fromkeys(node.outputs, frozenset().union(*read))
    return [str(x.name) for x in model.graph.inputs if x in found]


def _value_ranges(samples: Samples, names: Collection[str]) -> dict[str, Range]:
    seen: dict[str, list[int]] = {}
    for index in range(len(samples) if names else 0):
        for name, value in _values(samples[index], names).items():
            seen.setdefault(name, []).append(value)
    return {name: (min(found), median_low(found), max(found)) for name, found in seen.items()}


def _values(sample: Batch, names: Collection[str]) -> dict[str, int]:
    return {value_name(name, n): int(x) for name in names for n, x in enumerate(sample[name].flat)}


def _within_conditions(
    graph: Graph, profile: dict[str, Range], samples: Samples, given: Mapping[str, Range]
) -> dict[str, Range]:
    """The builder runs the file's size check at the profile's corners. A batch that we chose gives way."""
    groups = axes.named_axes(graph.inputs)

    def unmet() -> list[Condition]:
        corners = ({axis: profile[name][n] for name in groups for axis in groups[name]} for n in range(3))
        return [condition for sizes in corners for condition in broken(graph.conditions, sizes)]

    rows = [
        name for name in groups if name not in given and set(groups[name]) & set(samples.batch_axes.items())
    ]
    while rows and unmet() and (most := profile[rows[0]][2] // 2):
        profile |= dict.fromkeys(rows, (1, min(_BATCH[1], most), most))
    if remaining := unmet():
        sizes = " ".join(f"{name}={':'.join(map(str, sizes))}" for name, sizes in profile.items())
        raise InputError(
            f"The model was captured for {remaining[0].text(graph.inputs)}, and the engine's sizes {sizes} "
            "go beyond that. Give a --shape-range that stays within it."
        )
    return profile


def within_profile(profile: Mapping[str, Range], inputs: Sequence[TensorSpec], part: Part) -> Part:
    """The samples that the engine takes, in batches of a size that it takes."""
    named = [
        (x.name, n, profile[str(size)]) for x in inputs for n, size in enumerate(x.shape) if size in profile
    ]
    rows = [sizes for name, axis, sizes in named if part.samples.batch_axes.get(name) == axis]
    size = min(max(part.batch_size, rows[0][0]), rows[0][2]) if rows else part.batch_size
    groups: dict[tuple, list[int]] = {}
    read_as_sizes = [x.name for x in inputs if value_name(x.name, 0) in profile]
    for index in part.indices:
        values = _values(part.samples[index], read_as_sizes) if read_as_sizes else {}
        if not all(profile[name][0] <= value <= profile[name][2] for name, value in values.items()):
            continue
        shapes = part.samples.shapes(index)
        others = ((shapes[x][n], sizes) for x, n, sizes in named if part.samples.batch_axes.get(x) != n)
        if all(least <= actual <= most for actual, (least, _, most) in others):
            groups.setdefault(tuple(shapes.values()), []).append(index)
    for group in groups.values():
        if rows and (rest := len(group) % size) < rows[0][0]:
            del group[len(group) - rest :]
    return replace(part, indices=[index for group in groups.values() for index in group], batch_size=size)


def _for_batch(trial: SizeTrial, names: list[str]) -> Range:
    least, usual, most = _BATCH
    while most > least and not trial.accepts(names, most):
        most //= 2
    return least, min(usual, most), most


def _from_data(trial: SizeTrial, names: list[str], seen: list[int], *, widen: bool) -> Range:
    """Shorter sequences cost an engine no memory, so it takes them too, as far as the model does."""
    least = min(seen)
    while widen and least > 1 and trial.is_captured(names, least // 2) and trial.accepts(names, least // 2):
        least //= 2
    return least, median_low(seen), max(seen)
