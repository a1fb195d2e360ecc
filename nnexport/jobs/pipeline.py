"""The main job:

load -> probe -> capture, exact passes, export -> choose precisions -> build -> verdict -> report
                                                         ^-- if it says no ------'
"""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from nnexport.drift.baseline import Comparison, compare_with_stock
from nnexport.errors import DriftWarning
from nnexport.export.exporter import export
from nnexport.generation.prepare import prepare_decoder, with_perplexity
from nnexport.generation.sequences import token_samples
from nnexport.graph.cost import flops, sample_ratio
from nnexport.graph.graph import Graph
from nnexport.graph.program import probe
from nnexport.graph.restore import restored
from nnexport.jobs.assembly import Judged, assembled
from nnexport.loading.companions import Companions
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Split, split_samples
from nnexport.loading.model import load_model
from nnexport.loading.raw.columns import given_columns
from nnexport.optional import optional
from nnexport.paths import checked_path, files_in
from nnexport.precision.choose import Chooser
from nnexport.precision.pruning import Pruned
from nnexport.precision.pruning import prune as prune_graph
from nnexport.prepare import prepare
from nnexport.progress import Progress, announce
from nnexport.report.html import write_report
from nnexport.results.folder import MODEL_FILE, check_destination, staged
from nnexport.results.records import Report, Settings
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.settings import as_list, check_patterns, command, make_settings, with_task
from nnexport.targets import target_for
from nnexport.targets.target import Profile, Shipped, Target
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
        settings.columns = companions.columns or settings.columns
        program = probe(source, samples, () if settings.generate else settings.output, zero_padding)
        original, settings.padding_value = program.original, program.zeroed
        runtime.settings = with_perplexity(settings, original, samples)
        check_patterns(settings.keep_float, original.module_names())
        prepared = (prepare_decoder if settings.generate else prepare)(original, samples, settings, scratch)
        graph, exported = prepared.graph, runtime.adapted(prepared.exported)
        profile, split = runtime.profile(graph, exported, samples), _split(samples, graph, settings)
        specs, kept = [*graph.inputs, *graph.output_specs()], scratch.path("reference").parent
        first = split.calibration or split.held_out
        budget = make_budget(
            runtime.settings, program, prepared.scores, specs, first, users_metric, keep_in=kept
        )

        pruned = (
            prune_graph(graph, split, budget, settings.keep_float, scratch)
            if settings.prune
            else Pruned([], [])
        )
        special = runtime.adapted(export(graph)) if pruned.changed else exported
        special, rewrites = runtime.specialized(special, split, scratch)
        chooser = Chooser(graph, special, split, budget, settings, runtime.kernels, runtime.emulated(scratch))
        with staged(path) as folder:
            judged = _first_that_passes(chooser, runtime, profile, pruned.changed, scratch, folder)
            companions.write(folder, budget.task.labels.names if budget.task and budget.task.labels else None)
            stock = judged.built.comparison or Comparison(None, None, [])
            with optional("the comparison with the stock export"):
                stock = judged.built.comparison or compare_with_stock(
                    folder / MODEL_FILE,
                    graph,
                    exported,
                    split,
                    chooser.scratch,
                    timed=runtime.kernels.timed,
                )
            notes = [*source.notes, *companions.notes, *samples.notes]
            report = assembled(
                source.name, runtime.settings, notes, prepared, pruned, rewrites, judged, stock, split
            )
            write_report(folder, report := report.model_copy(update={"command": command(model, given)}))

    if not report.ok:
        warnings.warn(" ".join(report.problems), DriftWarning, stacklevel=2)
    return Result(path, report, graph)


def _first_that_passes(
    chooser: Chooser, target: Target, profile: Profile, is_pruned: bool, scratch: Scratch, folder: Path
) -> Judged:
    """Build and judge ever more exact mixes. Only a float result, or one without the search, can fail."""
    graph, split, budget = chooser.graph, chooser.split, chooser.budget
    stopwatch = Stopwatch(chooser.scratch, split.served)
    chosen, in_doubt = chooser.fastest(), None
    while True:
        built = target.build(graph, chosen, profile, stopwatch, folder)
        provisional = chosen.precision != "fp32" and "fit_budget" not in target.settings.skip
        shipped = Shipped(folder, graph.inputs, built.gpu, trusted=True, provisional=provisional)
        budget = replace(budget, rounded=chosen.precision != "fp32" or is_pruned)
        measured = target.measure(graph.original, shipped, split, budget, scratch)
        if not provisional or not measured.problems(budget):
            notes = [chooser.cost_of_doubt(in_doubt, chosen, stopwatch)] if in_doubt else []
            return Judged(shipped.file, chosen, built, measured, budget, notes)
        if budget.lacks_samples(measured.drift):
            in_doubt = in_doubt or chosen
        for file in files_in(folder):
            file.unlink()
        budget = replace(budget, looks=measured.drift.looks)
        chosen = chooser.more_exact(budget)


def _split(samples: Samples, graph: Graph, settings: Settings) -> Split:
    batch_axes = samples.batch_axes.items()
    return split_samples(
        samples,
        sample_ratio(graph) * sum(map(flops, graph.nodes())),
        batched=bool(batch_axes) and graph.free_axes().issuperset(batch_axes),
        lossy=settings.lowest_precision != "fp32" or settings.prune,
        effort=4 if settings.precision == "int4" else 1,
    )


def _not_default(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of the options of `optimize`."""
    options = (
        x for x in inspect.signature(optimize).parameters.values() if x.name not in ("model", "progress")
    )
    pairs = ((x, arguments[x.name]) for x in options)
    return {x.name: y for x, y in pairs if not (type(y) is type(x.default) and y == x.default)}
