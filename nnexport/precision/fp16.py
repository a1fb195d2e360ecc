"""Choose the nodes that run in fp16: all that neither overflow nor break the budget."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from nnexport.compare.metrics import Tally
from nnexport.export import standard
from nnexport.export.editing import RECURRENT, SEEN, WEIGHTED, array, attribute, instrumented, operand, source
from nnexport.export.exporter import Exported, origin
from nnexport.export.layer_map import attach_layer_map
from nnexport.graph.layers import Call
from nnexport.graph.outcome import Applied, Refused
from nnexport.loading.data.split import Split
from nnexport.precision.casts import (
    MASKED,
    QDQ,
    activation_nodes,
    floats,
    has_fp16_kernel,
    int8_groups,
    to_fp16,
    without_needless_rounding,
)
from nnexport.precision.forms import INT8
from nnexport.precision.plan import Fp16Model, Kernels, LayerPrecision, Precisions
from nnexport.precision.search import fewest_steps
from nnexport.precision.simulation import Simulator
from nnexport.precision.validation import Validation
from nnexport.precision.weights import kept_float
from nnexport.progress import announce
from nnexport.results.records import Settings
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch
from nnexport.verdict.state import IN_THE_LOOP, kept_exact

_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # later samples may be this much larger than those that were seen
# Their running totals appear in no tensor, so neither calibration nor the simulation would see them overflow.
_ACCUMULATING = {"CumSum", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare"}
# They turn an operand that was rounded to zero into infinity, as in 1 / sqrt(variance + 1e-12).
_STEEP_AT_ZERO = {"Sqrt": 0, "Reciprocal": 0, "Log": 0, "Pow": 0, "Div": 1}
_BUDGET = "fp16 spends too much of the drift budget here"
_UNSEEN = "the simulation cannot show what fp16 loses from step to step"
_INT8_SHARE = 0.95
_SENSITIVITY_SAMPLES = 4
_BLAME = 0.5  # the share of a node's sensitivity that goes to the nodes whose rounded results it reads


def convert_to_fp16(
    exported: Exported, split: Split, validation: Validation, settings: Settings
) -> Precisions:
    """Inputs and outputs stay fp32. Attention is decomposed first, since its scores can overflow."""
    model = standard.lowered(exported.model)
    attach_layer_map(exported, model, {})
    return _converted(exported, model, validation, split, settings)


def for_int8(validation: Validation) -> Validation:
    """What int8 may spend. Any rounding in front of a Q changes some integers, so fp16 needs some room."""
    budget = validation.budget
    max_kl = budget.max_kl and budget.max_kl * _INT8_SHARE**2  # KL grows as the error's square
    return replace(
        validation, budget=replace(budget, max_drift=budget.max_drift * _INT8_SHARE, max_kl=max_kl)
    )


def fp16_between_layers(
    int8: Precisions,
    kernels: Kernels,
    split: Split,
    validation: Validation,
    settings: Settings,
) -> Precisions:
    """The int8 model with its scales, and all that is not int8, in fp16."""
    exported = int8.exported
    rest = _converted(exported, kernels.lower(exported, int8.plan), validation, split, settings)
    weighted = {
        x for node in exported.model.graph if node.op_type in WEIGHTED for x in exported.owners_of(node)
    }
    layers = dict(rest.layers)  # only a layer with a weight is int8 in the file
    for call in weighted.intersection(int8.layers):
        how, other = int8.layers[call], rest.layers.get(call)
        in_fp16 = how.precision == "fp32" and other and other.precision == "fp16"
        layers[call] = how._replace(precision="fp16") if in_fp16 else how
    whole = {call.name for call, how in layers.items() if how.precision == "int8"}
    passes = [entry for entry in rest.passes if not (entry.applied and whole.issuperset(entry.layers))]
    return replace(int8, fp16=rest.fp16, layers=layers, passes=int8.passes + passes)


def _converted(
    exported: Exported, model: ir.Model, validation: Validation, split: Split, settings: Settings
) -> Precisions:
    """`model` is `exported` in standard ONNX, with or without Q/DQ."""
    model = common.ShapeInferencePass(check_type=False, strict_mode=False)(model).model
    validation = replace(validation, scratch=Simulator.inside(validation.scratch))
    nodes, groups = activation_nodes(model), int8_groups(model)
    announce("Finding what would overflow in fp16")
    batches = replace(
        split.calibration or split.search, batch_size=split.layers.batch_size
    )  # all values are kept
    ranges = _Ranges(model, nodes, batches, validation.scratch)
    kept = dict.fromkeys(kept_exact(model.graph, validation.budget.state), IN_THE_LOOP)
    for node in nodes:
        pattern = kept_float(exported, exported.owners_of(node), settings.keep_float)
        unseen = _UNSEEN if groups and node.op_type in RECURRENT else None
        if reason := pattern or unseen or _obstacle(node, ranges.of(node), kept):
            kept |= dict.fromkeys(groups.get(node, [node]), reason)

    def in_fp16(without: Iterable[ir.Node]) -> list[ir.Node]:
        left_out = {member for node in without for member in groups.get(node, [node])}
        return [node for node in nodes if node not in kept and node not in left_out]

    def rounded(without: Iterable[ir.Node]) -> ir.Model:
        return to_fp16(model, without_needless_rounding(in_fp16(without)), ranges.masks)

    costly = [] if "fit_budget" in settings.skip else _over_budget(model, in_fp16(()), rounded, validation)
    allowed = in_fp16(costly)
    half, left = without_needless_rounding(allowed), set(nodes).difference(allowed)
    whole = set(map(origin, half)) - set(map(origin, left))
    masking = {origin(node) for node in half if any(str(x.name) in ranges.masks for x in floats(node))}
    result = Fp16Model(rounded(costly), whole, whole & masking)
    return _precisions(exported, result, half, {n: kept.get(n, _BUDGET) for n in nodes if n in left})


class _Ranges:
    """The greatest finite magnitude of each value that would become fp16 with `nodes`.

    A mask hides a score by making it huge and negative. On the way to a softmax such numbers do not count,
    provided that each row keeps a visible score: how far below it the others lie then changes nothing.
    """

    def __init__(
        self, model: ir.Model, nodes: Sequence[ir.Node], batches: Iterable[Batch], scratch: Scratch
    ) -> None:
        active = set(nodes)
        chains = {node: _masking_nodes(node, active) for node in nodes if node.op_type == "Softmax"}
        on_the_way = {str(x.name) for chain in chains.values() for node in chain for x in floats(node)}
        self._largest: dict[str, float] = {}
        self._visible: dict[str, float] = {}

        def add(name: str, x: np.ndarray) -> None:
            self._largest[name] = max(self._largest.get(name, 0), _magnitude(x))
            if name in on_the_way:
                self._visible[name] = max(self._visible.get(name, 0), _magnitude(x[x > MASKED]))

        constants = {str(value.name): _constant(value) for node in nodes for value in floats(node)}
        varying = [name for name, known in constants.items() if known is None]
        for name, known in constants.items():
            add(name, np.zeros(0) if known is None else known)
        run = scratch.open(instrumented(model, varying, cut=False))
        for batch in batches:
            seen = run(batch)
            for name in varying:
                add(name, seen[name + SEEN])
            for node in list(chains):
                scores = seen.get(f"{source(node).name}{SEEN}")
                if scores is None or not (scores > MASKED).any(attribute(node, "axis", -1)).all():
                    del chains[node]
        self._masking = {node for chain in chains.values() for node in chain}
        names = {str(x.name) for node in self._masking for x in floats(node)}
        self.masks = {name for name in names if self._largest[name] > self._visible[name]}

    def of(self, node: ir.Node) -> Mapping[str, float]:
        return self._visible if node in self._masking else self._largest


def _masking_nodes(node: ir.Node, active: Container[ir.Node]) -> list[ir.Node]:
    """A softmax, and the additions and selections in front of it whose results nothing else reads."""
    found = [node]
    for x in floats(node):
        maker = x.producer()
        alone = len(x.uses()) == 1 and maker in active and not x.is_graph_output()
        if alone and maker is not None and maker is not node and maker.op_type in ("Add", "Where"):
            found += _masking_nodes(maker, active)
    return found


def _constant(value: ir.Value) -> np.ndarray | None:
    """A constant's contents. For an int8 weight, only the ends of its range, which spares expanding it."""
    node = value.producer()
    if node is not None and node.op_type in QDQ and source(node).is_initializer():
        scale = array(node.inputs[1])
        return None if scale is None else scale * INT8.largest
    return array(value)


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


def _over_budget(
    model: ir.Model, half: list[ir.Node], rounded: Callable[[list[ir.Node]], ir.Model], validation: Validation
) -> list[ir.Node]:
    """The fewest nodes, the most sensitive first, that `rounded` has to leave in fp32."""
    announce("Checking the drift budget")
    if not half or validation.fits(rounded([])):
        return []
    announce("Searching for what has to stay in fp32")
    errors = _errors(model, rounded([]), validation.samples.first(_SENSITIVITY_SAMPLES), validation.scratch)
    ranked = _by_sensitivity(model, half, errors)
    return ranked[: fewest_steps(len(ranked), lambda n: validation.fits(rounded(ranked[:n])))]


def _by_sensitivity(model: ir.Model, half: Sequence[ir.Node], errors: Mapping[str, float]) -> list[ir.Node]:
    """A node's sensitivity is the error that its result has beyond that of its inputs.

    Where large values cancel, the error shows at the subtraction but was made before it, so sensitivity also
    flows backwards.
    """

    def worst(values: Iterable[ir.Value | None]) -> float:
        return max((errors.get(str(value.name), 0.0) for value in values if value is not None), default=0.0)

    sensitivity: dict[ir.Node, float] = {}
    for node in reversed(model.graph):
        later = (sensitivity.get(user, 0.0) for value in node.outputs for user in value.consumers())
        own = 0 if node.op_type in QDQ else worst(node.outputs) - worst(node.inputs)  # that error is int8's
        sensitivity[node] = max(own, _BLAME * max(later, default=0.0))
    return sorted(half, key=lambda node: -sensitivity[node])


def _errors(
    model: ir.Model, rounded: ir.Model, batches: Iterable[Batch], simulator: Scratch
) -> dict[str, float]:
    results = (y for node in model.graph for y in node.outputs if y.name and y.dtype == ir.DataType.FLOAT)
    names = [str(y.name) for y in results if _constant(y) is None]
    present = ir.convenience.create_value_mapping(rounded.graph)
    tallies = {name: Tally() for name in names if name in present}
    runs = [simulator.open(instrumented(each, tallies, cut=False)) for each in (model, rounded)]
    for batch in batches:
        exact, actual = (run(batch) for run in runs)
        for name, tally in tallies.items():
            tally.add(exact[name + SEEN], actual[name + SEEN])
    return {name: tally.error if tally.error < 1 else 1.0 for name, tally in tallies.items()}  # NaN too


def _precisions(
    exported: Exported, result: Fp16Model, half: list[ir.Node], kept: dict[ir.Node, str]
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
        fp16=result,
        precision="fp16" if half else "fp32",
        layers=layers,
        passes=[outcome.record("half") for outcome in outcomes],
        warnings=[] if half else [nothing],
    )
