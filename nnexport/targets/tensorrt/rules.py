"""TensorRT's rules for an ONNX file, checked without TensorRT.

Its builder accepts several of these mistakes without an error, and the engine then computes something else.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nnexport.errors import InputError
from nnexport.export import standard
from nnexport.export.editing import DOMAIN, array, attribute, operand, rank, source
from nnexport.export.ordering import STABLE_SORT
from nnexport.results.records import Check
from nnexport.runtimes.engines import RESPELL, describe, is_misread
from nnexport.runtimes.indices import find_uses

_OPSETS = range(18, 25)
_MOST_AXES = 8
_LISTED = 3
# Standard operators that TensorRT's parser has no importer for, of those that an export can hold.
UNSUPPORTED = frozenset(
    {
        *("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
        *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
        *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SplitToSequence"),
        *("AffineGrid", "Col2Im", "Compress", "DFT", "Det", "MaxUnpool", "Unique"),
        *("SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap"),
        *("Optional", "OptionalGetElement", "OptionalHasElement"),
        *("Bernoulli", "Multinomial", "CenterCropPad", "MaxRoiPool", "MelWeightMatrix"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    }
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
# The inputs that have to be known when the engine is built, by position.
_CONSTANT = {
    **{op: {1: "axes"} for op in ("Squeeze", "Unsqueeze", "CumSum", *(f"Reduce{x}" for x in _REDUCTIONS))},
    "Slice": {3: "axes"},
    "OneHot": {1: "depth"},
    "STFT": {1: "step", 2: "window"},
}
_MISSING_TYPES = (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)
_BYTE = ir.DataType.UINT8
_MOST_K = 3840

Fault = tuple[str, str]  # the rule, and what is wrong


class Violation(NamedTuple):
    rule: str
    text: str


def check_rules(model: ir.Model) -> Check:
    found = list(dict.fromkeys(violation.text for violation in violations(model)))
    more = [f"and {len(found) - _LISTED} more"] if len(found) > _LISTED else []
    detail = "; ".join(found[:_LISTED] + more) or "the file breaks none"
    return Check(name="TensorRT's rules", passed=not found, detail=detail)


def refuse_unreadable(model: ir.Model) -> None:
    """Before any long work, and whether or not a TensorRT is installed."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for _, text in () if node.domain == DOMAIN else (*_operator(node), *_restrictions(node)):
            raise InputError(
                f"TensorRT cannot read {describe(str(node.name or ''), node.op_type)}: it {text}.\n{RESPELL}"
            )


def refuse_unchecked_indices(model: ir.Model) -> None:
    """An engine never fails on an index, so `load` checks them on the CPU. It cannot run the layers there."""
    for node in find_uses(ir.to_proto(standard.lowered(model))).unchecked:
        raise InputError(
            f"TensorRT would not notice a bad index or divisor of {describe(node.name, node.op_type)}, and "
            "it cannot be checked before the layers run. Clamp it in the model, or use --target cpu."
        )


def violations(model: ir.Model) -> Iterator[Violation]:
    if (opset := model.opset_imports.get("")) not in _OPSETS:
        yield Violation("opset", f"the opset is {opset}, not {_OPSETS[0]} to {_OPSETS[-1]}")
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for check in (_operator, _restrictions, _tensors, _quantizer, _weight, _residual):
            for rule, text in check(node):
                yield Violation(rule, f"{describe(str(node.name or ''), node.op_type)} {text}")


def _operator(node: ir.Node) -> Iterator[Fault]:
    if node.domain not in ("", "ai.onnx"):
        yield "standard operators", f"is of the domain {node.domain}"
    elif node.op_type in UNSUPPORTED:
        yield "supported operators", "is not an operator that TensorRT has"
    if node.op_type in ("LSTM", "GRU", "RNN") and attribute(node, "layout", 0):
        yield "recurrent layout", "has layout=1, which TensorRT ignores"


def _restrictions(node: ir.Node) -> Iterator[Fault]:
    """What the parser's documents and checkers rule out for an operator that it has."""
    op, count = node.op_type, array(operand(node, 1))
    if op.endswith("Pool") and set(attribute(node, "dilations", ())) - {1}:
        yield "dilated pooling", "has a dilation"
    if op in ("MaxPool", "LayerNormalization") and any(y.name for y in node.outputs[1:]):
        yield "one output", "returns more than its first output"
    if op == "Resize" and attribute(node, "antialias"):
        yield "antialiasing", "is antialiased"
    if op == "GridSample" and rank(source(node)) not in (4, None):
        yield "grid rank", "samples a volume, and TensorRT 10 samples only images"
    if is_misread(node):
        yield "grid mode", f"has the mode '{attribute(node, 'mode')}', which TensorRT takes for 'nearest'"
    if op == "ScatterND" and attribute(node, "reduction", "none") != "none":
        yield "scatter reduction", "has a reduction"
    if op == "TopK" and not attribute(node, "sorted", 1):
        yield "sorted", "is unsorted"
    if op == "TopK" and STABLE_SORT in node.metadata_props:
        yield "stable sort", "has to keep the order of equal values"
    if op == "TopK" and count is not None and count.item() > _MOST_K:
        yield "largest K", f"picks {count.item()} values, and the limit is {_MOST_K}"
    for index, what in _CONSTANT.get(op, {}).items():
        if not _is_constant(operand(node, index)):
            yield "constant operands", f"computes its {what} from the inputs"
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
    for dtype in filter(types.__contains__, _MISSING_TYPES):
        yield "integer types", f"computes in {dtype.name.lower()}"
    if op not in ("QuantizeLinear", "DequantizeLinear", "Cast", "Shape", "Identity") and _BYTE in types:
        yield "integer types", "computes in uint8, which can only be cast"


def _is_constant(value: ir.Value | None) -> bool:
    if value is None or (node := value.producer()) is None:
        return value is None or value.is_initializer()
    return node.op_type != "Shape" and all(map(_is_constant, node.inputs))


def _tensors(node: ir.Node) -> Iterator[Fault]:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if any((rank(value) or 0) > _MOST_AXES for value in values):
        yield "rank", f"has a tensor of more than {_MOST_AXES} axes"
    if any(value.dtype == ir.DataType.DOUBLE for value in values):
        yield "float64", "computes in float64, which TensorRT does not have"


def _quantizer(node: ir.Node) -> Iterator[Fault]:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return
    x, scale, zero = source(node), array(node.inputs[1]), array(operand(node, 2))
    if x.dtype == ir.DataType.INT32:
        yield "float bias", "reads int32, but a bias must stay in float"
    elif zero is None:
        yield "explicit zero point", "has no constant zero point"
    elif zero.dtype != np.int8:
        yield "signed int8", f"uses {zero.dtype}, not int8"
    elif zero.any():
        yield "symmetric", "has a zero point other than 0"
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        yield "positive scale", "needs a constant scale that is positive and finite"
    elif scale.size > 1 and _constant_behind(x) is None:
        yield "per-tensor activations", "has more than one scale for an activation"
    elif scale.size > 1 and "axis" not in node.attributes:
        yield "explicit axis", "has a scale for each channel, but no axis"


def _weight(node: ir.Node) -> Iterator[Fault]:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return
    dequantize = _made_by(source(node, 1), "DequantizeLinear")
    if dequantize is None or (weight := _constant_behind(source(dequantize))) is None:
        return
    if (scale := array(dequantize.inputs[1])) is None or scale.size == 1:
        return
    axis = attribute(dequantize, "axis", 1) % weight.ndim
    wanted = {"Conv": 0, "Gemm": 1 - attribute(node, "transB", 0), "MatMul": weight.ndim - 1}
    if node.op_type == "ConvTranspose":
        yield "transposed weight", "has per-channel scales, on whose axis NVIDIA's sources disagree"
    elif axis != wanted[node.op_type] or scale.size != weight.shape[axis]:
        yield "weight axis", f"needs one scale for each output channel, along axis {wanted[node.op_type]}"


def _residual(node: ir.Node) -> Iterator[Fault]:
    """A convolution whose output is rounded for the addition alone cannot be fused with it."""
    if node.op_type != "Add":
        return
    pairs = [_made_by(value, "DequantizeLinear") for value in node.inputs]
    if None in pairs:
        return
    for dequantize in filter(None, pairs):
        quantize = _made_by(source(dequantize), "QuantizeLinear")
        if quantize and _made_by(source(quantize), "Conv") and len(dequantize.outputs[0].uses()) == 1:
            yield "residual", "has both branches quantized; only the skip branch may be"
            return


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def _constant_behind(value: ir.Value) -> np.ndarray | None:
    """A weight is stored either in int8, or in float in front of a Q."""
    quantize = _made_by(value, "QuantizeLinear")
    return array(source(quantize) if quantize else value)
