"""Choose the nodes that run in fp16: all that neither overflow nor break the budget."""

from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from nnexport.drift.budget import Budget
from nnexport.drift.metrics import Tally
from nnexport.export import standard
from nnexport.export.editing import RECURRENT, SEEN, array, instrumented, operand
from nnexport.export.exporter import Exported, origin
from nnexport.export.layer_map import attach_layer_map
from nnexport.graph.layers import Call
from nnexport.graph.original import Original
from nnexport.graph.outcome import Applied, Refused
from nnexport.loading.data.split import Split
from nnexport.precision.casts import activation_nodes, floats, has_fp16_kernel, to_fp16
from nnexport.precision.plan import Fp16Model, LayerPrecision, Precisions
from nnexport.precision.search import fewest_steps
from nnexport.precision.simulation import Simulator
from nnexport.precision.validation import Validation
from nnexport.precision.weights import kept_float
from nnexport.report.progress import announce
from nnexport.report.records import Settings
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch

_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # later samples may be this much larger than those that were seen
# Their running totals appear in no tensor, so neither calibration nor the simulation would see them overflow.
_ACCUMULATING = {"CumSum", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare"}
# They turn an operand that was rounded to zero into infinity, as in 1 / sqrt(variance + 1e-12).
_STEEP_AT_ZERO = {"Sqrt": 0, "Reciprocal": 0, "Log": 0, "Pow": 0, "Div": 1}
_BUDGET = "fp16 spends too much of the drift budget here"
_SENSITIVITY_SAMPLES = 4
_BLAME = 0.5  # the share of a node's sensitivity that goes to the nodes whose rounded results it reads


def convert_to_fp16(
    exported: Exported, original: Original, split: Split, budget: Budget, settings: Settings, scratch: Scratch
) -> Precisions:
    """Inputs and outputs stay fp32."""
    model = _in_standard_onnx(exported)
    nodes = activation_nodes(model)
    announce("Finding what would overflow in fp16")
    largest = _largest_values(model, nodes, split.calibration or split.search, scratch)
    kept: dict[ir.Node, str] = {}
    for node in nodes:
        pattern = kept_float(exported, exported.owners_of(node), settings.keep_float)
        if reason := pattern or _obstacle(node, largest, kept):
            kept[node] = reason
    if "fit_budget" not in settings.skip:
        validation = Validation(budget, original, split.search, Simulator.inside(scratch))
        kept |= dict.fromkeys(_over_budget(model, [n for n in nodes if n not in kept], validation), _BUDGET)
    return _precisions(exported, model, [node for node in nodes if node not in kept], kept)


def _in_standard_onnx(exported: Exported) -> ir.Model:
    """Attention is decomposed first, because its scores are among the values that overflow."""
    model = standard.lowered(exported.model)
    attach_layer_map(exported, model, {})
    return common.ShapeInferencePass(check_type=False, strict_mode=False)(model).model


def _largest_values(
    model: ir.Model, nodes: Sequence[ir.Node], batches: Iterable[Batch], scratch: Scratch
) -> dict[str, float]:
    """The greatest finite magnitude of each value that would become fp16 with `nodes`."""
    constants = {str(value.name): array(value) for node in nodes for value in floats(node)}
    largest = {name: 0.0 if known is None else _magnitude(known) for name, known in constants.items()}
    varying = [name for name, known in constants.items() if known is None]
    run = scratch.open(instrumented(model, varying, cut=False))
    for batch in batches:
        seen = run(batch)
        largest.update((name, max(largest[name], _magnitude(seen[name + SEEN]))) for name in varying)
    return largest


def _magnitude(x: np.ndarray) -> float:
    """Infinity, as in a mask, is the same in fp16."""
    size = max(x.max(initial=0), -x.min(initial=0))
    return float(size if np.isfinite(size) else np.abs(x[np.isfinite(x)]).max(initial=0))


def _obstacle(node: ir.Node, largest: Mapping[str, float], kept: Container[ir.Node]) -> str | None:
    """`largest` holds each value's greatest finite magnitude; `kept`, the earlier nodes that stay in fp32."""
    if not has_fp16_kernel(node):
        return f"its {node.op_type} is not converted to fp16"
    if node.op_type in RECURRENT and operand(node, 4) is not None:
        return "TensorRT's parser takes a recurrence with sequence lengths only in fp32"
    for value in floats(node):
        size = largest[str(value.name)]
        if size > _LARGEST / (1 if value.is_initializer() else _HEADROOM):
            return f"its {node.op_type} reaches {size:.3g}, and fp16 overflows at {_LARGEST:.0f}"
        if 0 < size < _SMALLEST:
            return f"its {node.op_type} has a tensor that stays below {size:.3g}, too small for fp16"
    if node.op_type in _ACCUMULATING:
        return f"the running total of its {node.op_type} could overflow fp16"
    steep = node.inputs[_STEEP_AT_ZERO[node.op_type]] if node.op_type in _STEEP_AT_ZERO else None
    if steep is not None and steep.producer() in kept:
        return f"its {node.op_type} reads an fp32 value that fp16 could round to zero"
    return None


def _over_budget(model: ir.Model, half: list[ir.Node], validation: Validation) -> list[ir.Node]:
    """The fewest nodes, the most sensitive first, that have to return to fp32."""
    announce("Checking the drift budget")
    if not half or validation.fits(to_fp16(model, half)):
        return []
    announce("Searching for what has to stay in fp32")
    ranked = _by_sensitivity(model, half, validation.samples.first(_SENSITIVITY_SAMPLES), validation.scratch)
    return ranked[: fewest_steps(len(ranked), lambda n: validation.fits(to_fp16(model, ranked[n:])))]


def _by_sensitivity(
    model: ir.Model, half: Sequence[ir.Node], batches: Iterable[Batch], simulator: Scratch
) -> list[ir.Node]:
    """A node's sensitivity is the error that its result has beyond that of its inputs.

    Where large values cancel, the error shows at the subtraction but was made before it, so sensitivity also
    flows backwards.
    """
    errors = _errors(model, half, batches, simulator)

    def worst(values: Iterable[ir.Value | None]) -> float:
        return max((errors.get(str(value.name), 0.0) for value in values if value is not None), default=0.0)

    sensitivity: dict[ir.Node, float] = {}
    for node in reversed(model.graph):
        later = (sensitivity.get(user, 0.0) for value in node.outputs for user in value.consumers())
        sensitivity[node] = max(worst(node.outputs) - worst(node.inputs), _BLAME * max(later, default=0.0))
    return sorted(half, key=lambda node: -sensitivity[node])


def _errors(
    model: ir.Model, half: Sequence[ir.Node], batches: Iterable[Batch], simulator: Scratch
) -> dict[str, float]:
    names = [
        str(y.name) for node in model.graph for y in node.outputs if y.dtype == ir.DataType.FLOAT and y.name
    ]
    rounded = to_fp16(model, half)
    present = ir.convenience.create_value_mapping(rounded.graph)
    tallies = {name: Tally() for name in names if name in present}
    runs = [simulator.open(instrumented(each, tallies, cut=False)) for each in (model, rounded)]
    for batch in batches:
        exact, actual = (run(batch) for run in runs)
        for name, tally in tallies.items():
            tally.add(exact[name + SEEN], actual[name + SEEN])
    return {name: tally.error if tally.error < 1 else 1.0 for name, tally in tallies.items()}  # NaN too


def _precisions(
    exported: Exported, model: ir.Model, half: list[ir.Node], kept: dict[ir.Node, str]
) -> Precisions:
    """A layer counts as fp32 if any of its own operations had to stay so."""
    in_half = dict.fromkeys(call for node in half for call in exported.owners_of(node))
    layers: dict[Call, LayerPrecision] = {}
    for node, reason in kept.items():
        for call in exported.owners_of(node):
            layers.setdefault(
                call, LayerPrecision("fp32", "partly fp16" if call in in_half else None, reason)
            )
    for call in in_half:
        layers.setdefault(call, LayerPrecision("fp16", None, "its values fit fp16"))
    outcomes = (
        (Applied if how.precision == "fp16" else Refused)([call.name], how.precision_reason)
        for call, how in layers.items()
    )
    nothing = "Nothing could run in fp16, so the result is fp32. The layers give the reasons."
    return Precisions(
        exported,
        fp16=Fp16Model(to_fp16(model, half), set(map(origin, half)) - set(map(origin, kept))),
        precision="fp16" if half else "fp32",
        layers=layers,
        passes=[outcome.record("half") for outcome in outcomes],
        warnings=[] if half else [nothing],
    )
