"""From the user's module to a float ONNX model whose dynamic axes are known to work.

    capture -> roll loops -> exact passes -> export -> compare at other sizes

An axis that fails at any of these steps is fixed, with the reason, and the steps run again. A branch on a
size leaves the axis dynamic, and becomes one of the graph's conditions, which the shipped file checks.
An axis that is fixed only because the samples fill a table is captured again, at another size.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nnexport.errors import InputError, first_line
from nnexport.export import standard
from nnexport.export.diagnosis import failing_line, why_different
from nnexport.export.exporter import Exported, export
from nnexport.export.sums import accurate_sums
from nnexport.graph import axes, conditions, loops
from nnexport.graph.axes import Fixing
from nnexport.graph.axis_names import named_by_role
from nnexport.graph.capture import capture
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.graph.outcome import Outcome
from nnexport.graph.rolling import roll_loops
from nnexport.loading.data.samples import Samples
from nnexport.optional import optional
from nnexport.passes.sequence import apply_passes
from nnexport.progress import announce
from nnexport.results.records import Pass, Settings
from nnexport.runtimes.scratch import Opened, Scratch
from nnexport.tensors import Axis, Batch, TensorSpec, resized
from nnexport.verdict.endings import Endings, find_endings
from nnexport.verdict.shapes import check_axes, necessary_conditions, resized_case

_RIGID = "the model itself fails at other sizes"

Faults = dict[str, str]  # the axes that have to be fixed, by name, each with the reason


@dataclass
class Rewritten:
    graph: Graph
    passes: list[Pass]
    endings: Endings


@dataclass
class Prepared(Rewritten):
    exported: Exported
    warnings: list[str]


def prepare(original: Original, samples: Samples, settings: Settings, scratch: Scratch) -> Prepared:
    export = _VerifiedExport(samples, scratch)
    rewritten = rewrite(original, samples, settings, export.faults)
    warnings = _not_granted(rewritten.graph, samples) + export.warnings
    return Prepared(**vars(rewritten), exported=export.exported, warnings=warnings)


def rewrite(
    original: Original,
    samples: Samples,
    settings: Settings,
    verify: Callable[[Graph], Faults] = lambda _: {},
    sample: Batch | None = None,
) -> Rewritten:
    """Capture and rewrite the model, with ever fewer dynamic axes until `verify` finds no fault."""
    first = range(min(len(samples), 256))
    sample = sample or samples[min(first, key=lambda n: sum(s.count(1) for s in samples.shapes(n).values()))]
    named = axes.requested(sample, samples.batch_axes, samples.specs or ())
    fixed: Faults = {}
    moved: dict[str, int] = {}  # the axes that are captured at another size than the sample's
    may_move = True
    not_rolled: list[Pass] = []
    while True:
        announce("Capturing and rewriting the model" + (", with fewer dynamic axes" if fixed else ""))
        wanted = axes.pinned(named, sample, list(fixed))
        example = _example(original, samples, sample, wanted, settings.skip)
        for name, group in axes.named_axes(wanted).items():
            example = resized(example, group, moved[name]) if name in moved else example
        try:
            graph = capture(original, example, wanted)
        except InputError:
            if not moved:
                raise
            moved, may_move = {}, False  # only one side of a torch.cond takes that size
            continue
        graph.sample, fixings = sample, graph.fixings
        endings = find_endings(graph)
        rolled: list[Outcome] = []
        if "pack_gates" not in settings.skip:
            with optional("the rolling of loops"), graph.all_or_nothing():
                graph, rolled = roll_loops(graph)
        if may_move and not moved and (moved := _off_coincidences(graph, wanted, fixings)):
            continue
        passes = [outcome.record("pack_gates") for outcome in rolled] + apply_passes(graph, settings.skip)
        graph.fixed = _reasons(graph, wanted, fixings, samples) | graph.fixed
        if faults := _fixed_at_another_size(graph, wanted, sample):
            not_rolled += [entry for entry in passes if entry.name == "pack_gates" and not entry.applied]
            loops.check_unrollable(original, sample, next(iter(faults.values())))
            fixed |= faults
            continue
        for name, reason in fixed.items():
            graph.fixed.update(dict.fromkeys(axes.named_axes(named).get(name, ()), reason))
        graph.inputs = named_by_role(graph, axes.named_axes(samples.specs or ()))
        if not (faults := verify(graph)):
            return Rewritten(graph, [e for e in not_rolled if e not in passes] + passes, endings)
        found: Faults = {}
        for spec, got in zip(named, graph.inputs, strict=True):  # capture may have merged the names of axes
            found |= {str(a): faults[b] for a, b in zip(spec.shape, got.shape, strict=True) if b in faults}
        if moved.keys() & found.keys():
            moved, may_move = {}, False  # the other size may have taken a path that the samples do not
        else:
            fixed |= found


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
    if "pack_gates" in skip:
        loops.check_unrollable(original, example, "of --skip pack_gates")
        return example
    return loops.shortened(original, example, wanted)


def _lost(graph: Graph, wanted: Sequence[TensorSpec]) -> Iterator[tuple[str, Axis, int]]:
    """The named axes that capture has fixed and that have no reason yet, with their sizes."""
    for spec, got in zip(wanted, graph.inputs, strict=True):
        for axis, (name, size) in enumerate(zip(spec.shape, got.shape, strict=True)):
            if isinstance(name, str) and isinstance(size, int) and (spec.name, axis) not in graph.fixed:
                yield name, (spec.name, axis), size


def _at_another_size(
    original: Original, wanted: Sequence[TensorSpec], example: Batch, name: str, own: int
) -> Batch | None:
    sizes = (n for n in dict.fromkeys((own - own // 4, own // 2, own - 1, 2 * own)) if n not in (0, 1, own))
    cases = (resized_case(original, wanted, example, name, size) for size in sizes)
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


def _off_coincidences(
    graph: Graph, wanted: list[TensorSpec], fixings: Mapping[Axis, Fixing]
) -> dict[str, int]:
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
    for name, axis, size in _lost(graph, wanted):
        is_unmoved = example[axis[0]].shape[axis[1]] == size
        fixing = fixings.get(axis)  # a layer's width is no coincidence, though a packed LSTM may not check it
        if is_unmoved and fixing and not (fixing.as_number or fixing.in_layer) and axis not in tested:
            example = _at_another_size(graph.original, wanted, example, name, size) or example
    before, after = conditions.sizes_of(graph.example), conditions.sizes_of(example)
    return {name: after[x] for name, (x, *_) in axes.named_axes(wanted).items() if after[x] != before[x]}


def _reasons(
    graph: Graph, wanted: list[TensorSpec], fixings: Mapping[Axis, Fixing], samples: Samples
) -> dict[Axis, str]:
    """Why the trace fixed each axis. A layer's own width needs no reason, unless the user named that axis."""
    declared, reasons = axes.named_axes(samples.specs or ()), {}
    for name, axis, size in _lost(graph, wanted):
        fixing = fixings.get(axis)
        if fixing and (name in declared or not fixing.in_layer):
            reasons[axis] = fixing.reason
        elif _at_another_size(graph.original, wanted, graph.example, name, size):
            of_one = "it has size 1 in the samples, and --input does not name it"
            reasons[axis] = fixing.reason if fixing else of_one if size == 1 else "tracing needs its size"
        elif name in declared:
            reasons[axis] = _RIGID
    return reasons


def _not_granted(graph: Graph, samples: Samples) -> list[str]:
    """A warning for each axis that the user named, and that is fixed."""
    sizes = {spec.name: spec.shape for spec in graph.inputs}
    return [
        f"Axis '{name}' was to be dynamic, but is fixed at {sizes[x][axis]}: "
        f"{graph.fixed.get((x, axis), _RIGID)}."
        for name, ((x, axis), *_) in axes.named_axes(samples.specs or ()).items()
        if isinstance(sizes[x][axis], int)
    ]


def _fixed_at_another_size(graph: Graph, wanted: list[TensorSpec], sample: Batch) -> Faults:
    """Axes that we resized for capture, and that turned out not to be dynamic."""
    return {
        name: graph.fixed.get((spec.name, axis), "the model's code depends on its size")
        for spec, got in zip(wanted, graph.inputs, strict=True)
        for axis, (name, size) in enumerate(zip(spec.shape, got.shape, strict=True))
        if isinstance(name, str) and isinstance(size, int) and size != sample[spec.name].shape[axis]
    }


@dataclass
class _VerifiedExport:
    """Exports each graph that it is shown, and keeps the latest."""

    samples: Samples
    scratch: Scratch
    exported: Exported = field(init=False)
    warnings: list[str] = field(init=False)
    first_failure: InputError | None = None

    def faults(self, graph: Graph) -> Faults:
        _check_data_fits(graph, self.samples, self.first_failure)
        announce("Exporting to ONNX")
        try:
            self.exported = export(graph)
            run = self._open(graph)
            recorded = conditions.simplified(graph.conditions + self.exported.assumed, graph.inputs)
            if faults := _beyond_onnx(graph, recorded):
                return faults
            graph.conditions = necessary_conditions(graph, run, recorded)
            varying = varying_axes(graph, self.samples)
            faults, self.warnings = check_axes(graph, run, varying, lambda: self._why(graph))
        except InputError as failure:
            self.first_failure = self.first_failure or failure
            if not (dynamic := list(axes.named_axes(graph.inputs))):
                raise
            others = [name for name in dynamic if name != "batch"]
            return dict.fromkeys(others or dynamic, f"the export fails otherwise: {first_line(failure, 120)}")
        return _outside_conditions(graph, self.samples) | faults

    def _why(self, graph: Graph) -> str:
        with optional("the search for the cause of a wrong export"):
            return why_different(graph, self.exported, self.scratch.open)
        return ""

    def _open(self, graph: Graph) -> Opened:
        accurate_sums(model := standard.lowered(self.exported.model))
        try:
            return self.scratch.open(model)
        except OSError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                f"ONNX Runtime cannot run the exported model{failing_line(graph, model, error)}: "
                f"{first_line(error)}\nWrite that operation differently, or give it float32 inputs."
            ) from error


def varying_axes(graph: Graph, samples: Samples) -> set[str]:
    """The batch axis, those that the user named, and those that differ between samples."""
    seen = samples.sizes(axes.named_axes(graph.inputs))
    differing = (name for name, sizes in seen.items() if len(set(sizes)) > 1)
    return {"batch", *axes.named_axes(samples.specs or ()), *differing}


def _beyond_onnx(graph: Graph, recorded: Collection[conditions.Condition]) -> Faults:
    """The axes of conditions that the file could not check."""
    return {
        name: f"the model depends on whether {condition.text(graph.inputs)}"
        for condition in recorded
        for name, group in axes.named_axes(graph.inputs).items()
        if not condition.is_computable and set(group) & set(condition.axes)
    }


def _outside_conditions(graph: Graph, samples: Samples) -> Faults:
    """Every sample has to take the captured path. An axis that we resized onto another path is fixed."""
    own, example = conditions.sizes_of(graph.sample), conditions.sizes_of(graph.example)
    if unmet := conditions.broken(graph.conditions, own):
        return {
            name: f"the model takes another path if {unmet[0].text(graph.inputs)}"
            for name, group in axes.named_axes(graph.inputs).items()
            if any(axis in unmet[0].axes and own[axis] != example[axis] for axis in group)
        }
    for index in samples.starts[:-1] if graph.conditions else ():
        if unmet := conditions.broken(graph.conditions, conditions.sizes_of(samples.shapes(index))):
            raise InputError(
                f"The model takes one path if {unmet[0].text(graph.inputs)} and another if not, and the data "
                f"holds both: {samples.place(index)} takes the second. An export follows one path. "
                "Export once for each, or write the branch with torch.cond."
            )
    return {}


def _check_data_fits(graph: Graph, samples: Samples, cause: InputError | None) -> None:
    for shapes in {tuple(samples.shapes(index).items()) for index in range(len(samples))}:
        for spec in graph.inputs:
            for axis, (size, actual) in enumerate(zip(spec.shape, dict(shapes)[spec.name], strict=True)):
                if isinstance(size, int) and size != actual:
                    if cause:  # the axis was fixed only in the hope of getting past that
                        raise cause
                    reason = graph.fixed.get((spec.name, axis), "the model's code depends on its size")
                    raise InputError(
                        f"Axis {axis} of {spec.name} has to be fixed, because {reason}, but the data holds "
                        f"both {size} and {actual} there. Change that in the model, or pad or cut the "
                        "samples to one size."
                    )
