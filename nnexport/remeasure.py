"""Measure an existing result again: the files that are in its folder now, on new data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.drift.outputs import Scores
from nnexport.errors import InputError
from nnexport.graph.layers import Call
from nnexport.graph.original import Original
from nnexport.job import Decision, Progress
from nnexport.loading.data.samples import Samples, load_samples
from nnexport.loading.data.split import Part, Split
from nnexport.loading.model import load_model
from nnexport.report import wording
from nnexport.report.advice import advise, worst_layers
from nnexport.report.folder import MODEL_FILE, check_destination, staged, write_report
from nnexport.report.machine import describe_machine
from nnexport.report.records import Layer, Report
from nnexport.reporting import add_precisions
from nnexport.runtimes.session import Session, load
from nnexport.settings import with_limits
from nnexport.verify import verify
from nnexport.verify_gpu import verify_for_gpu
from nnexport.workspace import workspace

_LAYER_SAMPLES = 16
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
    progress: Progress | None = None,
) -> Report:
    """A limit that is not given is the one stored in the folder. Only `out` is ever written to."""
    tell = progress or (lambda _: None)
    session = load(Path(folder), threads=threads, provider=provider or "cpu")
    stored = session.report
    kl = "auto" if max_kl is None else max_kl
    settings = with_limits(stored.settings, max_drift=max_drift, max_kl=kl, threads=threads)
    if out is not None:
        check_destination(Path(out))
    with workspace(settings.threads) as scratch:
        tell("Loading the model")
        source = load_model(model, code=code, args=args, trust_pickle=trust_pickle, weights=weights)
        samples = load_samples(source, data, [str(spec) for spec in _declarable(session)])
        original = Original(source.module, samples.binding)
        split = _all_held_out(samples)
        fresh = {"settings": settings, "machine": describe_machine(), "data": split.record()}
        emptied: dict[str, Any] = {"checks": [], "warnings": [], "speed": None, "size": None}
        report = stored.model_copy(update=fresh | emptied | {"notes": source.notes + samples.notes})
        scores = _scores(stored, original(samples[0]), session, settings.kl_forced)
        if settings.target == "cpu":
            file = Path(folder) / MODEL_FILE
            verify(report, original, lambda batch: session(**batch), file, split, scores, scratch, tell)
        else:
            verify_for_gpu(report, original, Path(folder), split, scores, scratch, tell, provider)
    earlier = [layer for layer in stored.layers if layer.precision_reason]
    add_precisions(
        report,
        {Call(x.name, x.call): Decision(x.precision, x.lowering, x.precision_reason or "") for x in earlier},
    )
    changed = _changed_layers(stored, report)
    report.warnings += changed
    report.advice = [] if changed else advise(report)
    if out is not None:
        with staged(Path(out)) as staging:
            write_report(staging, report)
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
) -> Report:
    """For test suites: fail, naming the worst layers, unless the result in `folder` is within its budget."""
    __tracebackhide__ = True
    loading: dict[str, Any] = {"code": code, "args": args, "trust_pickle": trust_pickle, "weights": weights}
    report = drift(model, folder, data=data, max_drift=max_drift, max_kl=max_kl, threads=threads, **loading)
    if not report.ok:
        worst = (f"{_title(x, report)} ({wording.figure(x.local_error)})" for x in worst_layers(report, 3))
        raise AssertionError(
            f"{' '.join(report.problems)} Most local error: {', '.join(worst) or 'unknown'}."
        )
    return report


def _title(layer: Layer, report: Report) -> str:
    return wording.title(layer, wording.absorbed_layers(report).get(layer.label, []))


def _changed_layers(stored: Report, report: Report) -> list[str]:
    """A warning if a layer adds far more error than it did when the result was made."""
    before = {layer.label: layer.local_error for layer in stored.layers}
    for layer in worst_layers(report, len(report.layers)):
        then, now = before.get(layer.label), wording.severity(layer.local_error)
        if then is not None and now > max(_GROWTH * then, _NOTICEABLE):
            adds = f"{wording.figure(layer.local_error)}, against {wording.figure(then)}"
            return [
                f"{_title(layer, report)} adds {adds} when the result was made. "
                "Its weights have changed, or this data is unlike that: optimize again."
            ]
    return []


def _declarable(session: Session) -> list:
    """The file's inputs, so that the data is held to them. `--input` has no spelling for a scalar."""
    return [spec for spec in session.inputs if spec.shape]


def _all_held_out(samples: Samples) -> Split:
    """Every sample counts for the outputs. The layers are compared on a few, spread over the data."""
    everything = Part(samples, range(len(samples)))
    some = np.unique(np.linspace(0, len(samples) - 1, _LAYER_SAMPLES).astype(int)).tolist()
    return Split(Part(samples, []), Part(samples, []), everything, Part(samples, some))


def _scores(
    stored: Report, outputs: Mapping[str, np.ndarray], session: Session, forced: bool
) -> dict[str, Scores]:
    shipped = [spec.name for spec in session.outputs]
    if list(outputs) != shipped:
        raise InputError(
            f"The model returns {', '.join(outputs)}, but the result has {', '.join(shipped)}. "
            "Give the model that this result was made from."
        )
    known = {
        entry.name: Scores(entry.scores_reason, entry.class_axis, entry.probabilities)
        for entry in stored.outputs
    }
    scores = {name: known.get(name, Scores("the stored report does not list it")) for name in outputs}
    for name, y in outputs.items():
        if forced and scores[name].axis is None and y.dtype.kind == "f" and y.ndim > 1 and y.shape[-1] > 1:
            scores[name] = Scores("--max-kl was given", y.ndim - 1)
    return scores
