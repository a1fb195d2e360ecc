"""From the user's module to a float ONNX model whose dynamic axes are known to work.

    capture -> roll loops -> exact passes -> export -> compare at other sizes

If an axis fails at any of these steps, they run again as `attempts.py` decides. A branch on a size leaves the
axis dynamic, and becomes one of the graph's conditions, which the shipped file checks.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from nnexport.attempts import Attempt, Faults, Retry, first_attempt, not_granted
from nnexport.errors import InputError, first_line
from nnexport.export import standard
from nnexport.export.diagnosis import failing_line, why_different
from nnexport.export.exporter import Exported, export
from nnexport.export.sums import accurate_sums
from nnexport.graph import axes, conditions
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.graph.rolling import Packed, roll_loops
from nnexport.loading.data.samples import Samples
from nnexport.optional import optional
from nnexport.passes.sequence import apply_passes
from nnexport.progress import announce
from nnexport.results.records import Pass, Settings
from nnexport.runtimes.scratch import Opened, Scratch
from nnexport.tensors import Batch
from nnexport.verdict.endings import Endings, find_endings
from nnexport.verdict.shapes import check_axes, necessary_conditions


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
    warnings = not_granted(rewritten.graph, samples) + export.warnings
    return Prepared(**vars(rewritten), exported=export.exported, warnings=warnings)


def rewrite(
    original: Original,
    samples: Samples,
    settings: Settings,
    verify: Callable[[Graph], Faults] = lambda _: {},
    sample: Batch | None = None,
) -> Rewritten:
    """Capture and rewrite the model, with ever fewer dynamic axes until `verify` finds no fault."""
    attempt = first_attempt(original, samples, sample)
    while True:
        try:
            rewritten = _rewritten(attempt, settings.skip)
            attempt.fix_axes(rewritten.graph, verify(rewritten.graph))
            return rewritten
        except Retry as retry:
            attempt = retry.attempt


def _rewritten(attempt: Attempt, skip: Collection[str]) -> Rewritten:
    announce("Capturing and rewriting the model" + (", with fewer dynamic axes" if attempt.fixed else ""))
    graph = attempt.capture(skip)
    endings = find_endings(graph)
    graph, rolled = _with_loops_rolled(graph, skip)
    attempt.avoid_coincidences(graph)
    passes = rolled + apply_passes(graph, skip)
    attempt.settle_axes(graph, [entry for entry in rolled if not entry.applied])
    return Rewritten(graph, [entry for entry in attempt.not_rolled if entry not in passes] + passes, endings)


def _with_loops_rolled(graph: Graph, skip: Collection[str]) -> tuple[Graph, list[Pass]]:
    if "roll_loops" not in skip:
        with optional("the rolling of loops"), graph.all_or_nothing():
            rolled, outcomes = roll_loops(graph, pack="pack_gates" not in skip)
            return rolled, [
                x.record("pack_gates" if isinstance(x, Packed) else "roll_loops") for x in outcomes
            ]
    return graph, []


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
            if faults := self._settle_conditions(graph, run := self._open(graph)):
                return faults
            varying = varying_axes(graph, self.samples)
            faults, self.warnings = check_axes(graph, run, varying, lambda: self._why(graph))
        except InputError as failure:
            self.first_failure = self.first_failure or failure
            return _suspects(graph, failure)
        return _outside_conditions(graph, self.samples) | faults

    def _settle_conditions(self, graph: Graph, run: Opened) -> Faults:
        """Leave `graph` the conditions on sizes that the file needs, if it can check them all."""
        recorded = conditions.simplified(graph.conditions + self.exported.assumed, graph.inputs)
        if not (faults := _beyond_onnx(graph, recorded)):
            graph.conditions = necessary_conditions(graph, run, recorded)
        return faults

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


def _suspects(graph: Graph, failure: InputError) -> Faults:
    """The axes to fix after an export has failed: the batch last. With none left, the failure stands."""
    if not (dynamic := list(axes.named_axes(graph.inputs))):
        raise failure
    others = [name for name in dynamic if name != "batch"]
    return dict.fromkeys(others or dynamic, f"the export fails otherwise: {first_line(failure, 120)}")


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
