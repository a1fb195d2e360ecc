"""Sums that stay accurate over millions of values.

ONNX Runtime adds one float32 after another, so the error grows with their number: to 2% at four million.
torch adds in blocks, and keeps a running total in float64.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import NORMS, Editor, attribute, operand, source, worked_axes

_BLOCK = 256  # so many values are added in float32 at a time
# From these counts on, a sum is taken in blocks. That slows a norm down, and a reduction hardly at all.
_LONG_SUM, _LONG_NORM = 1 << 14, 1 << 20
_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_IN_A_BLOCK = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "GlobalAveragePool", "ReduceLogSumExp"), "ReduceSum"),
    **dict.fromkeys(("ReduceSumSquare", "ReduceL2"), "ReduceSumSquare"),
    "ReduceL1": "ReduceL1",
}


def accurate_sums(model: ir.Model, *, dynamic_norms: bool = True) -> None:
    """ReduceSum(x)   becomes   If(the axes are long, the sum in blocks, ReduceSum(x))

    It edits a lowered model, so that whatever looks for a plain reduction has already found it.
    """
    editor = Editor(model)
    for node in editor.each("Einsum", domain=""):
        _sum_lone_axes_first(editor, node)
    for node in editor.each(*_IN_A_BLOCK, *NORMS, "CumSum", domain=""):
        x = source(node)
        if x.dtype != _FLOAT or x.shape is None or not (axes := worked_axes(node)):
            continue
        sizes = [size for axis in axes if isinstance(size := x.shape[axis], int)]
        count = math.prod(sizes) if len(sizes) == len(axes) else None
        if node.op_type == "CumSum":
            if count is None or count > _BLOCK:
                total = editor.op(
                    "CumSum", editor.op("Cast", x, to=_DOUBLE), node.inputs[1], **node.attributes
                )
                editor.replace(node.outputs[0], editor.op("Cast", total, to=_FLOAT))
            continue
        long, rewrite = (_LONG_NORM, _normalized) if node.op_type in NORMS else (_LONG_SUM, _reduced)
        in_blocks = partial(rewrite, editor, node, axes)
        if count is None and (dynamic_norms or node.op_type not in NORMS):
            is_short = editor.op("Less", _count(editor, x, axes), [long])
            plain = partial(editor.op, node.op_type, *node.inputs, **node.attributes)
            branches = {"then_branch": _branch(editor, node, plain)}
            branches["else_branch"] = _branch(editor, node, in_blocks)
            editor.replace(node.outputs[0], editor.op("If", is_short, **branches))
        elif count is not None and count >= long:
            editor.replace(node.outputs[0], in_blocks())
    editor.finish()


def _sum_lone_axes_first(editor: Editor, node: ir.Node) -> None:
    """The `n` of `bnc->bc` is a plain sum, which Einsum would take by itself."""
    equation = attribute(node, "equation").replace(" ", "")
    operands, arrow, _ = equation.partition("->")
    for index, labels in enumerate(operands.split(",") if arrow else ()):
        x, (front, _, back) = source(node, index), labels.partition("...")
        places = (*enumerate(front), *enumerate(back, -len(back)))
        if x.dtype == _FLOAT and (axes := [axis for axis, label in places if equation.count(label) == 1]):
            node.replace_input_with(index, editor.op("ReduceSum", x, axes))
            source(node, index).type = x.type


def _branch(editor: Editor, node: ir.Node, compute: Callable[[], ir.Value]) -> ir.Graph:
    """The nodes that `compute` adds, as a graph whose result can stand for that of `node`."""
    editor.anchor = end = ir.node("Identity", [], name=node.name, metadata_props=dict(node.metadata_props))
    body = ir.Graph([], [], nodes=[end], name=editor.fresh("sum"))
    y = compute()
    y.type, y.shape = node.outputs[0].type, node.outputs[0].shape
    body.outputs.append(y)
    body.remove(end)
    editor.anchor = node
    return body


def _count(editor: Editor, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    if axes[-1] - axes[0] < len(axes):
        sizes = editor.op("Shape", x, start=axes[0], end=axes[-1] + 1)
    else:
        sizes = editor.op("Gather", editor.op("Shape", x), axes)
    return editor.op("ReduceProd", sizes, [0]) if axes[1:] else sizes


def _total(editor: Editor, kind: str, x: ir.Value, axes: Sequence[int], *, mean: bool = False) -> ir.Value:
    """Reduce blocks by the operation `kind`, and add their results in float64. The axes stay, with size 1.

    The blocks cut the last axes that lie side by side. Their size divides those axes, which spares a copy.
    """
    op, last = editor.op, axes[-1]
    first = min(axis for n, axis in enumerate(axes) if last - axis == len(axes) - 1 - n)
    length, sizes = _count(editor, x, range(first, last + 1)), np.arange(1, _BLOCK + 1)
    block = op("ReduceMax", op("Where", op("Equal", op("Mod", length, sizes), [0]), sizes, [1]), [0])
    before, after = op("Shape", x, end=first), op("Shape", x, start=last + 1)
    shape = op("Concat", before, op("Div", length, block), block, after, axis=0)
    parts = op(kind, op("Reshape", x, shape, allowzero=1), [first + 1], keepdims=0)
    total = op("ReduceSum", op("Cast", parts, to=_DOUBLE), [axis for axis in axes if axis <= first])
    if mean:
        total = op("Div", total, op("Cast", _count(editor, x, axes), to=_DOUBLE))
    total = op("Cast", total, to=_FLOAT)
    return op("Unsqueeze", total, list(range(first + 1, last + 1))) if first < last else total


def _reduced(editor: Editor, node: ir.Node, axes: list[int]) -> ir.Value:
    op, x, kind = editor.op, source(node), _IN_A_BLOCK[node.op_type]
    if node.op_type == "ReduceLogSumExp":
        limits = np.finfo(np.float32)  # infinity less itself would be NaN
        peak = op("Clip", op("ReduceMax", x, axes), limits.min, limits.max)
        y = op("Add", op("Log", _total(editor, kind, op("Exp", op("Sub", x, peak)), axes)), peak)
    else:
        y = _total(editor, kind, x, axes, mean=node.op_type in ("ReduceMean", "GlobalAveragePool"))
        y = op("Sqrt", y) if node.op_type == "ReduceL2" else y
    return y if attribute(node, "keepdims", 1) else op("Squeeze", y, axes)


def _normalized(editor: Editor, node: ir.Node, axes: list[int]) -> ir.Value:
    op, x, scale, bias = editor.op, source(node), source(node, 1), operand(node, 2)
    if node.op_type == "InstanceNormalization":
        scale, bias = (op("Reshape", each, [-1, *[1] * len(axes)]) for each in (scale, bias))
    centred = op("Sub", x, _total(editor, "ReduceSum", x, axes, mean=True))
    variance = _total(editor, "ReduceSumSquare", centred, axes, mean=True)
    spread = op("Sqrt", op("Add", variance, np.float32(attribute(node, "epsilon", 1e-5))))
    y = op("Mul", centred, op("Div", scale, spread))
    return y if bias is None else op("Add", y, bias)
