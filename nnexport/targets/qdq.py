"""Place Q/DQ where TensorRT and OpenVINO fuse it.

    x -> Q -> DQ -> Conv(DQ(W), b) -> Add -> Relu -> Q -> DQ -> Conv ...
               \\______________________/

A layer's inputs are quantized, never its output. The runtime folds the bias, the addition, the activation
and the next Q into the layer, which a Q/DQ directly after the layer would prevent.
"""

import numpy as np
import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import WEIGHTED, Editor, array, attribute, operand, rank, source
from nnexport.export.exporter import Exported
from nnexport.export.layer_map import Moved, attach_layer_map
from nnexport.precision.forms import INT8, QParams, QuantizedWeight
from nnexport.precision.plan import Plan
from nnexport.targets.guard import guarded

_UNIT = QParams.spanning(-1, 1, signed=True)


def lower(exported: Exported, plan: Plan) -> ir.Model:
    """A runnable copy of the model, in which the weights of `plan` and their layers' inputs are int8."""
    editor = Editor(exported.model.clone())
    moved = Placement(editor, plan).place()
    standard.lower_remaining(editor)
    attach_layer_map(exported, editor.model, moved)
    return editor.model


class Placement:
    def __init__(self, editor: Editor, plan: Plan) -> None:
        self.editor, self.op, self.plan = editor, editor.op, plan
        self.moved: Moved = {}
        self.by_name: dict[str, ir.Value] = {}  # the rounded values around convolutions
        self._rounded: dict[tuple[ir.Value, QParams], ir.Value] = {}
        self._per_output: dict[QuantizedWeight, tuple[np.ndarray, np.ndarray]] = {}

    def place(self) -> Moved:
        """Lower the layers that compute in integers."""
        editor, plan = self.editor, self.plan
        with guarded(editor, plan, self.float_weight, picks_rows=False) as rounded:
            integer = {node for node in editor.each(*WEIGHTED) if (x := plan.form_of(node)) and x.integer}
            for node in editor.each("Add", *WEIGHTED):
                if node.op_type == "Add":
                    self.residual(node, integer)
                elif node in integer:
                    by_op = {"Linear": self.linear, "Conv": self.convolution}
                    by_op.get(node.op_type, self.transposed)(node, plan.weights[str(source(node, 1).name)])
            rounded |= self.by_name
        return self.moved

    def rounded(self, x: ir.Value, qparams: QParams | None = None) -> ir.Value:
        """One Q/DQ pair for all of a value's int8 readers. Float layers still read the value itself."""
        used = qparams or self.plan.activations[str(x.name)]
        if (x, used) not in self._rounded:
            integers = self.op("QuantizeLinear", x, *used.operands())
            self._rounded[x, used] = self.op("DequantizeLinear", integers, *used.operands())
        if qparams is None:
            self.by_name[str(x.name)] = self._rounded[x, used]
        return self._rounded[x, used]

    def float_weight(self, node: ir.Node) -> ir.Value:
        """For the guard's float branch. It is made outside it: only a DQ node may read an int8 constant."""
        self.editor.anchor = node
        return self.expanded_weight(node)

    def expanded_weight(self, node: ir.Node) -> ir.Value:
        quantized = self.plan.weights[str(source(node, 1).name)]
        if node.op_type == "Conv":
            return self.weight(quantized.values, quantized.scale, 0)
        groups, (values, scale) = attribute(node, "group", 1), self.per_output(node, quantized)
        factors = scale.reshape(groups, -1, *[1] * (values.ndim - 2)).repeat(len(values) // groups, 0)
        return self.op("Mul", self.weight(values, np.array(scale.max()), None), factors / scale.max())

    def per_output(self, node: ir.Node, quantized: QuantizedWeight) -> tuple[np.ndarray, np.ndarray]:
        if quantized not in self._per_output:
            weight = array(node.inputs[1])
            assert weight is not None
            self._per_output[quantized] = _round_per_output(weight, attribute(node, "group", 1))
        return self._per_output[quantized]

    def weight(self, values: np.ndarray, scale: np.ndarray, axis: int | None) -> ir.Value:
        """Each layer gets a DQ node of its own to fuse with. A shared weight is still stored once."""
        return self.op("DequantizeLinear", values, scale, np.zeros(scale.shape, np.int8), axis=axis)

    def per_row(self, x: ir.Value, quantized: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        """Each row divided by a size of its own and rounded, and those sizes."""
        size = self.op("Max", self.op("ReduceMax", self.op("Abs", x), [-1]), np.float32(1e-30))
        return self.rounded(self.op("Div", x, size), _UNIT), size

    def linear(self, node: ir.Node, quantized: QuantizedWeight) -> None:
        """Each row gets a scale of its own. A fixed one would need a branch, which ends every fusion."""
        op, bias = self.op, quantized.bias(node)
        x, size = self.per_row(quantized.smoothed_input(self.editor, node, self.moved), quantized)
        if rank(source(node)) == 2:
            y = op("Gemm", x, self.weight(quantized.values, quantized.scale, 0), transB=1)
        else:
            y = op("MatMul", x, self.weight(quantized.values.T, quantized.scale, 1))
        y = op("Mul", y, size)
        self.editor.replace(node.outputs[0], y if bias is None else op("Add", y, bias))

    def convolution(self, node: ir.Node, quantized: QuantizedWeight) -> None:
        node.replace_input_with(0, self.rounded(source(node)))
        node.replace_input_with(1, self.weight(quantized.values, quantized.scale, 0))
        if (bias := quantized.bias(node)) is not None:
            node.resize_inputs(3)
            node.replace_input_with(2, self.editor.constant(bias))

    def transposed(self, node: ir.Node, quantized: QuantizedWeight) -> None:
        """ConvTranspose(x, DQ(W, one scale)) * (a factor for each output channel) + b

        NVIDIA's sources disagree on which axis of this weight may carry scales, and the builder takes
        either without a word. So no axis does, and the channels' scales follow the layer. That is as exact,
        and it also serves grouped layers, whose output channels lie along no single axis.
        """
        bias, (values, scale) = array(operand(node, 2)), self.per_output(node, quantized)
        per_channel = (-1, *[1] * (values.ndim - 2))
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
            if str(branches[index].name) in self.plan.activations and branches[index].shape == main.shape:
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
    scale = np.maximum(
        np.abs(grouped).max((1, 3), keepdims=True) / np.float32(INT8.largest), np.float32(1e-30)
    )
    return np.rint(grouped / scale).astype(np.int8).reshape(weight.shape), scale.ravel()
