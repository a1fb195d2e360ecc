"""Let what is not int8 compute in bf16, where that is faster and inside the budget.

OpenVINO has one switch for this, for the whole model. Casts around single layers take twice as long.
"""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from nnexport.export.editing import RECURRENT, WEIGHTED, is_lookup
from nnexport.graph.outcome import Applied, Refused
from nnexport.precision.plan import LayerPrecision, Plan, Precisions
from nnexport.precision.validation import Validation
from nnexport.results.records import Settings
from nnexport.runtimes.openvino import has_bf16
from nnexport.runtimes.scratch import Stopwatch, clear_ratio
from nnexport.targets.openvino.lowering import lower

_COUNTING = ("Range", "CumSum", "Shape", "Size")
_READS_ONLY_FIRST = ("Reshape", "Expand", "Tile", "Slice", "Gather", "GatherND", "Split", "Pad")


def with_bf16(
    settings: Settings, chosen: Precisions, validation: Validation, stopwatch: Stopwatch
) -> Precisions:
    """The fastest of `chosen`, `chosen` with bf16 between its int8 layers, and bf16 alone."""
    asked = settings.precision == "bf16"
    reason = next(_obstacles(settings, chosen, validation), None)
    if reason is None:
        alone = Precisions(chosen.exported, calibrated=chosen.calibrated)
        candidates = [_in_bf16(x) for x in ((chosen, alone) if chosen.plan.weights else (chosen,))]
        if not asked and "tune_speed" not in settings.skip:
            plain, *seconds = stopwatch.seconds(lower(x.exported, x.plan) for x in (chosen, *candidates))
            ranked = sorted(zip(seconds, candidates, strict=True), key=lambda pair: pair[0])
            candidates = [candidate for time, candidate in ranked if clear_ratio(plain, time) > 1]
        for candidate in candidates:
            if "fit_budget" in settings.skip or validation.fits(lower(candidate.exported, candidate.plan)):
                return candidate
        reason = "it spends too much of the drift budget" if candidates else "it is no faster on this CPU"
    warnings = [f"The result is fp32 and not bf16, because {reason}."] if asked else []
    refusal = Refused([], reason).record("bf16")
    return replace(chosen, passes=[*chosen.passes, refusal], warnings=[*chosen.warnings, *warnings])


def _obstacles(settings: Settings, chosen: Precisions, validation: Validation) -> Iterator[str]:
    graph = chosen.exported.model.graph
    if not has_bf16():
        yield "this CPU has no bf16, so its drift cannot be measured here"
    if settings.keep_float:
        yield "OpenVINO cannot spare the layers of --keep-float"
    if validation.budget.state or any(node.op_type in (*RECURRENT, "Scan", "Loop") for node in graph):
        yield "its error would grow from step to step, beyond the samples' length"
    if _counts_in_float(graph):
        yield "the model turns sizes or positions into floats, and bf16 counts exactly only to 256"
    if settings.precision != "bf16" and not chosen.calibrated:
        yield "its drift is unknown without --data"


def _counts_in_float(graph: ir.Graph) -> bool:
    """Whether a float holds a count that grows with the input, which shorter samples would not show."""
    counts: set[ir.Value | None] = set()
    for node in ir.traversal.RecursiveGraphIterator(graph):
        read = node.inputs[:1] if node.op_type in _READS_ONLY_FIRST else node.inputs
        if node.op_type in _COUNTING or (counts.intersection(read) and node.op_type != "ConstantOfShape"):
            types = {y.dtype for y in node.outputs}
            if ir.DataType.FLOAT in types and node.op_type in ("Cast", "Range", "CumSum"):
                return True
            if types.isdisjoint((ir.DataType.BOOL, ir.DataType.FLOAT)):
                counts.update(node.outputs)
    return False


def _in_bf16(chosen: Precisions) -> Precisions:
    exported, layers = chosen.exported, dict(chosen.layers)
    weighted = (node for node in exported.model.graph if node.op_type in WEIGHTED or is_lookup(node))
    calls = dict.fromkeys(call for node in weighted for call in exported.owners_of(node))
    floats = [call for call in calls if call not in layers or layers[call].precision == "fp32"]
    for call in floats:
        reason = layers[call].precision_reason if call in layers else "all layers compute in bf16"
        layers[call] = LayerPrecision("bf16", None, reason)
    applied = Applied(list(dict.fromkeys(call.name for call in floats)), "what is not int8 computes in bf16")
    return replace(
        chosen,
        plan=Plan(chosen.plan.weights, chosen.plan.activations, bf16=True),
        precision=chosen.precision if chosen.plan.weights else "bf16",
        layers=layers,
        passes=[*chosen.passes, applied.record("bf16")],
    )
