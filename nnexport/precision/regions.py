"""The stretches of a convolutional network that can stay in int8 from one convolution to the next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import array, attribute, operand, rank, source

Clip = tuple[float | None, float | None]

IN_FLOAT = "keep_float"  # marks a node of a layer that the user keeps in float

# These only move values about, so their result has their input's scale.
SELECTING = {"MaxPool", "Pad", "Resize", "Split", "Slice"}
_UNARY = {"Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "LeakyRelu", "AveragePool", "ReduceMean"}
_FLAT = 7.0  # beyond it, a sigmoid is within 0.001 of its limit, and SiLU within 0.007 of zero


class FusedResult(NamedTuple):
    """Where a node's work ends. A ReLU or clip that is its only user costs nothing: quantizing clips.

    Nor is any range spent where the activation that follows is flat, which is half of it before a SiLU.
    """

    value: ir.Value
    clip: Clip | None = None


def result_of(node: ir.Node) -> FusedResult:
    value = node.outputs[0]
    users = value.consumers()
    if node.op_type not in ("Conv", "Add") or value.is_graph_output():
        return FusedResult(value)
    if len(users) == 1 and (clip := clip_of(users[0])) is not None:
        return FusedResult(users[0].outputs[0], clip)
    return FusedResult(value, _flat_beyond(value))


def _flat_beyond(value: ir.Value) -> Clip | None:
    """The bounds outside which the activation that alone reads `value` no longer changes."""
    users = sorted(value.consumers(), key=lambda user: user.op_type)
    match [user.op_type for user in users]:
        case ["HardSwish"]:
            return -3.0, None
        case ["Sigmoid"]:
            return -_FLAT, _FLAT
        case ["Mul", "Sigmoid"] if silu_input(users[0]) is value:
            return -_FLAT, None
    return None


def results_of(node: ir.Node) -> list[FusedResult]:
    return [result_of(node), *map(FusedResult, node.outputs[1:])]


def silu_input(node: ir.Node) -> ir.Value | None:
    """`x`, if this is x * sigmoid(x), and nothing else reads that sigmoid."""
    for gate, x in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
        sigmoid = gate and gate.producer()
        if gate and sigmoid and sigmoid.op_type == "Sigmoid" and source(sigmoid) is x:
            return x if len(gate.uses()) == 1 and not gate.is_graph_output() else None
    return None


def clip_of(node: ir.Node) -> Clip | None:
    """The bounds of a ReLU or a clip, if they are constant and have zero between them."""
    if node.op_type != "Clip":
        return (0.0, None) if node.op_type == "Relu" else None
    bounds = [operand(node, n) for n in (1, 2)]
    if any(bound is not None and array(bound) is None for bound in bounds):
        return None
    low, high = (None if (known := array(bound)) is None else known.item() for bound in bounds)
    return (low, high) if (low or 0) <= 0 <= (high or 0) and (low, high) != (None, None) else None


def bounds_of(value: ir.Value) -> tuple[float, float]:
    """The range that the activation which makes this value enforces, or that the next one tells apart."""
    node = value.producer()
    if node is not None and node.op_type == "HardSigmoid":
        return 0, 1
    low, high = (node and (clip_of(node) or result_of(node).clip)) or (None, None)
    return -np.inf if low is None else low, np.inf if high is None else high


def integer_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that must be int8 for this node, not a convolution, to run in int8; empty if it cannot."""
    if IN_FLOAT in node.metadata_props:
        return []
    if (
        node.domain
        or (node.outputs[1:] and node.op_type != "Split")
        or node.outputs[0].dtype != ir.DataType.FLOAT
    ):
        return []
    if (x := silu_input(node)) is not None:
        return [x]
    if node.op_type in ("Add", "Mul", "Concat"):
        inputs = [source(node, n) for n in range(len(node.inputs))]
        return inputs if all(rank(x) == rank(node.outputs[0]) and array(x) is None for x in inputs) else []
    return [source(node)] if node.op_type in SELECTING | _UNARY and _has_integer_form(node) else []


def _has_integer_form(node: ir.Node) -> bool:
    match node.op_type:
        case "Sigmoid":
            return not any(map(silu_input, node.outputs[0].consumers()))
        case "Clip":
            return clip_of(node) is not None
        case "Resize":
            return attribute(node, "mode", "nearest") == "nearest"
        case "Pad":
            fill = operand(node, 2)
            return fill is None or (array(fill) is not None and not np.any(array(fill)))
        case "MaxPool":
            return rank(source(node)) == 4
        case "AveragePool":
            return set(attribute(node, "dilations", [1])) == {1} and not attribute(node, "ceil_mode")
        case "ReduceMean":
            axes, dims = array(operand(node, 1)), rank(source(node)) or 0
            return axes is not None and dims > 2 and sorted(axes % dims) == list(range(2, dims))
    return True


def integer_nodes(graph: ir.Graph, convolutions: set[ir.Node]) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """The nodes that run in int8 if `convolutions` do, in order, each with its int8 inputs.

    Another node joins when it reads something that was computed in int8, and its other inputs are
    quantized anyway.
    """
    computed: set[ir.Value] = set()
    quantized = {source(node) for node in convolutions}
    for node in list(graph):
        inputs = [source(node)] if node in convolutions else integer_inputs(node)
        if node.outputs[0] in computed:  # an activation that is fused into the node before it
            continue
        if node in convolutions or (computed.intersection(inputs) and all(x in quantized for x in inputs)):
            for values in (computed, quantized):
                values.update(value for value, _ in results_of(node))
            yield node, inputs
