"""The main job: load -> prepare -> choose precisions -> build -> measure -> report."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from nnexport.drift.baseline import Comparison, compare_with_stock
from nnexport.errors import DriftWarning
from nnexport.export.exporter import export
from nnexport.export.needs import runtime_needs
from nnexport.generation.prepare import prepare_decoder, with_perplexity
from nnexport.generation.sequences import token_samples
from nnexport.graph import structure
from nnexport.graph.conditions import requirement
from nnexport.graph.cost import flops, sample_ratio
from nnexport.graph.graph import Graph
from nnexport.graph.program import probe
from nnexport.graph.restore import restored
from nnexport.loading.companions import Companions
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Split, split_samples
from nnexport.loading.model import load_model
from nnexport.loading.raw.columns import given_columns
from nnexport.optional import lost_stages, optional
from nnexport.paths import checked_path, files_in
from nnexport.precision.choose import choose_precisions
from nnexport.precision.plan import with_precisions
from nnexport.precision.pruning import Pruned, prune
from nnexport.prepare import Prepared, prepare
from nnexport.progress import Progress, announce
from nnexport.report.advice import advise
from nnexport.report.html import write_report
from nnexport.results.folder import check_destination, staged
from nnexport.results.machine import describe_machine
from nnexport.results.records import Input, Report, Settings
from nnexport.runtimes.ranges import measure_ranges
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.settings import as_list, check_patterns, command, make_settings, with_task
from nnexport.targets import target_for
from nnexport.targets.target import Shipped, Target
from nnexport.verdict.budget import make_budget
from nnexport.workspace import ordinary_torch, workspace


@dataclass
class Result:
    path: Path
    report: Report
    _graph: Graph = field(repr=False)

    @cached_property
    def module(self) -> nn.Module:
        """The rewritten (and pruned) model, in float. It runs, compiles and exports in PyTorch."""
        with ordinary_torch():
            return restored(self._graph)


def optimize(
    model: Any,
    data: Any = None,
    out: str | os.PathLike | None = None,
    *,
    input: Sequence[str] | str = (),
    code: str | os.PathLike | None = None,
    args: Mapping[str, Any] | None = None,
    trust_pickle: bool = False,
    weights: str | None = None,
    target: str = "cpu",
    precision: str = "int8",
    max_drift: float = 0.10,
    max_kl: float | str | None = "auto",
    keep_float: Sequence[str] | str = (),
    skip: Sequence[str] | str = (),
    threads: int | None = None,
    shape_range: Sequence[str] | str = (),
    preprocess: str | Callable[..., Any] | None = None,
    columns: Sequence[str] | str | None = None,
    label: str | None = None,
    state: Sequence[str] | Mapping[str, str] | str = (),
    max_loss: float | None = None,
    metric: str | Callable[..., Any] | None = None,
    output: Sequence[str] | str = (),
    min_runtime: str | None = None,
    generate: bool = False,
    prune: bool = False,
    zero_padding: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Optimize a module, or a model file, into the folder `out`. The arguments mirror the command's flags.

    Raises `InputError` if an input cannot be used. A result that is over its budget is still written, with
    `report.ok` false and a `DriftWarning`.
    """
    given = _not_default(locals())
    table = given_columns(columns, label)
    settings = make_settings(
        target=target,
        precision=precision,
        max_drift=max_drift,
        max_kl=max_kl,
        keep_float=keep_float,
        skip=skip,
        threads=threads,
        shape_range=shape_range,
        output=output,
        min_runtime=min_runtime,
        generate=generate,
        prune=prune,
        zero_padding=zero_padding,
        state=state,
        columns=table,
    )
    settings, users_metric = with_task(settings, max_loss=max_loss, metric=metric, preprocess=preprocess)
    runtime = target_for(settings)
    runtime.check_available()
    with workspace(settings.threads, progress) as scratch:
        announce("Loading the model")
        source = load_model(model, code=code, args=args, trust_pickle=trust_pickle, weights=weights)
        path = checked_path("-o", f"{source.name}.nnexport" if out is None else out)
        check_destination(path, files_in(model, data, code))
        companions = Companions(source, scratch.path("companions"), table)
        if settings.generate:
            samples = token_samples(companions, data, as_list("--input", input), preprocess, settings.output)
        else:
            samples = companions.samples(data, as_list("--input", input), preprocess)
        program = probe(source, samples, () if settings.generate else settings.output, zero_padding)
        original, settings.padding_value = program.original, program.zeroed
        runtime.settings = with_perplexity(settings, original, samples)
        check_patterns(settings.keep_float, original.module_names())
        prepared = (prepare_decoder if settings.generate else prepare)(original, samples, settings, scratch)
        with staged(path) as folder:
            report = _build_and_measure(companions, samples, prepared, users_metric, runtime, scratch, folder)
            write_report(folder, report := report.model_copy(update={"command": command(model, given)}))

    if not report.ok:
        warnings.warn(" ".join(report.problems), DriftWarning, stacklevel=2)
    return Result(path, report, prepared.graph)


def _not_default(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of the options of `optimize`."""
    options = (
        x for x in inspect.signature(optimize).parameters.values() if x.name not in ("model", "progress")
    )
    pairs = ((x, arguments[x.name]) for x in options)
    return {x.name: y for x, y in pairs if not (type(y) is type(x.default) and y == x.default)}


def _build_and_measure(
    companions: Companions,
    samples: Samples,
    prepared: Prepared,
    metric: Callable[..., Any] | None,
    target: Target,
    scratch: Scratch,
    folder: Path,
) -> Report:
    source = companions.source
    graph, settings, kernels = prepared.graph, target.settings, target.kernels
    exported = target.adapted(prepared.exported)
    profile = target.profile(graph, exported, samples)
    split = _split(samples, graph, settings)
    specs = [*graph.inputs, *graph.output_specs()]
    budget = make_budget(
        settings, prepared.scores, specs, graph.original, split.calibration or split.held_out, metric
    )

    pruned = prune(graph, split, budget, settings.keep_float, scratch) if settings.prune else Pruned([], [])
    special, rewrites = target.specialized(export(graph) if pruned.changed else exported, split, scratch)
    rewrites = [outcome.record("prune") for outcome in pruned.outcomes] + rewrites
    chosen = choose_precisions(graph, special, split, budget, settings, kernels, target.emulated(scratch))
    built = target.build(graph, chosen, profile, Stopwatch(target.emulated(scratch), split.served), folder)
    task = budget.task
    companions.write(folder, task.labels.names if task and task.labels else None)

    shipped = Shipped(folder, graph.inputs, built.gpu, trusted=True)
    measured = target.measure(graph.original, shipped, split, budget, scratch)
    stock = Comparison(None, None, [])
    with optional("the comparison with the stock export"):
        stock = built.comparison or compare_with_stock(
            shipped.file, prepared.program, graph, exported, split, scratch, timed=kernels.timed
        )

    needs, too_new = runtime_needs(shipped.file, settings.min_runtime)
    problems = [*budget.problems(measured.outputs, measured.task), *measured.failed_checks(), *too_new]
    data_notes = [*companions.notes, *samples.notes, *(task.notes if task else ())]
    slow = lost_stages() or stock.warnings(settings.lowest_precision, chosen.precision)
    report = Report(
        model=source.name,
        ok=not problems,
        problems=problems,
        warnings=[
            *prepared.warnings,
            *pruned.warnings,
            *chosen.warnings,
            *built.warnings,
            *measured.warnings,
            *slow,
        ],
        notes=source.notes + data_notes + chosen.notes + _left_out(graph) + measured.notes + stock.notes,
        precision=chosen.precision,
        simulated=measured.simulated,
        settings=settings,
        machine=describe_machine(),
        data=measured.data,
        speed=stock.speed,
        size=stock.size,
        gpu=built.gpu,
        needs=needs,
        task=measured.task,
        generation=built.generation,
        search=chosen.search,
        inputs=_inputs(graph, split),
        size_conditions=requirement(graph.conditions, graph.inputs),
        outputs=measured.outputs,
        layers=with_precisions(measured.layers, built.layers),
        passes=prepared.passes + rewrites + chosen.passes + built.passes,
        checks=measured.checks,
    )
    return report.model_copy(update={"advice": advise(report)})


def _split(samples: Samples, graph: Graph, settings: Settings) -> Split:
    batch_axes = samples.batch_axes.items()
    return split_samples(
        samples,
        sample_ratio(graph) * sum(map(flops, graph.nodes())),
        batched=bool(batch_axes) and graph.free_axes().issuperset(batch_axes),
        lossy=settings.lowest_precision != "fp32" or settings.prune,
        effort=4 if settings.precision == "int4" else 1,
    )


def _inputs(graph: Graph, split: Split) -> list[Input]:
    seen = () if split.held_out.samples.synthetic else (split.calibration, split.held_out)
    ranges = measure_ranges(batch for part in seen for batch in part.first(len(part), 1))
    return [
        Input(
            name=name,
            shape=list(shape),
            dtype=dtype,
            missing_values=name in split.held_out.samples.incomplete,
            fixed={n: why for (x, n), why in graph.fixed.items() if x == name and isinstance(shape[n], int)},
            **ranges.get(name, {}),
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
