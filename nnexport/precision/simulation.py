"""Run a Q/DQ or fp16 model on the CPU with the arithmetic that its file describes.

Left alone, ONNX Runtime fuses Q/DQ into integer kernels of its own, and computes most fp16 nodes in fp32
without rounding between them, which hides overflow. Neither says anything about a GPU.
"""

import numpy as np
import onnx_ir as ir

from nnexport.runtimes.scratch import Opened, Scratch

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


class Simulator(Scratch):
    """A `Scratch` that opens each model in its simulated form."""

    @classmethod
    def inside(cls, scratch: Scratch) -> "Simulator":
        return cls(scratch.folder, scratch.threads)

    def open(self, model: ir.Model) -> Opened:
        return super().open(simulated(model))


def simulated(model: ir.Model) -> ir.Model:
    """A copy in plain fp32 operations, which leave a runtime nothing to fuse into another arithmetic."""
    model = model.clone()
    graph = model.graph
    for node in list(graph):
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            _decompose(graph, node)
    for value in graph.initializers.values():
        if value.dtype == _HALF and value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
            value.type = ir.TensorType(_FLOAT)
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.dtype == _HALF:
            _round_to_half(graph, value)
    return model


def _decompose(graph: ir.Graph, node: ir.Node) -> None:
    """Signed int8 with a zero point of 0, as TensorRT requires. Anything else is left to the runtime."""
    x, scale, zero = (*node.inputs, None)[:3]
    if x is None or scale is None or zero is None or zero.dtype != ir.DataType.INT8:
        return
    if zero.const_value is None or zero.const_value.numpy().any():
        return
    result = node.outputs[0]
    nodes: list[ir.Node] = []

    def op(op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | int) -> ir.Value:
        nodes.append(
            ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=f"{result.name}.{len(nodes)}")])
        )
        return nodes[-1].outputs[0]

    if scale.shape is not None and len(scale.shape) == 1 and x.shape is not None:
        later = len(x.shape) - 1 - node.attributes.get_int("axis", 1) % len(x.shape)
        scale = op("Reshape", scale, op("Constant", value=ir.tensor(np.array([-1] + [1] * later, np.int64))))
    if node.op_type == "QuantizeLinear":
        ends = [op("Constant", value=ir.tensor(np.array(end, np.float32))) for end in (-128, 127)]
        new = op("Cast", op("Clip", op("Round", op("Div", x, scale)), *ends), to=ir.DataType.INT8)
    else:
        new = op("Mul", op("Cast", x, to=_FLOAT), scale)
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, [result], [new])


def _round_to_half(graph: ir.Graph, value: ir.Value) -> None:
    """Compute `value` in fp32, as a GPU's accumulators do, and round it once, to infinity if too large."""
    value.type = ir.TensorType(_FLOAT)
    producer, uses = value.producer(), list(value.uses())
    if producer is not None and producer.op_type == "Cast":
        producer.attributes["to"] = ir.AttrInt64("to", _FLOAT)
    if not uses:
        return
    down = ir.node("Cast", [value], {"to": _HALF}, outputs=[ir.Value(name=f"{value.name}.down")])
    up = ir.node("Cast", down.outputs, {"to": _FLOAT}, outputs=[ir.Value(name=f"{value.name}.up")])
    if producer is None:
        graph.insert_before(graph[0], [down, up])
    else:
        graph.insert_after(producer, [down, up])
    for user, index in uses:
        user.replace_input_with(index, up.outputs[0])
