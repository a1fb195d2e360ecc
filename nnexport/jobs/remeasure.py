"""Measure an existing result again: the files that are in its folder now, on new data."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnexport import formatting
from nnexport.errors import DriftWarning, InputError
from nnexport.generation.sequences import token_samples, tokens_of
from nnexport.graph.layers import Call
from nnexport.graph.original import Original
from nnexport.graph.program import keep_outputs, probe
from nnexport.loading.companions import Companions
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import all_held_out
from nnexport.loading.fingerprints import origin_of
from nnexport.loading.model import Source, load_model
from nnexport.loading.raw.columns import given_columns
from nnexport.loading.raw.processors import Processors
from nnexport.optional import lost_stages
from nnexport.paths import checked_path, files_in
from nnexport.precision.plan import LayerPrecision, with_precisions
from nnexport.progress import Progress, announce, stage_seconds
from nnexport.report import wording
from nnexport.report.advice import advise, worst_layers
from nnexport.report.html import write_report
from nnexport.results.folder import check_destination, staged
from nnexport.results.machine import describe_machine
from nnexport.results.records import Layer, Origin, Report
from nnexport.runtimes.session import open_result
from nnexport.settings import with_limits, with_task
from nnexport.targets import target_for
from nnexport.targets.target import Shipped
from nnexport.tasks.stored import judged_purposes, stored_facts
from nnexport.tensors import BATCH, TensorSpec, ranges_by_axis
from nnexport.verdict import rule
from nnexport.verdict.budget import Budget, make_budget
from nnexport.verdict.purposes import find_purposes, without_unread_padding
from nnexport.workspace import workspace

_GROWTH, _NOTICEABLE = 5, 0.02  # of a layer's local error


def drift(
    model: Any,
    folder: str | os.PathLike,
    *,
    data: Any,
    out: str | os.PathLike | None = None,
    code: str | os.PathLike | None = None,
    args: Mapping[str, Any] | None = None,
    trust_pickle: bool = False,
    weights: str | None = None,
    max_drift: float | None = None,
    max_kl: float | str | None = None,
    threads: int | None = None,
    provider: str | None = None,
    preprocess: Any = None,
    columns: Sequence[str] | str | None = None,
    label: str | None = None,
    task: Any = None,
    max_loss: float | None = None,
    metric: Any = None,
    progress: Progress | None = None,
) -> Report:
    """A limit that is not given is the one stored in the folder. Only `out` is ever written to."""
    folder = checked_path("the result folder", folder)
    session = open_result(folder, threads=threads, provider=provider or "cpu")
    stored, inputs, outputs = session.report, session.inputs, session.outputs
    own = Processors(session.files)
    del session  # the target opens the file its own way
    _check_belongs(stored, inputs, outputs, folder)
    kl = "auto" if max_kl is None else max_kl
    settings = with_limits(stored.settings, max_drift=max_drift, max_kl=kl, threads=threads)
    settings, intent = with_task(settings, task=task, max_loss=max_loss, metric=metric, preprocess=preprocess)
    if out is not None:
        check_destination(checked_path("-o", out), files_in(model, folder, data, code))
    with workspace(settings.threads, progress) as scratch:
        announce("Loading the model")
        model, pinning = _at_stored_revision(model, stored.origin)
        source = load_model(model, code=code, args=args, trust_pickle=trust_pickle, weights=weights)
        # The data is held to the file's inputs. `--input` cannot declare a scalar.
        declared = [str(x) for x in inputs if x.shape]
        companions = Companions(source, scratch.path("companions"), given_columns(columns, label, settings))
        if settings.generate:
            samples = token_samples(
                companions, data, (), preprocess, settings.output, stored.data.sample_rate
            )
        else:
            samples = companions.samples(data, declared, preprocess, stored.data.sample_rate)
            _keep_shipped(source, samples, outputs)
        origin = origin_of(source, samples)
        program = probe(source, samples, zero_padding=settings.zero_padding)
        known = judged_purposes(stored)
        program = without_unread_padding(program, samples, intent, own, known)
        ranges = ranges_by_axis(settings.shape_range, [x.spec for x in stored.inputs])
        original, split = program.original, all_held_out(samples, tokens_of(samples), ranges)
        if settings.generate:  # its file has a cache, and the budget sees the model's own signature
            inputs = [x.spec for x in stored.inputs]
            outputs = [
                TensorSpec(name, (BATCH, "", y.shape[-1]), y.dtype.name)
                for name, y in program.first_outputs.items()
            ]
        facts, specs = stored_facts(stored, inputs, outputs), [*inputs, *outputs]
        purposes = find_purposes(settings, intent, program, samples, facts, specs, own, known, own.classes)
        budget = make_budget(settings, program, purposes, split.layers)
        budget = _as_it_was_made(budget, stored)
        shipped = Shipped(folder, [x.spec for x in stored.inputs], stored.gpu, provider, trust_pickle)
        target = target_for(settings)
        measured = target.measure(
            original, target.measurable(shipped, split, scratch), split, budget, scratch
        )
        lost, seconds = lost_stages(), stage_seconds()

    # A result that has passed is not failed by samples that are within the budget, however few they are.
    doubts = measured.doubts(budget) if stored.ok else []
    problems = [problem for problem in measured.problems(budget) if problem not in doubts]
    precisions = {
        Call(x.name, x.call): LayerPrecision(x.precision, x.lowering, x.precision_reason)
        for x in stored.layers
        if x.precision_reason
    }
    notes = [*pinning, *source.notes, *samples.notes, *_reused_samples(stored, origin)]
    report = stored.model_copy(
        update=measured.fields()
        | {
            "ok": not problems,
            "problems": problems,
            "doubts": doubts,
            "notes": [*notes, *budget.notes(settings), *measured.notes],
            "settings": settings,
            "machine": describe_machine(),
            "tasks": purposes.found,
            "suggestion": None,
            "speed": None,
            "size": None,
            "seconds": seconds,
            "state": budget.state,
            "layers": with_precisions(measured.layers, precisions),
        }
    )
    changed = _changes(stored, report, origin)
    report.warnings, report.advice = report.warnings + lost + changed, [] if changed else advise(report)
    report = wording.for_the_caller(report)
    if out is not None:
        with staged(Path(out)) as staging:
            write_report(staging, report, folder)
    return report


def assert_within_budget(
    model: Any,
    folder: str | os.PathLike,
    data: Any,
    *,
    max_drift: float | None = None,
    max_kl: float | str | None = None,
    code: str | os.PathLike | None = None,
    args: Mapping[str, Any] | None = None,
    trust_pickle: bool = False,
    weights: str | None = None,
    threads: int | None = None,
    preprocess: Any = None,
    columns: Sequence[str] | str | None = None,
    label: str | None = None,
    task: Any = None,
    max_loss: float | None = None,
    metric: Any = None,
) -> Report:
    """For test suites: fail, naming the worst layers, unless the result in `folder` is within its budget."""
    __tracebackhide__ = True
    loading: dict[str, Any] = {"code": code, "args": args, "trust_pickle": trust_pickle, "weights": weights}
    loading |= {"preprocess": preprocess, "max_loss": max_loss, "metric": metric}
    loading |= {"columns": columns, "label": label, "task": task}
    report = drift(model, folder, data=data, max_drift=max_drift, max_kl=max_kl, threads=threads, **loading)
    if not report.ok:
        worst = (f"{_title(x, report)} ({formatting.figure(x.local_error)})" for x in worst_layers(report, 3))
        raise AssertionError(
            f"{' '.join(report.problems)} Most local error: {', '.join(worst) or 'unknown'}."
        )
    if report.doubts:
        warnings.warn(" ".join(report.doubts), DriftWarning, stacklevel=2)
    return report


def _as_it_was_made(budget: Budget, stored: Report) -> Budget:
    """A state is fed back on both sides, unless the result is known to keep the layers in its loop exact."""
    if budget.loop:
        budget.loop.state.exact = bool(stored.state and stored.state.exact)
    pruned = any(entry.name == "prune" and entry.applied for entry in stored.passes)
    return replace(budget, rounded=stored.precision != "fp32" or pruned)


def _check_belongs(stored: Report, inputs: list[TensorSpec], outputs: list[TensorSpec], folder: Path) -> None:
    ranks = {spec.name: len(spec.shape) for spec in inputs}
    output_ranks = {spec.name: len(spec.shape) for spec in outputs if spec.shape}  # () may mean unknown
    inputs_fit = all(ranks.get(x.name) == len(x.shape) for x in stored.inputs)
    axes_fit = all((x.class_axis or 0) < output_ranks.get(x.name, np.inf) for x in stored.outputs)
    if not (inputs_fit and axes_fit):
        raise InputError(f"The report in {folder} describes another model. Run `nnexport optimize` again.")


def _title(layer: Layer, report: Report) -> str:
    return wording.title(layer, wording.absorbed_layers(report).get(layer.label, []))


def _at_stored_revision(model: Any, origin: Origin | None) -> tuple[Any, list[str]]:
    """The hub's name alone means the model that the result was made from, wherever its branch is by now."""
    if not (origin and origin.pinned and isinstance(model, str)):
        return model, []
    if model != origin.hub_name or os.path.exists(model):
        return model, []
    note = f"Loaded {origin.pinned}, which the result was made from. For the newest, give {model}@main."
    return origin.pinned, [note]


def _reused_samples(stored: Report, now: Origin) -> list[str]:
    fitted = stored.data.calibration + stored.data.search
    if not (fitted and stored.origin and stored.origin.samples_sha256 == now.samples_sha256):
        return []
    return ["The result was calibrated on some of these very samples, so other data is a harder test."]


def _changes(stored: Report, report: Report, now: Origin) -> list[str]:
    """A warning if the weights are other ones, or if a layer adds far more error than it did at first."""
    other_weights = stored.origin and stored.origin.weights_sha256 != now.weights_sha256
    if not (grown := _grown_error(stored, report)):
        text = "The model's weights or constants are not those that the result was made from."
        return [f"{text} If it was trained since, optimize again."] if other_weights else []
    if stored.origin is None:
        return [f"{grown} Its weights have changed, or this data is unlike that: optimize again."]
    if other_weights:
        return [f"{grown} The model's weights have changed: optimize again."]
    return [f"{grown} The weights are the same, so this data or the model's code differs: optimize again."]


def _grown_error(stored: Report, report: Report) -> str | None:
    before = {layer.label: layer.local_error for layer in stored.layers}
    for layer in worst_layers(report, len(report.layers)):
        then, now = before.get(layer.label), rule.severity(layer.local_error)
        if then is not None and now > max(_GROWTH * then, _NOTICEABLE):
            adds = f"{formatting.figure(layer.local_error)}, against {formatting.figure(then)}"
            return f"{_title(layer, report)} adds {adds} when the result was made."
    return None


def _keep_shipped(source: Source, samples: Samples, specs: list[TensorSpec]) -> None:
    names, shipped = list(Original(source.module, samples.binding)(samples[0])), [spec.name for spec in specs]
    if not set(shipped) <= set(names):
        raise InputError(
            f"The model returns {', '.join(names)}, but the result has {', '.join(shipped)}. "
            "Give the model that this result was made from."
        )
    keep_outputs(source.module, samples, shipped)
