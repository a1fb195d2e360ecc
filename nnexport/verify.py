"""Measure a result's files against the original, and judge them. `optimize` and `drift` both end here."""

from collections.abc import Mapping
from pathlib import Path

from nnexport.drift.layers import measure_layers
from nnexport.drift.outputs import Runner, Scores, compare_outputs, over_budget
from nnexport.drift.shapes import check_other_shapes
from nnexport.graph.original import Original
from nnexport.job import Progress
from nnexport.loading.data.split import Split
from nnexport.report.records import Check, Report
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import TensorSpec

_SYNTHETIC = "The inputs were synthetic, so these figures do not predict accuracy on real data. Give --data."


def verify(
    report: Report,
    original: Original,
    run: Runner,
    onnx_file: Path,
    split: Split,
    scores: Mapping[str, Scores],
    scratch: Scratch,
    progress: Progress,
) -> None:
    """Fill in the report's outputs, layers, checks and verdict. `run` runs the shipped file."""
    progress(f"Measuring drift on {len(split.held_out)} held-out samples")
    report.outputs = compare_outputs(run, ((batch, original(batch)) for batch in split.held_out), scores)
    specs = [TensorSpec(entry.name, tuple(entry.shape), entry.dtype) for entry in report.inputs]
    report.checks += check_other_shapes(original, specs, split.held_out, run, report.settings)

    progress("Measuring each layer's drift")
    drift = measure_layers(original, onnx_file, run, split.layers, scratch)
    report.layers = drift.layers
    report.checks.append(_agreement(report, drift.disagreement))

    conclude(report)
    if split.held_out.samples.synthetic:
        report.warnings.append(_SYNTHETIC)
    elif set(split.search.indices) & set(split.held_out.indices):
        report.warnings.append("With a single sample, nothing could be held out. Give --data more of them.")


def conclude(report: Report) -> None:
    """The verdict, from the report's outputs and checks."""
    report.problems = list(over_budget(report.outputs, report.settings))
    report.problems += [
        f"Check failed, {check.name}: {check.detail}." for check in report.checks if not check.passed
    ]
    report.ok = not report.problems


def _agreement(report: Report, disagreement: float) -> Check:
    """Exposing inner tensors changes fusion, and after that a rounding here or there.

    A difference well below the drift itself leaves the layers' figures true of the shipped file.
    """
    drift = max((output.error or 0 for output in report.outputs), default=0)
    detail = f"its outputs differ from the shipped file's by {disagreement:.2g}"
    if not disagreement <= max(drift, 1e-4):
        report.warnings.append(f"The layers' figures come from an instrumented copy, and {detail}.")
    return Check(
        name="instrumented copy",
        passed=not disagreement > max(2 * drift, report.settings.max_drift, 1e-4),
        detail=detail,
    )
