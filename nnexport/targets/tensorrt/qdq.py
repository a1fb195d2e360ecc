"""Place Q/DQ where TensorRT fuses it.

    x -> Q -> DQ -> Conv(DQ(W), b) -> Add -> Relu -> Q -> DQ -> Conv ...
               \\______________________/

A layer's inputs are quantized, never its output. TensorRT folds the bias, the addition, the activation and
the next Q into the layer, which a Q/DQ directly after the layer would prevent.
"""

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import Editor, array, attribute, operand, rank, source
from nnexport.export.layer_map import Moved
from nnexport.targets.plan import WEIGHTED, Choice, Grid, Plan
from nnexport.targets.weights import smoothed_input


def insert_qdq(editor: Editor, plan: Plan) -> Moved:
    static = {node for node in editor.model.graph if node.op_type in WEIGHTED and plan.kind_of(node)}
    lowering = _Lowering(editor, plan)
    for node in editor.each("Add", *WEIGHTED):
        if node.op_type == "Add":
            lowering.residual(node, static)
        elif node in static:
            choice = plan.choices[str(source(node, 1).name)]
            forms = {"Linear": lowering.linear, "Conv": lowering.convolution}
            forms.get(node.op_type, lowering.transposed)(node, choice)
    return lowering.moved


class _Lowering:
    def __init__(self, editor: Editor, plan: Plan) -> None:
        self.editor, self.op, self.plan = editor, editor.op, plan
        self.moved: Moved = {}
        self._rounded: dict[tuple[ir.Value, Grid], ir.Value] = {}
        self._per_output: dict[Choice, tuple[np.ndarray, np.ndarray]] = {}

    def rounded(self, x: ir.Value, grid: Grid | None = None) -> ir.Value:
        """One Q/DQ pair for all of a value's int8 readers. Float layers still read the value itself."""
        grid = grid or self.plan.grids[str(x.name)]
        if (x, grid) not in self._rounded:
            integers = self.op("QuantizeLinear", x, *grid.operands())
            self._rounded[x, grid] = self.op("DequantizeLinear", integers, *grid.operands())
        return self._rounded[x, grid]

    def weight(self, values: np.ndarray, scale: np.ndarray, axis: int | None) -> ir.Value:
        """Each layer gets a DQ node of its own to fuse with. A shared weight is still stored once."""
        return self.op("DequantizeLinear", values, scale, np.zeros(scale.shape, np.int8), axis=axis)

    def linear(self, node: ir.Node, choice: Choice) -> None:
        x = self.rounded(smoothed_input(self.editor, node, choice, self.moved), choice.grid)
        bias = choice.bias(array(operand(node, 2)))
        if rank(source(node)) == 2:
            y = self.op("Gemm", x, self.weight(choice.values, choice.scale, 0), bias, transB=1)
        else:
            y = self.op("MatMul", x, self.weight(choice.values.T, choice.scale, 1))
            y = y if bias is None else self.op("Add", y, bias)
        self.editor.replace(node.outputs[0], y)

    def convolution(self, node: ir.Node, choice: Choice) -> None:
        node.replace_input_with(0, self.rounded(source(node)))
        node.replace_input_with(1, self.weight(choice.values, choice.scale, 0))
        if (bias := choice.bias(array(operand(node, 2)))) is not None:
            node.resize_inputs(3)
            node.replace_input_with(2, self.editor.constant(bias))

    def transposed(self, node: ir.Node, choice: Choice) -> None:
        """ConvTranspose(x, DQ(W, one scale)) * (a factor for each output channel) + b

        NVIDIA's sources disagree on which axis of this weight may carry scales, and the builder takes
        either without a word. So no axis does, and the channels' scales follow the layer. That is as exact,
        and it also serves grouped layers, whose output channels lie along no single axis.
        """
        weight, bias = array(node.inputs[1]), array(operand(node, 2))
        assert weight is not None
        if choice not in self._per_output:
            self._per_output[choice] = _round_per_output(weight, attribute(node, "group", 1))
        values, scale = self._per_output[choice]
        per_channel = (-1, *[1] * (weight.ndim - 2))
        inputs = self.rounded(source(node)), self.weight(values, np.array(scale.max()), None)
        y = self.op("ConvTranspose", *inputs, **node.attributes)
        y = self.op("Mul", y, (scale / scale.max()).reshape(per_channel))
        y = y if bias is None else self.op("Add", y, bias.reshape(per_channel))
        self.editor.replace(node.outputs[0], y)

    def residual(self, node: ir.Node, static: set[ir.Node]) -> None:
        """Quantize the skip branch only, so that the addition joins the convolution on the other branch."""
        branches = [source(node, 0), source(node, 1)]
        fusing = [x for x in branches if x.producer() in static and len(x.uses()) == 1]
        if fusing:
            main = max(fusing, key=_depth)  # the other one is a projection on the shortcut
            index = 1 - branches.index(main)
            if str(branches[index].name) in self.plan.grids and branches[index].shape == main.shape:
                node.replace_input_with(index, self.rounded(branches[index]))


def _depth(value: ir.Value) -> int:
    """The number of convolutions in front of a value, along first inputs."""
    depth = 0
    while (node := value.producer()) is not None and node.inputs and node.op_type != "Add":
        depth += node.op_type == "Conv"
        value = source(node)
    return depth


def _round_per_output(weight: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """The weight's axes are (input, output within the group, *kernel)."""
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    scale = np.maximum(np.abs(grouped).max((1, 3), keepdims=True) / np.float32(127), np.float32(1e-30))
    return np.rint(grouped / scale).astype(np.int8).reshape(weight.shape), scale.ravel()
