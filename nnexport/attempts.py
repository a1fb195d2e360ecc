"""Which axes a capture asks to keep dynamic, at which sizes, and what to try next if that fails.

An axis that fails is fixed, with the reason. An axis that is fixed only because the samples fill a table is
captured again, at another size. If that size takes another path than the samples, it is given up for good.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from nnexport.errors import InputError
from nnexport.graph import axes, conditions, loops
from nnexport.graph.axis_names import named_by_role
from nnexport.graph.capture import capture
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.samples import Samples
from nnexport.results.records import Pass
from nnexport.tensors import Axis, Batch, TensorSpec, resized
from nnexport.verdict.shapes import resized_case

_RIGID = "the model itself fails at other sizes"
_SEARCHED = 256  # samples, for the one to capture with

Faults = dict[str, str]  # the axes that have to be fixed, by name, each with the reason


class Retry(Exception):
    """The steps have to start again from capture, as `attempt` says."""

    def __init__(self, attempt: "Attempt") -> None:
        self.attempt = attempt


@dataclass(frozen=True)
class Attempt:
    """Each method is a step that either passes or raises `Retry` with the next attempt."""

    original: Original
    samples: Samples
    sample: Batch
    fixed: Faults = field(default_factory=dict)
    moved: dict[str, int] = field(default_factory=dict)  # axes captured at another size than the sample's
    may_move: bool = True
    not_rolled: Sequence[Pass] = ()  # the loops for which earlier attempts fixed an axis

    @cached_property
    def _named(self) -> list[TensorSpec]:
        return axes.requested(self.sample, self.samples.batch_axes, self.samples.specs or ())

    def capture(self, skip: Collection[str]) -> Graph:
        wanted = axes.pinned(self._named, self.sample, list(self.fixed))
        example = _example(self.original, self.samples, self.sample, wanted, skip)
        for name, group in axes.named_axes(wanted).items():
            example = resized(example, group, self.moved[name]) if name in self.moved else example
        try:
            graph = capture(self.original, example, wanted)
        except InputError:
            if not self.moved:
                raise
            raise Retry(self._moved_back()) from None  # only one side of a torch.cond takes that size
        graph.sample = self.sample
        return graph

    def avoid_coincidences(self, graph: Graph) -> None:
        """Capture at other sizes, once, if the example's own have fixed an axis by chance."""
        if self.may_move and not self.moved and (moved := _off_coincidences(graph)):
            raise Retry(replace(self, moved=moved))

    def settle_axes(self, graph: Graph, not_rolled: Sequence[Pass]) -> None:
        """Give fixed axes their reasons and dynamic ones their names. A fixed size must be the sample's."""
        graph.fixed = _reasons(graph, self.samples) | graph.fixed
        if faults := _fixed_at_another_size(graph):
            loops.check_unrollable(self.original, self.sample, next(iter(faults.values())))
            raise Retry(replace(self, fixed=self.fixed | faults, not_rolled=[*self.not_rolled, *not_rolled]))
        for name, reason in self.fixed.items():
            graph.fixed.update(dict.fromkeys(axes.named_axes(self._named).get(name, ()), reason))
        graph.inputs = named_by_role(graph, axes.named_axes(self.samples.specs or ()))

    def fix_axes(self, graph: Graph, faults: Faults) -> None:
        """Capture again without the axes of `graph` that `faults` names, if there are any."""
        if not faults:
            return
        requested: Faults = {}
        for spec, got in zip(self._named, graph.inputs, strict=True):  # capture may have merged names
            requested |= {
                str(a): faults[b] for a, b in zip(spec.shape, got.shape, strict=True) if b in faults
            }
        if self.moved.keys() & requested.keys():
            raise Retry(self._moved_back())  # the other size may have taken a path that the samples do not
        raise Retry(replace(self, fixed=self.fixed | requested))

    def _moved_back(self) -> "Attempt":
        return replace(self, moved={}, may_move=False)


def first_attempt(original: Original, samples: Samples, sample: Batch | None) -> Attempt:
    """Every axis dynamic. By default it takes the sample with the fewest sizes of 1, which tracing fixes."""

    def ones(index: int) -> int:
        return sum(shape.count(1) for shape in samples.shapes(index).values())

    return Attempt(original, samples, sample or samples[min(range(min(len(samples), _SEARCHED)), key=ones)])


def _example(
    original: Original, samples: Samples, sample: Batch, wanted: list[TensorSpec], skip: Collection[str]
) -> Batch:
    """torch.export fixes every axis of size 1, so those known to vary get size 2."""
    declared = axes.named_axes(samples.specs or ())
    example = sample
    for name, group in axes.named_axes(wanted).items():
        is_batch = any(samples.batch_axes.get(input_name) == axis for input_name, axis in group)
        if (is_batch or name in declared) and sample[group[0][0]].shape[group[0][1]] == 1:
            larger = resized(example, group, 2)
            example = larger if is_batch or original.attempt(larger) is not None else example
    if "roll_loops" in skip:
        loops.check_unrollable(original, example, "of --skip roll_loops")
        return example
    return loops.shortened(original, example, wanted)


def _lost(graph: Graph) -> Iterator[tuple[str, Axis, int]]:
    """The named axes that capture has fixed and that have no reason yet, with their sizes."""
    for spec, got in zip(graph.wanted, graph.inputs, strict=True):
        for axis, (name, size) in enumerate(zip(spec.shape, got.shape, strict=True)):
            if isinstance(name, str) and isinstance(size, int) and (spec.name, axis) not in graph.fixed:
                yield name, (spec.name, axis), size


def _at_another_size(graph: Graph, example: Batch, name: str, own: int) -> Batch | None:
    sizes = (n for n in dict.fromkeys((own - own // 4, own // 2, own - 1, 2 * own)) if n not in (0, 1, own))
    cases = (resized_case(graph.original, graph.wanted, example, name, size) for size in sizes)
    return next((batch for batch, outputs in cases if outputs is not None), None)


def _past_sizes_of_one(graph: Graph) -> Batch:
    """The example, twice as large where strides bring an axis down to 1: tracing takes that 1 to be fixed."""
    equal = [x for x in graph.conditions if x.term.name == "==" and not x.is_branch]
    equal = [x for x in equal if x.term.operands[0] not in x.axes]  # else a loop has counted the axis itself
    bounds = [x for x in conditions.simplified(equal, graph.inputs) if x.is_bound and x.term.name == "<="]
    limits = {x.axes[0]: x.term.operands[1] for x in bounds if len(x.axes) == 1}
    larger = graph.example
    for group in axes.named_axes(graph.inputs).values():
        if ends := [limit for axis in group if isinstance(limit := limits.get(axis), int)]:
            larger = resized(larger, group, 2 * max(ends))
    branches = [x for x in graph.conditions if x.is_branch and x.is_computable]
    if larger is graph.example or conditions.broken(branches, conditions.sizes_of(larger)):
        return graph.example
    return graph.example if graph.original.attempt(larger) is None else larger


def _off_coincidences(graph: Graph) -> dict[str, int]:
    """Other sizes for the axes that an operator found equal to a constant, though the model takes others.

    `table[:length]` is contiguous only where the length is the table's own, and tracing asks whether it is.
    """
    example = _past_sizes_of_one(graph)
    tested = {
        axis
        for condition in graph.conditions
        if condition.is_branch and condition.term.name == "=="
        for axis in condition.axes
    }
    for name, axis, size in _lost(graph):
        is_unmoved = example[axis[0]].shape[axis[1]] == size
        # A layer's width is no coincidence, though a packed LSTM may not check it.
        fixing = graph.fixings.get(axis)
        if is_unmoved and fixing and not (fixing.as_number or fixing.in_layer) and axis not in tested:
            example = _at_another_size(graph, example, name, size) or example
    before, after = conditions.sizes_of(graph.example), conditions.sizes_of(example)
    named = axes.named_axes(graph.wanted)
    return {name: after[x] for name, (x, *_) in named.items() if after[x] != before[x]}


def _reasons(graph: Graph, samples: Samples) -> dict[Axis, str]:
    """Why the trace fixed each axis. A layer's own width needs no reason, unless the user named that axis."""
    declared, reasons = axes.named_axes(samples.specs or ()), {}
    for name, axis, size in _lost(graph):
        fixing = graph.fixings.get(axis)
        if fixing and (name in declared or not fixing.in_layer):
            reasons[axis] = fixing.reason
        elif _at_another_size(graph, graph.example, name, size):
            of_one = "it has size 1 in the samples, and --input does not name it"
            reasons[axis] = fixing.reason if fixing else of_one if size == 1 else "tracing needs its size"
        elif name in declared:
            reasons[axis] = _RIGID
    return reasons


def _fixed_at_another_size(graph: Graph) -> Faults:
    """Axes that we resized for capture, and that turned out not to be dynamic."""
    return {
        name: graph.fixed.get((spec.name, axis), "the model's code depends on its size")
        for spec, got in zip(graph.wanted, graph.inputs, strict=True)
        for axis, (name, size) in enumerate(zip(spec.shape, got.shape, strict=True))
        if isinstance(name, str) and isinstance(size, int) and size != graph.sample[spec.name].shape[axis]
    }


def not_granted(graph: Graph, samples: Samples) -> list[str]:
    """A warning for each axis that the user named, and that is fixed."""
    sizes = {spec.name: spec.shape for spec in graph.inputs}
    return [
        f"Axis '{name}' was to be dynamic, but is fixed at {sizes[x][axis]}: "
        f"{graph.fixed.get((x, axis), _RIGID)}."
        for name, ((x, axis), *_) in axes.named_axes(samples.specs or ()).items()
        if isinstance(sizes[x][axis], int)
    ]
