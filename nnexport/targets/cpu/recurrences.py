"""Recurrent layers on ONNX Runtime's integer kernels.

An LSTM has a kernel of its own. A GRU or an RNN has none, so it becomes a Scan over integer products; the
quantizer times that against the float node. These kernels find one range for a step's whole batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import RECURRENT, Editor, array, attribute, operand, source
from nnexport.precision.forms import QuantizedWeight
from nnexport.precision.plan import Plan


def lower_recurrences(editor: Editor, plan: Plan) -> None:
    for node in editor.each(*RECURRENT):
        if (weight := plan.weights.get(str(source(node, 1).name))) is None:
            continue
        assert weight.state is not None
        if not weight.form.integer:
            for place, part in ((1, weight), (2, weight.state)):
                node.replace_input_with(place, part.expanded(editor))
            continue
        results = (_lstm if node.op_type == "LSTM" else _scans)(editor, node, weight, weight.state)
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                editor.replace(old, new)


def drop_zero_states(editor: Editor) -> None:
    """The kernels start from zeros by default, so the nodes that build them for each batch size can go."""
    for node in editor.each(*RECURRENT, "DynamicQuantizeLSTM"):
        for place, state in enumerate(node.inputs[5:7], 5):
            if state is not None and _is_zeros(state):
                node.replace_input_with(place, None)


def _is_zeros(value: ir.Value) -> bool:
    while (maker := value.producer()) and maker.op_type in ("Expand", "Slice", "Gather", "Unsqueeze"):
        value = source(maker)
    fill = array(value)
    return fill is not None and not fill.any()


def _lstm(editor: Editor, node: ir.Node, inputs: QuantizedWeight, state: QuantizedWeight) -> list[ir.Value]:
    weights = [np.ascontiguousarray(part.values.swapaxes(1, 2)) for part in (inputs, state)]
    qparams = [x for part in (inputs, state) for x in (part.scale, np.zeros(part.scale.shape, np.int8))]
    others = [operand(node, place) for place in range(3, 8)]
    settings = {name: attribute(node, name) for name in ("direction", "hidden_size")}
    lstm = "com.microsoft.DynamicQuantizeLSTM"
    return list(editor.node(lstm, source(node), *weights, *others, *qparams, outputs=3, **settings).outputs)


def _scans(editor: Editor, node: ir.Node, inputs: QuantizedWeight, state: QuantizedWeight) -> list[ir.Value]:
    op, biases, lengths = editor.op, array(source(node, 3)), operand(node, 4)
    assert biases is not None
    live = []
    if lengths is not None:
        steps = op("Cast", op("Squeeze", op("Shape", source(node), end=1), [0]), to=ir.DataType.INT32)
        positions = op("Unsqueeze", op("Range", np.int32(0), steps, np.int32(1)), [1, 2])
        live = [op("Less", positions, op("Unsqueeze", lengths, [1]))]
    outputs, finals = [], []
    for side, both in enumerate(biases):
        reverse = int(side == 1 or attribute(node, "direction") == "reverse")
        input_bias, state_bias = np.split(both, 2)
        from_x = _product(editor, inputs, side, input_bias)(source(node), slice(None))
        body = _step(editor, node, _product(editor, state, side, state_bias), masked=bool(live))
        h, y = editor.node(
            "Scan",
            op("Gather", source(node, 5), np.int64(side)),
            from_x,
            *live,
            outputs=2,
            body=body,
            num_scan_inputs=1 + len(live),
            scan_input_directions=[reverse] * (1 + len(live)),
            scan_output_directions=[reverse],
        ).outputs
        outputs.append(op("Unsqueeze", op("Where", *live, y, np.float32(0)) if live else y, [1]))
        finals.append(op("Unsqueeze", h, [0]))
    return [op("Concat", *outputs, axis=1), op("Concat", *finals, axis=0)]


Product = Callable[[ir.Value, slice], ir.Value]  # of a value with some of a weight's rows


def _product(editor: Editor, weight: QuantizedWeight, side: int, bias: np.ndarray) -> Product:
    def product(x: ir.Value, rows: slice) -> ir.Value:
        matrix = np.ascontiguousarray(weight.values[side, rows].T)
        return editor.op(
            "com.microsoft.DynamicQuantizeMatMul", x, matrix, weight.scale[side, rows], None, bias[rows]
        )

    return product


def _step(editor: Editor, node: ir.Node, product: Product, masked: bool) -> ir.Graph:
    """(h, the input's share of the gates[, whether each row is still live]) -> (h', h')"""
    kinds = [ir.DataType.FLOAT] * 2 + [ir.DataType.BOOL] * masked
    h, from_x, *live = inputs = [ir.val(editor.fresh("t"), kind, [None, None]) for kind in kinds]
    end = ir.node("Identity", [h], outputs=[ir.val(editor.fresh("t"), ir.DataType.FLOAT, [None, None])])
    end.name = f"{node.name}.step"
    body = ir.Graph(inputs, [], nodes=[end], name=editor.fresh("step"))
    editor.anchor = end
    if node.op_type == "GRU":
        new = _gru(editor, node, product, h, from_x)
    else:
        new = editor.op(attribute(node, "activations")[0], editor.op("Add", from_x, product(h, slice(None))))
    new = editor.op("Where", *live, new, h) if masked else new
    new.type, new.shape = h.type, h.shape
    end.replace_input_with(0, new)
    body.outputs.extend([new, end.outputs[0]])
    editor.anchor = node
    return body


def _gru(editor: Editor, node: ir.Node, product: Product, h: ir.Value, from_x: ir.Value) -> ir.Value:
    op, size = editor.op, attribute(node, "hidden_size")

    def split(x: ir.Value, first: int) -> Any:
        return editor.node("Split", x, [first, size], axis=1, outputs=2).outputs

    x_gates, x_new = split(from_x, 2 * size)
    resets_last = attribute(node, "linear_before_reset", 0)
    h_gates, h_new = (
        split(product(h, slice(None)), 2 * size) if resets_last else (product(h, slice(2 * size)), None)
    )
    update, reset = split(op("Sigmoid", op("Add", x_gates, h_gates)), size)
    h_new = op("Mul", reset, h_new) if resets_last else product(op("Mul", reset, h), slice(2 * size, None))
    new = op("Tanh", op("Add", x_new, h_new))
    return op("Add", new, op("Mul", update, op("Sub", h, new)))
