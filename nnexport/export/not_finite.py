"""ONNX Runtime's maxima and sorts pass over NaN, where torch's return it. Its Clip makes infinity finite.

That matters where NaN marks a missing value, which is before the first layer. Later nodes keep their speed.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import Editor, attribute, operand, source
from nnexport.export.portable import before_layers

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def keep_missing_values(model: ir.Model) -> None:
    editor, raw = Editor(model), before_layers(model)
    fed = set[ir.Value | None](x for x in model.graph.inputs if x.dtype in _FLOATS)
    for node in editor.each():
        if node in raw and not fed.isdisjoint(node.inputs):
            fed.update(y for y in node.outputs if y.dtype in _FLOATS)
    for node in [x for x in editor.each(*_REWRITES, domain="") if x in raw and not fed.isdisjoint(x.inputs)]:
        editor.anchor = node
        if source(node).dtype in _FLOATS and not _has_no_nan(source(node)):
            for old, new in zip(node.outputs, _REWRITES[node.op_type](editor, node), strict=False):
                editor.replace(old, new)
    editor.finish()


def _has_no_nan(x: ir.Value) -> bool:
    """A condition that was cast, or the result of `where(isnan(y), number, y)`."""
    if (node := x.producer()) is None or node.op_type not in ("Cast", "Where"):
        return False
    test = source(node).producer()
    return (
        source(node).dtype == ir.DataType.BOOL
        if node.op_type == "Cast"
        else bool(test and test.op_type == "IsNaN")
    )


def _number(like: ir.Value, value: Any) -> np.ndarray:
    assert like.dtype is not None
    return np.array(value, like.dtype.numpy())


def _again(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    """The same operation on `x`."""
    x.type, x.shape = source(node).type, source(node).shape
    made = editor.node(node.op_type, x, *node.inputs[1:], outputs=len(node.outputs), **node.attributes)
    for old, new in zip(node.outputs, made.outputs, strict=True):
        new.type, new.shape = old.type, old.shape
    return list(made.outputs)


def _spreading(editor: Editor, node: ir.Node) -> list[ir.Value]:
    """max(x)   becomes   NaN where max(isnan(x)), and else max(x)"""
    op, x, attributes = editor.op, source(node), dict[str, Any](node.attributes)
    if node.op_type == "ScatterElements":
        if attribute(node, "reduction") not in ("max", "min"):
            return []
        attributes["reduction"] = "max"
    flags = [op("Cast", op("IsNaN", y), to=x.dtype) if y and y.dtype == x.dtype else y for y in node.inputs]
    for given, flag in zip(node.inputs, flags, strict=True):  # the targets' own rewrites go by the types
        if given and flag:
            flag.type, flag.shape = given.type, given.shape
    found = editor.node(node.op_type.replace("Min", "Max"), *flags, outputs=len(node.outputs), **attributes)
    is_nan = op("Greater", found.outputs[0], _number(x, 0))
    pairs = zip([_number(x, np.nan), *found.outputs[1:]], _again(editor, node, x), strict=True)
    return [op("Where", is_nan, if_nan, otherwise) for if_nan, otherwise in pairs]


def _ranking(editor: Editor, node: ir.Node) -> list[ir.Value]:
    """NaN ranks beyond infinity: below it for ArgMin, and otherwise above."""
    op, x, sign = editor.op, source(node), -1 if node.op_type == "ArgMin" else 1
    finite = op("Min" if sign > 0 else "Max", x, sign * np.finfo(_number(x, 0).dtype).max)
    *values, indices = _again(editor, node, op("Where", op("IsNaN", x), _number(x, sign * np.inf), finite))
    return [op("GatherElements", x, indices, axis=attribute(node, "axis", -1)) for _ in values] + [indices]


def _sign(editor: Editor, node: ir.Node) -> list[ir.Value]:
    x = source(node)
    return _again(editor, node, editor.op("Where", editor.op("IsNaN", x), _number(x, 0), x))


def _clip(editor: Editor, node: ir.Node) -> list[ir.Value]:
    """A missing limit stands for the largest finite number."""
    low, high = operand(node, 1), operand(node, 2)
    return [editor.op("Max" if low else "Min", source(node), low or high)] if bool(low) != bool(high) else []


_REWRITES = {
    **dict.fromkeys(("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "ScatterElements"), _spreading),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK"), _ranking),
    "Sign": _sign,
    "Clip": _clip,
}
