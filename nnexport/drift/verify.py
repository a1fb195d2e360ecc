"""Measure a result's file against the original. `optimize` and `drift` both end here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnexport.drift.layers import measure_layers
from nnexport.graph.axes import named_axes
from nnexport.graph.original import Original
from nnexport.loading.data.split import Split
from nnexport.progress import announce
from nnexport.results.records import Check, Data, Layer
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Runner, TensorSpec
from nnexport.verdict import rule
from nnexport.verdict.budget import Budget, Drift, label_warnings
from nnexport.verdict.shapes import check_other_shapes

_SYNTHETIC = "Nothing was checked on real inputs: these figures are from synthetic ones. Give --data."


@dataclass(frozen=True)
class Measurement:
    drift: Drift
    layers: list[Layer]
    checks: list[Check]
    data: Data
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    simulated: bool = False

    def fields(self) -> dict[str, Any]:
        """Those of the report."""
        own = {name: value for name, value in vars(self).items() if name != "drift"}
        agreements = self.drift.agreements
        own |= {"agreement": next(iter(agreements), None), "other_agreements": list(agreements[1:])}
        return own | {"outputs": self.drift.outputs, "task": self.drift.task, "answers": self.drift.answers}

    def problems(self, budget: Budget) -> list[str]:
        return [*budget.problems(self.drift), *(_failure(x) for x in self.checks if not x.passed)]

    def doubts(self, budget: Budget) -> list[str]:
        """Those of the problems that only the width of an interval causes."""
        of_drift = budget.problems(self.drift) if budget.lacks_samples(self.drift) else ()
        return [*of_drift, *(_failure(x) for x in self.checks if x.lacks_samples)]


def _failure(check: Check) -> str:
    return f"Check failed, {check.name}: {check.detail}."


def _on_long_samples(name: str, drift: Drift, budget: Budget) -> Check:
    worst = max(drift.figures, key=rule.urgency, default=None)
    detail = f"{rule.part_drift(worst)} (limit {worst.limit:.3g})" if worst else "nothing was compared"
    return Check(name=name, passed=budget.passes(drift), detail=detail)


def verify(
    original: Original,
    run: Runner,
    file: Path,
    inputs: Sequence[TensorSpec],
    split: Split,
    budget: Budget,
    scratch: Scratch,
    *,
    provisional: bool,
) -> Measurement:
    """`run` runs `file`, and `scratch` opens copies of it in the same way.

    A `provisional` file that does not pass will be replaced, so nothing more is measured on it.
    """
    stage = "Measuring drift on held-out samples"
    found = budget.measure(run, split.held_out, stage=stage, provisional=provisional)
    if provisional and any(budget.problems(found)):
        return Measurement(found, [], [], split.record(found.samples), [])
    max_drift = budget.max_drift
    some = replace(split.held_out, longest=split.layers.longest)
    checks = list(check_other_shapes(original, inputs, some, run, max_drift, split.ranges))
    if longest := split.held_out.larger:
        sizes = {name: longest.sizes.get(group[0]) for name, group in named_axes(inputs).items()}
        name = " and ".join(f"{name} of size {size}" for name, size in sizes.items() if size)
        checks.append(_on_long_samples(name, budget.on_long_samples(run, longest), budget))
    if provisional and not all(check.passed for check in checks):
        return Measurement(found, [], checks, split.record(found.samples), [])

    announce("Measuring each layer's drift")
    layers, disagreement = measure_layers(original, file, run, split.layers, scratch)
    # Exposing inner tensors changes fusion, and after that a rounding here or there. A difference well below
    # the drift itself leaves the layers' figures true of the shipped file.
    drift = max((output.error or 0 for output in found.outputs), default=0)
    detail = f"its outputs differ from the shipped file's by {disagreement:.2g}"
    passed = not disagreement > max(2 * drift, max_drift, 1e-4)
    checks.append(Check(name="instrumented copy", passed=passed, detail=detail))

    warnings = []
    if not disagreement <= max(drift, 1e-4):
        warnings.append(f"The layers' figures come from an instrumented copy, and {detail}.")
    warnings += [_SYNTHETIC] if split.held_out.samples.synthetic else split.warnings
    warnings += label_warnings(found.task)
    return Measurement(found, layers, checks, split.record(found.samples), warnings)
