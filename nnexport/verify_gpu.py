"""Measure a result for a GPU: on the GPU where there is one, and otherwise by simulation, saying so."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from nnexport.builders import torch_tensorrt
from nnexport.drift.outputs import Runner, Scores, compare_outputs, over_budget
from nnexport.errors import InputError, first_line
from nnexport.graph.original import Original
from nnexport.job import Progress
from nnexport.loading.data.split import Part, Split
from nnexport.report.folder import MODEL_FILE, PROGRAM_FILE
from nnexport.report.records import Check, Report
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Scratch
from nnexport.runtimes.simulation import Simulator
from nnexport.runtimes.tensorrt import engine_obstacle, open_engine
from nnexport.targets.tensorrt.rules import violations
from nnexport.tensors import Batch
from nnexport.verify import conclude, verify

_PLAIN_SAMPLES = 8
_LISTED = 3


def verify_for_gpu(
    report: Report,
    original: Original,
    folder: Path,
    split: Split,
    scores: Mapping[str, Scores],
    scratch: Scratch,
    progress: Progress,
    provider: str | None = None,
) -> None:
    """The layers' figures are always simulated, because an engine shows none of its inner tensors."""
    file, simulator = folder / MODEL_FILE, Simulator.inside(scratch)
    verify(report, original, simulator.open(ir.load(file)), file, split, scores, simulator, progress)
    report.simulated = True
    if report.settings.target == "tensorrt":
        report.checks.append(_check_rules(ir.load(file)))
    report.checks.append(_plain_session(report, original, file, split.held_out.first(_PLAIN_SAMPLES), scores))
    if provider in ("cuda", "tensorrt"):
        run = OrtRunner(file, threads=scratch.threads, provider=provider)
        _measure(report, original, run, split.held_out, scores)
    elif provider is None:
        try:
            if engine := _open_engine(folder, report, list(scores)):
                progress("Measuring drift on the GPU")
                _measure(report, original, engine, within_profile(report, split.held_out), scores)
        except (InputError, RuntimeError) as error:
            report.checks.append(
                Check(name="engine", passed=False, detail=first_line(error, 600).rstrip("."))
            )
    conclude(report)


def _open_engine(folder: Path, report: Report, outputs: list[str]) -> Runner | None:
    if report.settings.target == "tensorrt":
        return None if engine_obstacle(folder, report) else open_engine(folder, report)
    if torch_tensorrt.obstacle():
        return None
    return torch_tensorrt.ProgramRunner(
        folder / PROGRAM_FILE, [entry.name for entry in report.inputs], outputs
    )


def _measure(
    report: Report, original: Original, run: Runner, samples: Part, scores: Mapping[str, Scores]
) -> None:
    left_out = report.data.held_out - len(samples)
    if left_out:
        report.warnings.append(
            f"{left_out} held-out samples do not fit the engine's profile, and did not run on it."
        )
    if samples:
        report.outputs = compare_outputs(run, ((batch, original(batch)) for batch in samples), scores)
        report.data.held_out, report.simulated = len(samples), False
        report.notes.append(
            "The outputs were measured on the GPU. The layers' figures are simulated on the CPU."
        )


def within_profile(report: Report, part: Part) -> Part:
    """The samples that the engine takes, in batches of a size that it takes."""
    profile = report.gpu.profile if report.gpu else {}
    named = [
        (x.name, n, profile[size]) for x in report.inputs for n, size in enumerate(x.shape) if size in profile
    ]
    rows = [sizes for name, axis, sizes in named if part.samples.batch_axes.get(name) == axis]
    size = min(max(part.batch_size, rows[0][0]), rows[0][2]) if rows else part.batch_size
    groups: dict[tuple, list[int]] = {}
    for index in part.indices:
        shapes = part.samples.shapes(index)
        others = ((shapes[x][n], sizes) for x, n, sizes in named if part.samples.batch_axes.get(x) != n)
        if all(least <= actual <= most for actual, (least, _, most) in others):
            groups.setdefault(tuple(shapes.values()), []).append(index)
    for group in groups.values():
        if rows and (rest := len(group) % size) < rows[0][0]:
            del group[len(group) - rest :]
    return replace(part, indices=[index for group in groups.values() for index in group], batch_size=size)


def _plain_session(
    report: Report, original: Original, file: Path, samples: Part, scores: Mapping[str, Scores]
) -> Check:
    """The file is also promised to work in ONNX Runtime as it is, which fuses Q/DQ in its own way.

    These are few samples, so the limit is wide: this looks for a wrong answer, not for a little more drift.
    """
    name = "plain ONNX Runtime"
    cases: list[tuple[Batch, Batch]] = [(batch, original(batch)) for batch in samples]
    try:
        outputs = compare_outputs(OrtRunner(file, threads=report.settings.threads), cases, scores)
    except Exception as error:  # ONNX Runtime's errors share no base class
        return Check(name=name, passed=False, detail=f"the file does not run: {first_line(error, 160)}")
    limit = max(3 * report.settings.max_drift, 1e-3, *(3 * (output.error or 0) for output in report.outputs))
    wide = report.settings.model_copy(update={"max_drift": limit, "max_kl": None})
    worst = max((output.error for output in outputs if output.error is not None), default=float("nan"))
    return Check(
        name=name, passed=not any(over_budget(outputs, wide)), detail=f"error {worst:.3g} (limit {limit:.3g})"
    )


def _check_rules(model: ir.Model) -> Check:
    found = list(dict.fromkeys(violation.text for violation in violations(model)))
    more = [f"and {len(found) - _LISTED} more"] if len(found) > _LISTED else []
    detail = "; ".join(found[:_LISTED] + more) or "the file breaks none"
    return Check(name="TensorRT's rules", passed=not found, detail=detail)
