"""Measure a result's file against the original. `optimize` and `drift` both end here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnexport.drift.layers import measure_layers
from nnexport.graph.original import Original
from nnexport.loading.data.split import Split
from nnexport.optional import optional
from nnexport.progress import announce
from nnexport.results.records import Check, Data, Layer, Output, TaskScore
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Runner, TensorSpec
from nnexport.verdict.budget import Budget
from nnexport.verdict.shapes import check_other_shapes

_SYNTHETIC = "The inputs were synthetic, so these figures do not predict accuracy on real data. Give --data."


@dataclass(frozen=True)
class Measurement:
    outputs: list[Output]
    layers: list[Layer]
    checks: list[Check]
    data: Data
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    simulated: bool = False
    task: TaskScore | None = None

    def failed_checks(self) -> list[str]:
        return [f"Check failed, {check.name}: {check.detail}." for check in self.checks if not check.passed]


def verify(
    original: Original,
    run: Runner,
    file: Path,
    inputs: Sequence[TensorSpec],
    split: Split,
    budget: Budget,
    scratch: Scratch,
) -> Measurement:
    """`run` runs `file`, and `scratch` opens copies of it in the same way."""
    announce(f"Measuring drift on {len(split.held_out)} held-out samples")
    (outputs, task), max_drift = budget.measure_with_task(run, original, split.held_out), budget.max_drift
    checks = list(check_other_shapes(original, inputs, split.held_out, run, max_drift))

    announce("Measuring each layer's drift")
    layers, disagreement, checked = list[Layer](), 0.0, False
    with optional("the measurement of each layer's drift"):
        layers, disagreement = measure_layers(original, file, run, split.layers, scratch)
        checked = True
    # Exposing inner tensors changes fusion, and after that a rounding here or there. A difference well below
    # the drift itself leaves the layers' figures true of the shipped file.
    drift = max((output.error or 0 for output in outputs), default=0)
    detail = f"its outputs differ from the shipped file's by {disagreement:.2g}"
    passed = not disagreement > max(2 * drift, max_drift, 1e-4)
    checks += [Check(name="instrumented copy", passed=passed, detail=detail)] if checked else []

    warnings = []
    if not disagreement <= max(drift, 1e-4):
        warnings.append(f"The layers' figures come from an instrumented copy, and {detail}.")
    if split.held_out.samples.synthetic:
        warnings.append(_SYNTHETIC)
    else:
        warnings += split.warnings
        warnings += budget.doubts(outputs, len(split.held_out)) if split.distinct > 1 else []
    return Measurement(
        outputs, layers, checks, split.record(), warnings + budget.task_doubts(task), task=task
    )
