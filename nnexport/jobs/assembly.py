"""Gather what the stages of `optimize` found into its report."""

from pathlib import Path
from typing import NamedTuple

from nnexport import structure
from nnexport.drift.baseline import Comparison
from nnexport.drift.verify import Measurement
from nnexport.export.needs import runtime_needs
from nnexport.export.size_checks import range_conditions
from nnexport.graph.conditions import requirement
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Split
from nnexport.optional import lost_stages
from nnexport.precision.plan import Precisions, with_precisions
from nnexport.precision.pruning import Pruned
from nnexport.prepare import Prepared
from nnexport.progress import stage_seconds
from nnexport.report.advice import advise
from nnexport.report.wording import for_the_caller
from nnexport.results.machine import describe_machine
from nnexport.results.records import Input, Pass, Purpose, Report, Settings, State, Suggestion
from nnexport.runtimes.ranges import measure_ranges
from nnexport.targets.target import Built
from nnexport.verdict.budget import Budget


class Verdict(NamedTuple):
    """A mix that was built, and what was measured of its file."""

    file: Path
    chosen: Precisions
    built: Built
    budget: Budget
    measured: Measurement
    is_final: bool  # it passed, or nothing more exact may take its place


class Judged(NamedTuple):
    """The verdict on the mix that ships, and all else that the job has found."""

    verdict: Verdict
    split: Split
    pruned: Pruned
    rewrites: list[Pass]  # that the target made
    stock: Comparison
    purposes: list[Purpose]
    suggestion: Suggestion | None
    notes: list[str]
    warnings: list[str]  # on its speed
    reused: list[str]  # what came from the cache


def assembled(model: str, settings: Settings, notes: list[str], prepared: Prepared, judged: Judged) -> Report:
    """`notes` are those on the model and the data."""
    graph, split, pruned, stock = prepared.graph, judged.split, judged.pruned, judged.stock
    file, chosen, built, budget, measured, _ = judged.verdict
    needs, too_new = runtime_needs(file, settings.min_runtime)
    problems = measured.problems(budget) + too_new
    warnings = [*prepared.warnings, *pruned.warnings, *chosen.warnings, *built.warnings, *measured.warnings]
    notes = [*notes, *budget.notes(settings), *chosen.notes, *judged.notes, *_left_out(graph)]
    cuts = [outcome.record("prune") for outcome in pruned.outcomes]
    fields = measured.fields()
    fields["warnings"] = [*warnings, *lost_stages(), *judged.warnings]
    fields["notes"] = [*notes, *measured.notes, *stock.notes]
    fields["layers"] = with_precisions(measured.layers, built.layers)
    report = Report(
        **fields,
        model=model,
        ok=not problems,
        problems=problems,
        precision=chosen.precision,
        settings=settings,
        machine=describe_machine(),
        speed=stock.speed,
        size=stock.size,
        gpu=built.gpu,
        needs=needs,
        tasks=judged.purposes,
        suggestion=judged.suggestion,
        arithmetic=chosen.arithmetic,
        generation=built.generation,
        search=chosen.search,
        state=budget.state,
        inputs=_inputs(graph, split, measured.data.held_out, budget.state),
        size_conditions=requirement(
            [*graph.conditions, *range_conditions(settings.shape_range, graph.inputs)], graph.inputs
        ),
        passes=prepared.passes + cuts + judged.rewrites + chosen.passes + built.passes,
        seconds=stage_seconds(),
        reused=judged.reused,
    )
    return for_the_caller(report.model_copy(update={"advice": advise(report)}))


def _inputs(graph: Graph, split: Split, judged: int, state: State | None) -> list[Input]:
    seen = () if split.held_out.samples.synthetic else (split.calibration, split.held_out.first(judged))
    ranges = measure_ranges(batch for part in seen for batch in part.first(len(part), 1))
    states = state.pairs if state else {}  # their range in the samples says nothing of a stream
    return [
        Input(
            name=name,
            shape=list(shape),
            dtype=dtype,
            missing_values=name in split.held_out.samples.incomplete,
            fixed={n: why for (x, n), why in graph.fixed.items() if x == name and isinstance(shape[n], int)},
            **({} if name in states else ranges.get(name, {})),
        )
        for name, shape, dtype in graph.inputs
    ]


def _left_out(graph: Graph) -> list[str]:
    leaves = (leaf for _, leaf in structure.leaves(graph.original.call(graph.example)))
    others = (x for x in leaves if not (structure.tensors(x) or isinstance(x, int | float | str | None)))
    kinds = sorted({type(leaf).__name__ for leaf in others})
    notes = [f"Left out the {kind} that forward returns: only tensors can be exported." for kind in kinds]
    if (line := graph.original.other_branch) is not None:
        notes.append(f"Left out the branch for `is_in_onnx_export()`{line}: it gives other outputs.")
    return notes
