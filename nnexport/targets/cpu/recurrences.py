"""Recurrent layers on ONNX Runtime's integer kernels.

Its own kernel for an int8 LSTM finds one range for a whole call, so a row's result would depend on the other
rows and on its padding. A recurrence therefore becomes a Scan over products that scale each row by itself.
The quantizer times that against the float node.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import RECURRENT, Editor, array, attribute, operand, source
from nnexport.precision.forms import QuantizedWeight
from nnexport.precision.plan import Plan
from nnexport.targets.cpu import linears


def lower_recurrences(editor: Editor, plan: Plan) -> None:
    for node in editor.each(*RECURRENT):
        if (weight := plan.weights.get(str(source(node, 1).name))) is None:
            continue
        assert weight.state is not None
        if not weight.form.integer:
            for place, part in ((1, weight), (2, weight.state)):
                node.replace_input_with(place, part.expanded(editor))
            continue
        results = _scans(editor, node, weight, weight.state)
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                editor.replace(old, new)


def drop_zero_states(editor: Editor) -> None:
    """The kernels start from zeros by default, so the nodes that build them for each batch size can go."""
    for node in editor.each(*RECURRENT):
        for place, state in enumerate(node.inputs[5:7], 5):
            if state is not None and _is_zeros(state):
                node.replace_input_with(place, None)


def _is_zeros(value: ir.Value) -> bool:
    while (maker := value.producer()) and maker.op_type in ("Expand", "Slice", "Gather", "Unsqueeze"):
        value = source(maker)
    fill = array(value)
    return fill is not None and not fill.any()


def _scans(editor: Editor, node: ir.Node, inputs: QuantizedWeight, state: QuantizedWeight) -> list[ir.Value]:
    op, biases, lengths = editor.op, array(source(node, 3)), operand(node, 4)
    assert biases is not None
    live = []
    if lengths is not None:
        steps = op("Cast", op("Squeeze", op("Shape", source(node), end=1), [0]), to=ir.DataType.INT32)
        positions = op("Unsqueeze", op("Range", np.int32(0), steps, np.int32(1)), [1, 2])
        live = [op("Less", positions, op("Unsqueeze", lengths, [1]))]
    outputs, finals, states = [], [], [source(node, 5 + n) for n in range(1 + (node.op_type == "LSTM"))]
    for side, both in enumerate(biases):
        reverse = int(side == 1 or attribute(node, "direction") == "reverse")
        input_bias, state_bias = np.split(both, 2)
        from_x = _product(editor, inputs, side, input_bias)(source(node), slice(None))
        body = _step(editor, node, _product(editor, state, side, state_bias), len(states), masked=bool(live))
        *ends, y = editor.node(
            "Scan",
            *(op("Gather", start, np.int64(side)) for start in states),
            from_x,
            *live,
            outputs=len(states) + 1,
            body=body,
            num_scan_inputs=1 + len(live),
            scan_input_directions=[reverse] * (1 + len(live)),
            scan_output_directions=[reverse],
        ).outputs
        outputs.append(op("Unsqueeze", op("Where", *live, y, np.float32(0)) if live else y, [1]))
        finals.append([op("Unsqueeze", end, [0]) for end in ends])
    return [op("Concat", *outputs, axis=1), *(op("Concat", *x, axis=0) for x in zip(*finals, strict=True))]


Product = Callable[[ir.Value, slice], ir.Value]  # of a value with some of a weight's rows


def _product(editor: Editor, weight: QuantizedWeight, side: int, bias: np.ndarray) -> Product:
    def product(x: ir.Value, rows: slice) -> ir.Value:
        part = replace(weight, values=weight.values[side, rows], scale=weight.scale[side, rows])
        x = x if weight.smoothing is None else editor.op("Mul", x, 1 / weight.smoothing)
        return linears.product(editor, x, part, bias[rows])

    return product


def _step(editor: Editor, node: ir.Node, product: Product, states: int, masked: bool) -> ir.Graph:
    """(h[, c], the input's share of the gates[, whether each row is still live]) -> (h'[, c'], h')"""
    kinds = [ir.DataType.FLOAT] * (states + 1) + [ir.DataType.BOOL] * masked
    inputs = [ir.val(editor.fresh("t"), kind, [None, None]) for kind in kinds]
    old, (from_x, *live) = inputs[:states], inputs[states:]
    end = ir.node("Identity", old[:1], outputs=[ir.val(editor.fresh("t"), ir.DataType.FLOAT, [None, None])])
    end.name = f"{node.name}.step"
    body = ir.Graph(inputs, [], nodes=[end], name=editor.fresh("step"))
    editor.anchor = end
    if node.op_type == "GRU":
        new = [_gru(editor, node, product, old[0], from_x)]
    else:
        gates = editor.op("Add", from_x, product(old[0], slice(None)))
        new = (
            _lstm(editor, node, gates, old[1])
            if old[1:]
            else [editor.op(attribute(node, "activations")[0], gates)]
        )
    for before, after in zip(old, new, strict=True):
        body.outputs.append(editor.op("Where", *live, after, before) if masked else after)
        body.outputs[-1].type, body.outputs[-1].shape = before.type, before.shape
    end.replace_input_with(0, body.outputs[0])
    body.outputs.append(end.outputs[0])
    editor.anchor = node
    return body


def _lstm(editor: Editor, node: ir.Node, gates: ir.Value, c: ir.Value) -> list[ir.Value]:
    op, size = editor.op, attribute(node, "hidden_size")
    three, candidate = editor.node("Split", gates, [3 * size, size], axis=1, outputs=2).outputs
    enter, leave, keep = editor.node("Split", op("Sigmoid", three), [size] * 3, axis=1, outputs=3).outputs
    c = op("Add", op("Mul", keep, c), op("Mul", enter, op("Tanh", candidate)))
    return [op("Mul", leave, op("Tanh", c)), c]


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
