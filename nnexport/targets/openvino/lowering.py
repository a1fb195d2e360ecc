"""Standard ONNX in the Q/DQ patterns that OpenVINO fuses into its integer kernels."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import WEIGHTED, Editor, array, is_lookup, source
from nnexport.export.exporter import Exported
from nnexport.export.layer_map import attach_layer_map
from nnexport.export.sums import accurate_sums
from nnexport.precision.forms import STATIC, QParams, QuantizedWeight
from nnexport.precision.plan import Plan
from nnexport.runtimes.openvino import SETUP_KEY, Setup
from nnexport.targets.cpu import layouts
from nnexport.targets.qdq import Placement


def lower(exported: Exported, plan: Plan) -> ir.Model:
    """A runnable copy of the model, with the forms of `plan`."""
    editor = Editor(exported.model.clone())
    moved = _Unsigned(editor, plan).place()
    for node in editor.each("Gather", *WEIGHTED):
        if node.op_type != "Gather":
            if (weight := plan.weight_of(node)) and not weight.form.integer:
                # In bf16, OpenVINO 2026.5 crashes on a weight that has scales along both of its axes.
                node.replace_input_with(0, weight.smoothed_input(editor, node, moved))
                replace(weight, smoothing=None).expand_in(editor, node)
        elif is_lookup(node) and (table := plan.weights.get(str(source(node).name))):
            editor.replace(node.outputs[0], table.rows(editor, source(node, 1)))
    standard.lower_remaining(editor)
    if plan.bf16:
        _store_in_bf16(editor)
    accurate_sums(editor.model, dynamic_norms=False)  # its own norms stay accurate, and an If slows them
    attach_layer_map(exported, editor.model, moved)
    editor.model.metadata_props[SETUP_KEY] = Setup(bf16=plan.bf16).model_dump_json()
    return editor.model


def neighbours(node: ir.Node) -> np.ndarray:
    """Without VNNI, OpenVINO adds pairs of products in 16 bits, as ONNX Runtime does. Both run the file.

    Its pairs are input channels 2k and 2k + 1 at one position of the kernel.
    """
    _, channels, *kernel = np.asarray(array(source(node, 1))).shape
    columns = np.arange(channels * np.prod(kernel, dtype=int)).reshape(channels, -1)
    own = columns[: channels // 2 * 2].T.reshape(-1, 2)
    return np.concatenate([own, layouts.neighbours(node)])


class _Unsigned(Placement):
    """Activations are uint8 with a zero point, which the integer instructions take as they are."""

    def float_weight(self, node: ir.Node) -> ir.Value:
        """Inside the branch. Outside, OpenVINO would merge it with the layer's own, and run that in float."""
        return self.expanded_weight(node)

    def per_row(self, x: ir.Value, quantized: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        op, zero = self.op, quantized.input.zero_point
        above = op("Mul", op("ReduceMax", x, [-1]), np.float32(1 / (255 - zero)))
        below = op("Mul", op("ReduceMin", x, [-1]), np.float32(-1 / zero))
        step = op("Max", above, below, np.float32(1e-30))
        return self.rounded(op("Mul", x, op("Reciprocal", step)), QParams(1.0, zero)), step

    def convolution(self, node: ir.Node, quantized: QuantizedWeight) -> None:
        """Rounding and a maximum commute, so a pool in front of the layer can work on integers too."""
        x = source(node)
        pool, qparams = x.producer(), self.plan.activations[str(x.name)]
        maker = source(pool).producer() if pool is not None and pool.op_type == "MaxPool" else None
        if pool is not None and maker is not None and maker.op_type != "DequantizeLinear":
            readers = (user for user in x.consumers() if user.graph is node.graph)
            if not x.is_graph_output() and all(self.plan.form_of(user) is STATIC for user in readers):
                self.editor.anchor = pool
                pool.replace_input_with(0, self.rounded(source(pool), qparams))
                self.editor.anchor = node
        super().convolution(node, quantized)


def _store_in_bf16(editor: Editor) -> None:
    """The weights that are still float. They then have the same values on every CPU, in half the bytes."""
    graph = editor.model.graph
    for node in list(graph):
        index = 0 if is_lookup(node) else 1
        if is_lookup(node) or node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            weight = source(node, index)
            if (values := array(weight)) is not None and values.dtype == np.float32:
                editor.anchor = graph[0]
                rounded = editor.op("Cast", values.astype(ml_dtypes.bfloat16), to=ir.DataType.FLOAT)
                rounded.type, rounded.shape = weight.type, weight.shape
                weight.replace_all_uses_with(rounded)
    editor.finish()
