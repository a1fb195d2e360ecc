"""Gather what the stages found into a report."""

import numpy as np

from nnexport.convert import Converted
from nnexport.drift.metrics import finite
from nnexport.graph import axes, structure
from nnexport.graph.layers import Call
from nnexport.job import Decision, Job, Lowered
from nnexport.loading.data.split import Part
from nnexport.loading.model import Source
from nnexport.report.machine import describe_machine
from nnexport.report.records import Input, Report
from nnexport.tensors import TensorSpec

_HARMLESS = (type(None), bool, int, float, str)
_SCALE_SAMPLES = 64


def first_draft(source: Source, converted: Converted, job: Job, lowered: Lowered) -> Report:
    """Everything but the measurements."""
    graph = job.graph
    largest = _largest(graph.inputs, job.split.held_out)
    inputs = [
        Input(
            name=spec.name,
            shape=list(spec.shape),
            dtype=spec.dtype,
            largest=largest.get(spec.name),
            fixed={
                axis: why
                for (name, axis), why in graph.fixed.items()
                if name == spec.name and isinstance(spec.shape[axis], int)
            },
        )
        for spec in graph.inputs
    ]
    leaves = structure.leaves(graph.original.call(graph.example))
    dropped = {
        type(leaf).__name__
        for _, leaf in leaves
        if not (structure.tensors(leaf) or isinstance(leaf, _HARMLESS))
    }
    return Report(
        model=source.name,
        ok=False,
        warnings=converted.warnings + lowered.warnings,
        notes=source.notes
        + job.split.held_out.samples.notes
        + _calibrated_sizes(job, lowered)
        + [
            f"Left out the {name} that forward returns: only tensors can be exported."
            for name in sorted(dropped)
        ],
        precision=lowered.precision,
        settings=job.settings,
        machine=describe_machine(),
        data=job.split.record(),
        inputs=inputs,
        outputs=[],
        layers=[],
        passes=converted.rewritten.passes + lowered.passes,
        gpu=lowered.gpu,
    )


def _largest(specs: list[TensorSpec], part: Part) -> dict[str, float | None]:
    """The greatest absolute value of each float input, where the samples are real."""
    names = [spec.name for spec in specs if spec.dtype.startswith("float")]
    if part.samples.synthetic or not names:
        return {}
    peaks = [[np.abs(batch[name]).max(initial=0) for name in names] for batch in part.first(_SCALE_SAMPLES)]
    return {name: finite(float(peak)) for name, peak in zip(names, np.max(peaks, 0), strict=True)}


def _calibrated_sizes(job: Job, lowered: Lowered) -> list[str]:
    larger = job.split.calibration.larger
    if not larger or lowered.precision != "int8":
        return []
    groups = axes.named_axes(job.graph.inputs).items()
    sizes = [f"{name}={larger.sizes[group[0]]}" for name, group in groups if group[0] in larger.sizes]
    return [f"int8 is calibrated up to {', '.join(sizes)}; larger inputs may drift more."]


def add_precisions(report: Report, decisions: dict[Call, Decision]) -> None:
    for layer in report.layers:
        if decision := decisions.get(Call(layer.name, layer.call)):
            layer.precision, layer.lowering = decision.precision, decision.lowering
            layer.precision_reason = decision.reason
