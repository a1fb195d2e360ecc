"""Operations that OpenVINO 2026.5 reads otherwise than ONNX defines them: respelled, or else refused."""

import itertools

import numpy as np
import onnx_ir as ir

from nnexport.errors import InputError
from nnexport.export.editing import MOVING, RECURRENT, Editor, array, attribute, operand, rank, source
from nnexport.export.exporter import Exported
from nnexport.export.ordering import STABLE_SORT


def respelled(exported: Exported) -> Exported:
    result = exported.copy()
    editor = Editor(result.model)
    for node in editor.each(*RECURRENT):
        if operand(node, 4) is not None:
            raise _refusal(result, node, "it ignores the lengths of a packed sequence")
    for node in editor.each("MaxPool", "AveragePool"):
        if attribute(node, "ceil_mode", 0):
            _without_ceil_mode(editor, node, result)
    for node in editor.each("TopK"):
        if STABLE_SORT in node.metadata_props:
            raise _refusal(result, node, "it does not keep the order of equal values")
    for node in editor.each("DFT"):
        _plain_transform(editor, node, result)
    for node in editor.each("Mod"):
        if node.outputs[0].dtype == ir.DataType.FLOAT:
            _exact_fmod(editor, node)
    for node in editor.each("GridSample"):
        if rank(source(node)) not in (4, None):
            raise _refusal(result, node, "it samples only pictures, not volumes")
    for node in editor.each("Reciprocal"):
        _keep_sign_of_zero(editor, source(node))
    return result


def _keep_sign_of_zero(editor: Editor, y: ir.Value) -> None:
    """OpenVINO takes `-x` and `c * x` for `c * x + 0`, which is never -0, unless `c` is no constant.

    `signbit`, `copysign` and `atan2` read that sign from a reciprocal.
    """
    pending, seen = [y], set()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or node.op_type not in (*MOVING, "Gather", "Neg", "Mul", "Div"):
            continue
        seen.add(node)
        varying = [x for x in node.inputs if x and x.dtype == ir.DataType.FLOAT and array(x) is None]
        pending += varying
        if len(varying) != 1 or node.op_type not in ("Neg", "Mul", "Div"):
            continue
        if node.op_type == "Neg":
            node.op_type = "Mul"
            node.resize_inputs(2)
            node.replace_input_with(1, editor.constant(np.float32(-1)))
        editor.anchor, (x,) = node, varying
        for index, factor in enumerate(node.inputs):
            if (values := array(factor)) is not None and values.size == 1:
                node.replace_input_with(index, editor.op("Where", editor.op("IsNaN", x), x, factor))


def _plain_transform(editor: Editor, node: ir.Node, exported: Exported) -> None:
    """OpenVINO transforms axis 1, whichever is named, and reads only a whole complex signal rightly."""
    op, x, axis, count = editor.op, source(node), array(operand(node, 2)), rank(source(node))
    if axis is None or count is None or (attribute(node, "inverse") and attribute(node, "onesided")):
        raise _refusal(exported, node, "it misreads this form of the transform")
    order = list(range(count))
    order[1], order[int(axis)] = order[int(axis)], order[1]
    x = op("Transpose", x, perm=order)
    x = op("Concat", x, op("Sub", x, x), axis=-1) if source(node).shape[-1] == 1 else x  # type: ignore[index]
    y = op("DFT", x, None, np.int64(1), inverse=attribute(node, "inverse", 0))
    if attribute(node, "onesided"):
        y = op("Slice", y, [0], op("Add", op("Div", op("Shape", x, start=1, end=2), [2]), [1]), [1])
    editor.replace(node.outputs[0], op("Transpose", y, perm=order))
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _exact_fmod(editor: Editor, node: ir.Node) -> None:
    """OpenVINO rounds the product in `a - trunc(a / b) * b`. Products of halves, 12 bits each, are exact."""
    op, a, zero = editor.op, source(node), np.float32(0)

    def halves(x: ir.Value) -> tuple[ir.Value, ir.Value]:
        scaled = op("Mul", x, np.float32(2**12 + 1))
        high = op("Sub", scaled, op("Sub", scaled, x))
        return high, op("Sub", x, high)

    b, rest = op("Abs", source(node, 1)), op("Abs", a)
    parts = halves(b)
    for _ in range(2):  # a quotient beyond 2^23 is not the nearest integer yet
        for x, y in itertools.product(halves(op("Round", op("Div", rest, b))), parts):
            rest = op("Sub", rest, op("Mul", x, y))
    rest = op("Where", op("Less", rest, zero), op("Add", rest, b), rest)
    editor.replace(node.outputs[0], op("Mul", rest, op("Sign", a)))
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _without_ceil_mode(editor: Editor, node: ir.Node, exported: Exported) -> None:
    """Further padding at the end gives the same windows. A window never begins in that padding."""
    kernel = np.array(attribute(node, "kernel_shape"))
    strides, dilations = (np.array(attribute(node, name, 1)) for name in ("strides", "dilations"))
    before, after = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
    end = np.minimum(after + strides - 1, (kernel - 1) * dilations)
    if attribute(node, "count_include_pad", 0) and (before + after).any():  # but not the further padding
        axes = list(range(-len(kernel), 0))
        node.replace_input_with(0, editor.op("Pad", source(node), [*before, *after], None, axes))
        before, end = 0 * before, end - after
    if (end >= kernel).any():  # which ONNX Runtime does not take
        raise _refusal(exported, node, "it misreads ceil_mode in a dilated pool")
    node.attributes["pads"] = ir.AttrInt64s("pads", np.concatenate([before, end]).tolist())
    for name in ("ceil_mode", "count_include_pad"):
        node.attributes.pop(name, None)


def _refusal(exported: Exported, node: ir.Node, cause: str) -> InputError:
    layer = next((f" in {call.name}" for call in exported.owners_of(node) if call.name), "")
    return InputError(f"OpenVINO cannot run the {node.op_type}{layer}: {cause}. Use --target cpu.")
