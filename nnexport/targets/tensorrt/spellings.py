"""Rewrite what TensorRT refuses, misreads or cannot fuse into standard operations with the same result."""

import numpy as np
import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import DOMAIN, RECURRENT, Editor, array, attribute, operand, rank, source
from nnexport.export.exporter import Exported

_FLOAT, _BYTE = ir.DataType.FLOAT, ir.DataType.UINT8
_END = np.iinfo(np.int32).max
_MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand", "Flatten")


def respelled(exported: Exported) -> Exported:
    """A copy. A value that a layer returns keeps its name and its contents."""
    exported = exported.copy()
    editor = Editor(exported.model)
    rewrites = {
        "Cast": _cast_bytes_first,
        "MaxPool": _pool_by_slices,
        "Resize": _resize_by_products,
        "ScatterND": _scatter_elements,
        "TopK": _sort,
    }
    for node in editor.each(*rewrites, domain=""):
        rewrites[node.op_type](editor, node)
    for node in editor.each("Attention", domain=DOMAIN):
        _scale_first_input(editor, node, "Mul", standard.attention_scale(editor, node))
        node.attributes["scale"] = ir.AttrFloat32("scale", 1.0)
    for node in editor.each("Mul", "Div", domain=""):
        if node.outputs[0].uses() and source(node).name not in exported.taps:
            _scale_before_the_product(editor, node)
    _name_grid_modes(editor)
    editor.finish()
    return exported


def with_recurrences_apart(model: ir.Model) -> ir.Model:
    """Transpose -> GRU   becomes   Transpose -> Add 0 -> GRU, as the last edit.

    Beside int8 layers, TensorRT-RTX 1.7 fuses the two and then fails with "Mismatched number of elements".
    """
    editor = Editor(model.clone())
    for node in editor.each(*RECURRENT, "Scan", domain=""):
        for index, x in enumerate(node.inputs):
            if (
                x is not None
                and x.dtype == _FLOAT
                and (maker := x.producer())
                and maker.op_type == "Transpose"
            ):
                node.replace_input_with(index, editor.op("Add", x, np.float32(0)))
    editor.finish()
    return editor.model


def _scale_first_input(editor: Editor, node: ir.Node, op_type: str, factor: object) -> None:
    query = source(node)
    scaled = editor.op(op_type, query, factor)
    scaled.type, scaled.shape = query.type, query.shape
    node.replace_input_with(0, scaled)


def _scale_before_the_product(editor: Editor, node: ir.Node) -> None:
    """softmax(q @ k * c + mask)   becomes   softmax((q * c) @ k + mask)

    TensorRT fuses attention only in this order, and the scaled scores overflow fp16 later.
    """
    scores, factor, result = source(node), array(node.inputs[1]), node.outputs[0]
    product = scores.producer()
    if product is None or product.op_type != "MatMul" or product.graph is not node.graph:
        return
    if factor is None or factor.ndim or factor.dtype != np.float32:
        return
    if len(scores.uses()) > 1 or scores.is_graph_output():
        return
    reader = result.consumers()[0]
    while reader.op_type in ("Add", "Where", "Cast") and reader.outputs[0].uses():
        reader = reader.outputs[0].consumers()[0]
    if reader.op_type == "Softmax":
        editor.anchor = product
        _scale_first_input(editor, product, node.op_type, node.inputs[1])
        editor.replace(result, scores)


def _name_grid_modes(editor: Editor) -> None:
    """Opset 20 renamed `bilinear` and `bicubic`, and most parsers take the new names for `nearest`.

    Linear is the default, and so needs no name. Cubic has its old name only in opset 19.
    """
    grids = list(editor.each("GridSample", domain=""))
    for node in grids:
        if attribute(node, "mode") == "linear":
            del node.attributes["mode"]
    cubic = [node for node in grids if attribute(node, "mode") == "cubic"]
    reductions = editor.each("ReduceMax", "ReduceMin")  # they take booleans since opset 20
    if not cubic or any(source(node).dtype == ir.DataType.BOOL for node in reductions):
        return
    for node in cubic:
        node.attributes["mode"] = ir.AttrString("mode", "bicubic")
    for node in editor.each("Gelu", domain=""):
        editor.replace(node.outputs[0], _gelu(editor, node))
    editor.model.opset_imports[""] = 19


def _gelu(editor: Editor, node: ir.Node) -> ir.Value:
    op, x, real = editor.op, source(node), np.float32
    if attribute(node, "approximate") == "tanh":
        inner = op("Add", x, op("Mul", op("Mul", x, op("Mul", x, x)), real(0.044715)))
        step = op("Tanh", op("Mul", inner, real((2 / np.pi) ** 0.5)))
    else:
        step = op("Erf", op("Div", x, real(2**0.5)))
    return op("Mul", op("Mul", x, op("Add", step, real(1))), real(0.5))


def _cast_bytes_first(editor: Editor, node: ir.Node) -> None:
    """uint8 image -> Transpose -> Cast   becomes   Cast -> Transpose, since TensorRT can only cast bytes."""
    moves, x = [], source(node)
    while x.dtype == _BYTE and (move := x.producer()) is not None and move.op_type in _MOVES:
        moves.append(move)
        x = source(move)
    if moves and x.is_graph_input():
        y = editor.op("Cast", x, **node.attributes)
        for move in reversed(moves):
            y = editor.op(move.op_type, y, *move.inputs[1:], **move.attributes)
        editor.replace(node.outputs[0], y)


def _sort(_editor: Editor, node: ir.Node) -> None:
    """Unsorted means in any order."""
    node.attributes["sorted"] = ir.AttrInt64("sorted", 1)


def _pool_by_slices(editor: Editor, node: ir.Node) -> None:
    """With dilation or indices: along each axis, the greatest of one strided slice for each tap.

    Indices go through the same slices. The last axis comes first, so that the first of equal values wins.
    """
    op, x, kernel = editor.op, source(node), attribute(node, "kernel_shape")
    axes = len(kernel)
    dilations, strides = (attribute(node, name, [1] * axes) for name in ("dilations", "strides"))
    indexed = len(node.outputs) > 1 and bool(node.outputs[1].uses() or node.outputs[1].is_graph_output())
    if x.dtype != _FLOAT or (not indexed and set(dilations) == {1}):
        return
    pads = list(attribute(node, "pads", [0] * 2 * axes))
    for n in range(axes if attribute(node, "ceil_mode") else 0):  # no window may start in the padding
        pads[axes + n] = min(pads[axes + n] + strides[n] - 1, dilations[n] * (kernel[n] - 1))
    widths = [0, 0, *pads[:axes], 0, 0, *pads[axes:]]
    best = [op("Pad", x, widths, np.float32(-np.inf)) if any(pads) else x]
    if indexed:
        places = op("Reshape", op("Range", np.int64(0), op("Size", x), np.int64(1)), op("Shape", x))
        best.append(op("Pad", places, widths) if any(pads) else places)
    for n in reversed(range(axes)):
        offsets = range(0, kernel[n] * dilations[n], dilations[n])
        best, *taps = [
            [op("Slice", y, [start], [start - offsets[-1] or _END], [n + 2], [strides[n]]) for y in best]
            for start in offsets
        ]
        for tap in taps:
            places_now = [op("Where", op("Greater", tap[0], best[0]), tap[1], best[1])] if indexed else []
            best = [op("Max", best[0], tap[0]), *places_now]
    for old, new in zip(node.outputs, best, strict=False):
        editor.replace(old, new)


def _resize_by_products(editor: Editor, node: ir.Node) -> None:
    """With antialiasing, a resized image is   rows @ image @ columns.T"""
    x, sizes, mode = source(node), operand(node, 3), attribute(node, "mode")
    if not attribute(node, "antialias") or sizes is None or rank(x) != 4 or x.dtype != _FLOAT:
        return
    if attribute(node, "coordinate_transformation_mode") != "half_pixel" or "axes" in node.attributes:
        return
    if mode == "nearest" or not attribute(node, "exclude_outside"):
        return
    op, cubic = editor.op, attribute(node, "cubic_coeff_a") if mode == "cubic" else None
    rows, columns = (
        _filter(editor, op("Gather", op("Shape", x), np.int64(n)), op("Gather", sizes, np.int64(n)), cubic)
        for n in (2, 3)
    )
    editor.replace(
        node.outputs[0], op("MatMul", rows, op("MatMul", x, op("Transpose", columns, perm=[1, 0])))
    )


def _filter(editor: Editor, old: ir.Value, new: ir.Value, cubic: float | None) -> ir.Value:
    """The share of each old pixel in each new one: a triangle, or Keys' kernel with that coefficient."""
    op, real = editor.op, np.float32

    def centres(count: ir.Value) -> ir.Value:
        return op("Add", op("Cast", op("Range", np.int64(0), count, np.int64(1)), to=_FLOAT), real(0.5))

    step = op("Div", op("Cast", old, to=_FLOAT), op("Cast", new, to=_FLOAT))
    apart = op("Sub", centres(old), op("Unsqueeze", op("Mul", centres(new), step), [1]))
    t = op("Div", op("Abs", apart), op("Max", step, real(1)))
    inside = op("Sub", real(1), t)
    if cubic is None:
        weights = op("Relu", inside)
    else:  # (1 - t)(1 + t - (a + 2) t^2) up to 1, then -a (1 - t)(2 - t)^2 up to 2
        near = op("Sub", op("Add", t, real(1)), op("Mul", op("Mul", t, t), real(cubic + 2)))
        rest = op("Relu", op("Sub", real(2), t))
        far = op("Mul", op("Mul", rest, rest), real(-cubic))
        weights = op("Mul", inside, op("Where", op("Less", t, real(1)), near, far))
    return op("Div", weights, op("ReduceSum", weights, [1]))


def _scatter_elements(editor: Editor, node: ir.Node) -> None:
    """A reduction into whole rows, as in `index_add`. TensorRT has one for `ScatterElements` alone."""
    data, indices, updates = (source(node, n) for n in range(3))
    if attribute(node, "reduction", "none") == "none" or indices.shape is None or data.shape is None:
        return
    if len(indices.shape) != 2 or indices.shape[1] != 1:
        return
    op = editor.op
    rows = op("Reshape", indices, [-1, *[1] * (len(data.shape) - 1)])
    rows = op("Where", op("Less", rows, np.int64(0)), op("Add", rows, op("Shape", data, end=1)), rows)
    spread = op("Expand", rows, op("Shape", updates))
    editor.replace(node.outputs[0], op("ScatterElements", data, spread, updates, axis=0, **node.attributes))
