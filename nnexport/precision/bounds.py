"""What the graph says about the size of each value, whatever the model is fed.

A fixed scale suits only a value whose size cannot follow that of the model's inputs. A normalization gives
such a value, and it stays one through the block behind it. A tanh or a table limits only the largest size: a
range that reaches that limit would be too coarse for a small input, so they do not count.
"""

import math
from collections.abc import Iterable

import onnx_ir as ir

from nnexport.export.editing import RECURRENT, WEIGHTED, array, is_lookup, operand, source

_ACROSS_POSITIONS = {"InstanceNormalization", "GroupNormalization"}
_NORMS = {"LayerNormalization", "LpNormalization", *_ACROSS_POSITIONS}
# The result is as well bounded as the first input. Any others are weights, indices or sizes.
_LIKE_FIRST = {
    *WEIGHTED,
    *("Relu", "LeakyRelu", "PRelu", "Gelu", "Elu", "Selu", "Celu", "Mish", "Softplus", "HardSwish", "Clip"),
    *("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Neg", "Abs", "Cast", "Identity", "BatchNormalization"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split", "Pad"),
    *("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Resize"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceMax", "ReduceMin"),
}
_LIKE_ALL = {"Add", "Sub", "Mul", "Concat", "Max", "Min", "MatMul", "Gemm"}
_LEAST = {"Relu": 0.0, "Gelu": -0.1701, "HardSwish": -0.375}
_LEAST_SILU = -0.2785


def least_value(value: ir.Value) -> float:
    """The floor of the activation that gives this value, or minus infinity."""
    if (node := value.producer()) is None:
        return -math.inf
    if node.op_type == "Mul":
        gates = ((source(node, n), source(node, 1 - n).producer()) for n in range(2))
        if any(gate and gate.op_type == "Sigmoid" and source(gate) is x for x, gate in gates):
            return _LEAST_SILU
    return _LEAST.get(node.op_type, -math.inf)


def raw_values(graph: ir.Graph, inputs: Iterable[ir.Value] | None = None) -> set[ir.Value]:
    """The model's inputs and what is made of them without a weight. Their columns may have any units."""
    raw, learned = set(graph.inputs if inputs is None else inputs), set[ir.Value]()
    for node in graph:
        reads_raw = node.op_type not in ("Shape", "Size") and bool(raw.intersection(node.inputs))
        if node.op_type in (*WEIGHTED, *RECURRENT, "Scan") or is_lookup(node):
            learned.update(node.outputs)
        elif learned.intersection(node.inputs) and node.op_type not in ("Shape", "Size"):
            (raw if reads_raw and node.op_type == "Concat" else learned).update(node.outputs)
        elif reads_raw:
            raw.update(node.outputs)
    return raw


def normalized_values(graph: ir.Graph, *, each_position: bool = False) -> set[ir.Value]:
    """The values inside a block that begins with a normalization.

    One of the raw input does not count, because a column that the samples never showed could take all of it.
    Nor does one of a residual stream that began as the raw input, since that still holds those columns.
    With `each_position`, nor does one across positions, behind which a pause in speech is as quiet as before.
    """
    raw, found = raw_values(graph), set[ir.Value]()
    for node in graph:
        is_norm = node.op_type in _NORMS or _divides_by_own_size(node)
        if raw.intersection(node.inputs[:2] if is_norm else _passed_on(node)):
            raw.update(node.outputs)
        if is_norm:
            bounded = node.outputs[0] not in raw and not (each_position and node.op_type in _ACROSS_POSITIONS)
        else:
            carrying = [x for x in _carriers(node) if array(x) is None and not _is_a_weighting(x)]
            bounded = bool(carrying) and found.issuperset(carrying)
        if bounded:
            found.update(node.outputs)
    return found


def _passed_on(node: ir.Node) -> list[ir.Value]:
    """The inputs whose columns reach the result unmixed. A mask that gates a value is not one."""
    varying = [x for x in _carriers(node) if array(x) is None]
    is_mixed = node.op_type in (*WEIGHTED, "MatMul", "Gemm", "Attention") or (
        node.op_type == "Mul" and varying[1:]
    )
    return [] if is_mixed else varying


def _carriers(node: ir.Node) -> list[ir.Value]:
    """The inputs whose size decides that of the result. Empty if it may grow for another reason."""
    inputs = [x for x in node.inputs if x is not None]
    match node.op_type:
        case "Attention":
            return inputs[2:3]
        case "Where":
            return inputs[1:]
        case "Div" | "Pow":
            constant = array(inputs[1])
            return inputs[:1] if constant is not None and (constant > 0).all() else []
        case "MatMul":  # a sum over a dynamic axis grows with it, unless a softmax weighs its terms
            fixed = inputs[0].shape is not None and isinstance(inputs[0].shape[-1], int)
            return inputs if fixed or _is_a_weighting(inputs[0]) else []
    return inputs if node.op_type in _LIKE_ALL else inputs[:1] if node.op_type in _LIKE_FIRST else []


def _is_a_weighting(value: ir.Value) -> bool:
    """A softmax or a boolean mask, perhaps with some of it set to a constant."""
    node = value.producer()
    if value.dtype == ir.DataType.BOOL or (node is not None and node.op_type == "Softmax"):
        return True
    if node is None or node.op_type not in ("Where", "Cast", "Reshape", "Expand", "Unsqueeze", "Identity"):
        return False
    return all(array(x) is not None or _is_a_weighting(x) for x in _carriers(node))


def _divides_by_own_size(node: ir.Node) -> bool:
    """x / sqrt(mean(x * x) + eps) and its equivalent forms: a normalization that is written out."""
    if node.op_type not in ("Div", "Mul"):
        return False
    orders = [(0, 1)] if node.op_type == "Div" else [(0, 1), (1, 0)]
    wanted = 1 if node.op_type == "Div" else -1
    return any(_size_of(source(node, b)) == (_uncentred(source(node, a)), wanted) for a, b in orders)


def _size_of(value: ir.Value) -> tuple[ir.Value, float] | None:
    """(x, p), if `value` grows like the p-th power of a norm of x."""
    power, summed = 1.0, False
    while (node := value.producer()) is not None:
        exponent = array(operand(node, 1)) if node.op_type == "Pow" else None
        squares = (node.op_type == "Mul" and node.inputs[0] is node.inputs[1]) or (
            exponent is not None and (exponent == 2).all()
        )
        if node.op_type == "ReduceL2" or (summed and squares):
            return _uncentred(source(node)), power * (2 if squares else 1)
        if exponent is not None and exponent.size == 1:
            power *= exponent.item()
        elif node.op_type in ("Sqrt", "Reciprocal"):
            power *= 0.5 if node.op_type == "Sqrt" else -1
        elif node.op_type in ("ReduceMean", "ReduceSum"):
            summed = True
        elif node.op_type not in (
            "Add",
            "Mul",
            "Div",
            "Max",
            "Clip",
            "Cast",
            "Expand",
            "Unsqueeze",
            "Reshape",
        ):
            return None
        value = source(node)
    return None


def _uncentred(value: ir.Value) -> ir.Value:
    """`value`, before it was cast, multiplied by a constant, or had its mean subtracted."""
    while (node := value.producer()) is not None:
        varying = [x for x in node.inputs if x is not None and array(x) is None]
        mean = source(node, 1).producer() if node.op_type == "Sub" else None
        if not (node.op_type in ("Cast", "Mul") and len(varying) == 1) and not (
            mean and mean.op_type == "ReduceMean"
        ):
            break
        value = varying[0]
    return value
