"""The main job:

load -> probe -> capture, exact passes, export -> analyse -> plan -> build -> verdict -> report
                                                  (cached)    ^-- if it says no --'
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

from nnexport.cache import Cache
from nnexport.drift.baseline import Comparison, compare_with_stock
from nnexport.errors import DriftWarning
from nnexport.export.exporter import Exported, export
from nnexport.generation.prepare import prepare_decoder, with_perplexity
from nnexport.generation.sequences import token_samples, tokens_of
from nnexport.graph.cost import flops, sample_ratio
from nnexport.graph.graph import Graph
from nnexport.graph.program import Program, probe
from nnexport.graph.restore import restored
from nnexport.jobs.assembly import Judged, Verdict, assembled
from nnexport.jobs.keys import cache_for, export_identity, graph_identity
from nnexport.loading.companions import Companions
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Split, samples_for, split_samples
from nnexport.loading.fingerprints import origin_of
from nnexport.loading.model import load_model
from nnexport.loading.raw.columns import given_columns
from nnexport.loading.raw.processors import Processors
from nnexport.optional import optional
from nnexport.paths import checked_path, files_in
from nnexport.precision.analysis import Analysis, analyse
from nnexport.precision.choose import Chooser
from nnexport.precision.lengths import with_long_samples
from nnexport.precision.plan import Kernels, Precisions
from nnexport.precision.pruning import Pruned, prune
from nnexport.precision.suggest import Doubt, suggestion
from nnexport.prepare import Prepared, prepare
from nnexport.progress import Progress, announce, caution
from nnexport.report.html import write_report
from nnexport.results.folder import check_destination, staged
from nnexport.results.records import Pass, Report, Settings
from nnexport.runtimes.decoding.options import unapplied_settings
from nnexport.runtimes.scratch import Scratch, Stopwatch
from nnexport.settings import (
    as_list,
    check_patterns,
    command,
    idle_patterns,
    layers_around,
    make_settings,
    with_task,
)
from nnexport.targets import target_for
from nnexport.targets.target import Profile, Shipped, Target
from nnexport.tasks.choice import Intent
from nnexport.tasks.task import output_facts
from nnexport.tensors import ranges_by_axis
from nnexport.verdict.budget import Budget, make_budget
from nnexport.verdict.purposes import Purposes, find_purposes, without_unread_padding
from nnexport.verdict.state import with_true_states
from nnexport.workspace import ordinary_torch, workspace

_IN_DOUBT = "More samples could buy more int8: a faster mix met the budget, on too few samples to be sure."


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
    no_cache: bool = False,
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
        cache = cache_for(origin, settings, lasting=not no_cache)
        prepared = (prepare_decoder if settings.generate else prepare)(original, samples, settings, scratch)
        names = list(original.module_names()), [x.name for x in prepared.exported.layers]
        prepared.warnings += idle_patterns(settings.keep_float, *names)
        runtime.settings.keep_float += layers_around(settings.keep_float, *names)

        with staged(path) as folder:
            purposes = _purposes(runtime.settings, intent, program, prepared, samples, own)
            judged = _Job(program, prepared, samples, purposes, runtime, scratch, cache).run(folder)
            labels = purposes.scoring and purposes.scoring.labels
            companions.write(folder, labels.names if labels else None)
            notes = [*source.notes, *companions.notes, *samples.notes]
            notes += unapplied_settings(folder) if settings.generate else []
            report = assembled(source.name, runtime.settings, notes, prepared, judged)
            report.origin, report.command = origin, command(origin.pinned or model, given)
            write_report(folder, report, path)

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


@dataclass
class _Job:
    """From the float export to the files in a folder, with the verdict on them."""

    program: Program
    prepared: Prepared
    samples: Samples
    purposes: Purposes
    target: Target
    scratch: Scratch
    cache: Cache

    def __post_init__(self) -> None:
        """Divides the samples, and sets the budget."""
        self.graph, self.settings = self.prepared.graph, self.target.settings
        self.emulated = self.target.emulated(self.scratch)
        self.exported = self.target.adapted(self.prepared.exported)
        self.profile = self.target.profile(self.graph, self.exported, self.samples)
        self.sample_flops = sample_ratio(self.graph) * sum(map(flops, self.graph.nodes()))
        self.split = _split(self.samples, self.sample_flops, self.graph, self.settings, self.profile)
        some = self.split.calibration or self.split.held_out
        self.budget = make_budget(self.settings, self.program, self.purposes, some, self.scratch.new_folder())
        self.needed, self.too_few = _too_few_samples(self.budget, self.split, self.settings)
        if self.needed:
            self.settings = self.settings.model_copy(update={"precision": "fp32", "prune": False})
        self.cache = self.cache.at(graph_identity(self.graph))

    def run(self, folder: Path) -> Judged:
        pruned = self._pruned()
        cache = self.cache.at(graph_identity(self.graph)) if pruned.changed else self.cache
        exported, rewrites = self._specialized(pruned, cache)
        analysis = self._analysis(exported, cache.at(export_identity(exported.model)))
        kernels = _kernels(self.target, self.settings.min_runtime)
        chooser = Chooser(
            self.graph, exported, analysis, self.split, self.budget, self.settings, kernels, self.emulated
        )
        verdict, doubt = self._first_that_passes(chooser, pruned, folder)

        faster = None
        with optional("the search for what holds speed back"):
            faster = suggestion(chooser, self.purposes, verdict.chosen, doubt, self.needed)
        notes = [_IN_DOUBT] if doubt and not (faster and faster.cause == "samples") else []
        stock = self._against_stock(verdict)
        slow = stock.warnings(self.settings.lowest_precision, verdict.chosen.precision)
        found = (verdict, self.split, pruned, rewrites, stock, self.purposes.found, faster)
        return Judged(*found, notes, self.too_few or list(slow), self.cache.reused)

    def _pruned(self) -> Pruned:
        if not self.settings.prune:
            return Pruned([], [])
        return prune(self.graph, self.split, self.budget, self.settings.keep_float, self.scratch)

    def _specialized(self, pruned: Pruned, cache: Cache) -> tuple[Exported, list[Pass]]:
        """The float model as the target wants it, for samples that now include long ones."""
        job = (self.split, self.graph, self.exported, self.profile, self.sample_flops, self.emulated)
        self.split = with_long_samples(*job, self.cache)
        exported = self.target.adapted(export(self.graph)) if pruned.changed else self.exported
        found = self.target.specialized(exported, self.split, self.scratch, cache)
        if (state := self.budget.state) and self.settings.lowest_precision != "fp32":
            calibration = with_true_states(self.split.calibration, state, self.graph.original)
            self.split = replace(self.split, calibration=calibration)
        return found

    def _analysis(self, exported: Exported, cache: Cache) -> Analysis | None:
        if self.settings.lowest_precision not in ("int4", "int8"):
            return None
        kernels = _kernels(self.target, self.settings.min_runtime), _kernels(self.target, None)
        return analyse(self.graph, exported, self.split, self.budget.state, *kernels, self.emulated, cache)

    def _first_that_passes(
        self, chooser: Chooser, pruned: Pruned, folder: Path
    ) -> tuple[Verdict, Doubt | None]:
        """The fastest mix, then a more exact one, then fp32."""
        chosen, budget, doubt = chooser.fastest(), self.budget, None
        while True:
            budget = replace(budget, rounded=chosen.precision != "fp32" or pruned.changed)
            if (verdict := self._built_and_judged(chosen, budget, folder)).is_final:
                return verdict, doubt
            drift = verdict.measured.drift
            doubt = doubt or (Doubt(chosen, drift) if budget.lacks_samples(drift) else None)
            for file in files_in(folder):
                file.unlink()
            budget = replace(budget, looks=drift.looks)
            chosen = chooser.more_exact(budget)

    def _built_and_judged(self, chosen: Precisions, budget: Budget, folder: Path) -> Verdict:
        """Nothing here reads the cache. The verdict on fp32, or without the search, is final."""
        target, graph, split, scratch = self.target, self.graph, self.split, self.scratch
        built = target.build(graph, chosen, self.profile, Stopwatch(self.emulated, split.served), folder)
        provisional = chosen.precision != "fp32" and "fit_budget" not in self.settings.skip
        shipped = Shipped(folder, graph.inputs, built.gpu, trusted=True, provisional=provisional)
        measured = target.measure(
            graph.original, target.measurable(shipped, split, scratch), split, budget, scratch
        )
        is_final = not (provisional and measured.problems(budget))
        return Verdict(shipped.file, chosen, built, budget, measured, is_final)

    def _against_stock(self, verdict: Verdict) -> Comparison:
        job = (verdict.file, self.graph, self.exported, self.split, self.emulated, self.cache)
        with optional("the comparison with the stock export"):
            return verdict.built.comparison or compare_with_stock(*job, timed=self.target.kernels.timed)
        return Comparison(None, None, [])


def _kernels(target: Target, min_runtime: str | None) -> Kernels:
    settings = target.settings.model_copy(update={"min_runtime": min_runtime})
    kernels = replace(target, settings=settings).kernels
    return replace(kernels, rates=None) if "weigh_costs" in settings.skip else kernels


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
