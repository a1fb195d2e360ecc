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
from nnexport.generation.sequences import token_samples, tokens_of
from nnexport.graph.cost import flops, sample_ratio
from nnexport.graph.graph import Graph
from nnexport.graph.program import Program, probe
from nnexport.graph.restore import restored
from nnexport.jobs.assembly import Judged, assembled
from nnexport.loading.companions import Companions
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Split, samples_for, split_samples
from nnexport.loading.fingerprints import origin_of
from nnexport.loading.model import load_model
from nnexport.loading.raw.columns import given_columns
from nnexport.loading.raw.processors import Processors
from nnexport.optional import optional
from nnexport.paths import checked_path, files_in
from nnexport.precision.choose import Chooser
from nnexport.precision.lengths import with_long_samples
from nnexport.precision.pruning import Pruned, prune
from nnexport.precision.suggest import Doubt, suggestion
from nnexport.prepare import Prepared, prepare
from nnexport.progress import Progress, announce, caution
from nnexport.report.html import write_report
from nnexport.results.folder import check_destination, staged
from nnexport.results.records import Report, Settings
from nnexport.runtimes.decoding.options import unapplied_settings
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.settings import as_list, check_patterns, command, idle_patterns, make_settings, with_task
from nnexport.targets import target_for
from nnexport.targets.target import Profile, Shipped, Target
from nnexport.tasks.choice import Intent
from nnexport.tasks.task import output_facts
from nnexport.tensors import ranges_by_axis
from nnexport.verdict.budget import Budget, make_budget
from nnexport.verdict.purposes import Purposes, find_purposes, without_unread_padding
from nnexport.workspace import ordinary_torch, workspace

_IN_DOUBT = "More samples could buy more int8: it was within the budget, but these are too few to be sure."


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
    task: str | Sequence[str] | Mapping[str, str] | Callable[..., Any] | None = None,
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
    settings, intent = with_task(settings, task=task, max_loss=max_loss, metric=metric, preprocess=preprocess)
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
        origin = origin_of(source, samples)

        program = probe(source, samples, () if settings.generate else settings.output, zero_padding)
        own = Processors(companions.folder(needed=False))
        program = without_unread_padding(program, samples, intent, own)
        original, settings.padding_value = program.original, program.zeroed
        runtime.settings = with_perplexity(settings, original, samples)
        check_patterns(settings.keep_float, original.module_names())
        prepared = (prepare_decoder if settings.generate else prepare)(original, samples, settings, scratch)
        prepared.warnings += idle_patterns(settings.keep_float, (x.name for x in prepared.exported.layers))

        with staged(path) as folder:
            purposes = _purposes(runtime.settings, intent, program, prepared, samples, own)
            judged = _optimized(program, prepared, samples, purposes, runtime, scratch, folder)
            labels = purposes.scoring and purposes.scoring.labels
            companions.write(folder, labels.names if labels else None)
            notes = [*source.notes, *companions.notes, *samples.notes]
            notes += unapplied_settings(folder) if settings.generate else []
            report = assembled(source.name, runtime.settings, notes, prepared, judged)
            report.origin, report.command = origin, command(origin.pinned or model, given)
            write_report(folder, report)

    if not report.ok:
        warnings.warn(" ".join(report.problems), DriftWarning, stacklevel=2)
    return Result(path, report, prepared.graph)


def _purposes(
    settings: Settings,
    intent: Intent,
    program: Program,
    prepared: Prepared,
    samples: Samples,
    own: Processors,
) -> Purposes:
    inputs, outputs = prepared.graph.inputs, prepared.graph.output_specs()
    facts = {y.name: output_facts(y, inputs, *prepared.endings[y.name]) for y in outputs}
    return find_purposes(settings, intent, program, samples, facts, [*inputs, *outputs], own)


def _optimized(
    program: Program,
    prepared: Prepared,
    samples: Samples,
    purposes: Purposes,
    target: Target,
    scratch: Scratch,
    folder: Path,
) -> Judged:
    """From the float export to the files in `folder`, with the verdict on them."""
    graph, settings, emulated = prepared.graph, target.settings, target.emulated(scratch)
    exported = target.adapted(prepared.exported)
    profile = target.profile(graph, exported, samples)
    sample_flops = sample_ratio(graph) * sum(map(flops, graph.nodes()))
    split = _split(samples, sample_flops, graph, settings, profile)
    budget = make_budget(
        settings, program, purposes, split.calibration or split.held_out, scratch.new_folder()
    )
    needed, too_few = _too_few_samples(budget, split, settings)
    if needed:
        settings = settings.model_copy(update={"precision": "fp32", "prune": False})

    pruned = prune(graph, split, budget, settings.keep_float, scratch) if settings.prune else Pruned([], [])
    split = with_long_samples(split, graph, exported, profile, sample_flops, emulated)
    special, rewrites = target.specialized(
        target.adapted(export(graph)) if pruned.changed else exported, split, scratch
    )

    # The fastest mix, then a more exact one, then fp32. The verdict on fp32, or without the search, is final.
    chooser = Chooser(graph, special, split, budget, settings, target.kernels, emulated)
    stopwatch = Stopwatch(emulated, split.served)
    chosen, in_doubt = chooser.fastest(), None
    while True:
        built = target.build(graph, chosen, profile, stopwatch, folder)
        provisional = chosen.precision != "fp32" and "fit_budget" not in settings.skip
        shipped = Shipped(folder, graph.inputs, built.gpu, trusted=True, provisional=provisional)
        budget = replace(budget, rounded=chosen.precision != "fp32" or pruned.changed)
        measured = target.measure(
            graph.original, target.measurable(shipped, split, scratch), split, budget, scratch
        )
        if not provisional or not measured.problems(budget):
            break
        in_doubt = in_doubt or (
            Doubt(chosen, measured.drift) if budget.lacks_samples(measured.drift) else None
        )
        for file in files_in(folder):
            file.unlink()
        budget = replace(budget, looks=measured.drift.looks)
        chosen = chooser.more_exact(budget)
    faster = None
    with optional("the search for what holds speed back"):
        faster = suggestion(chooser, purposes, chosen, in_doubt, needed)
    notes = [_IN_DOUBT] if in_doubt and not (faster and faster.cause == "samples") else []

    stock = Comparison(None, None, [])
    with optional("the comparison with the stock export"):
        stock = built.comparison or compare_with_stock(
            shipped.file, graph, exported, split, emulated, timed=target.kernels.timed
        )
    cautions = too_few or list(stock.warnings(settings.lowest_precision, chosen.precision))
    verdict = (shipped.file, split, budget, pruned, rewrites, chosen, built, measured, stock)
    return Judged(*verdict, purposes.found, faster, notes, cautions)


def _too_few_samples(budget: Budget, split: Split, settings: Settings) -> tuple[int, list[str]]:
    """How many it takes, if no rounded result could pass --max-loss. The user hears of that at once."""
    is_lossy = settings.lowest_precision != "fp32" or settings.prune
    if not is_lossy or "fit_budget" in settings.skip or not (needed := budget.samples_needed(split.held_out)):
        return 0, []
    text = (
        f"Too few samples to show a loss as small as --max-loss {settings.max_loss:g}, so the result is "
        f"fp32. That takes {needed:,} held-out samples even if no answer changes, and there are "
        f"{len(split.held_out):,}. Give at least {samples_for(needed):,} in all, or a larger --max-loss."
    )
    caution(text)
    return samples_for(needed), [text]


def _split(
    samples: Samples, sample_flops: float, graph: Graph, settings: Settings, profile: Profile
) -> Split:
    batch_axes = samples.batch_axes.items()
    return split_samples(
        samples,
        sample_flops,
        batched=bool(batch_axes) and graph.free_axes().issuperset(batch_axes),
        lossy=settings.lowest_precision != "fp32" or settings.prune,
        effort=4 if settings.precision == "int4" else 1,
        tokens=tokens_of(samples),
        ranges=ranges_by_axis(profile if settings.shape_range else {}, graph.inputs),
    )


def _not_default(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of the options of `optimize`."""
    options = (
        x for x in inspect.signature(optimize).parameters.values() if x.name not in ("model", "progress")
    )
    pairs = ((x, arguments[x.name]) for x in options)
    return {x.name: y for x, y in pairs if not (type(y) is type(x.default) and y == x.default)}
