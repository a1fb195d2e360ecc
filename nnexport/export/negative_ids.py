"""Make the file fail on a negative id wherever torch does. ONNX would count it from the table's end."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20

from nnexport.export.editing import MOVING, Editor, attribute, is_lookup, source
from nnexport.runtimes.refusals import NEGATIVE_ID

aten = torch.ops.aten

_STRICT = {  # unlike `x[ids]`
    *(aten.embedding, aten.one_hot, aten.index_select, aten.gather),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.index_copy),
}
_LOOKUPS = ("Gather", "GatherElements", "ScatterElements", "ScatterND")
_COUNTS = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero")
_PICKING = {*MOVING, "Tile", "Gather", "GatherElements", "GatherND"} - {"Concat", "Pad"}
_KEEPING_SIGN = {"Cast", "Concat", "Add", "Mul", "Div", "Where", "CumSum", "ReduceSum", "Range"}
_KEEPING_ALL = ("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Identity")


def refuse_negative_ids(model: ir.Model) -> None:
    """Gather(table, ids)   becomes   Gather(table, Where(ids < 0, -2^31, ids))

    unless the ids cannot be negative, or are positions that only sizes decide, outside an embedding.
    """
    editor = Editor(model)
    unsigned, of_values = set[ir.Value](), set[ir.Value](model.graph.inputs)
    scans: dict[ir.Value, tuple[ir.Node, int]] = {}  # one step of a sequence -> where the whole is read

    def is_unsigned(x: ir.Value) -> bool:
        if x in unsigned or x.dtype in (ir.DataType.BOOL, ir.DataType.UINT8):
            return True
        constant = ir.convenience.get_const_tensor(x) if x.dtype and x.dtype.is_integer() else None
        return constant is not None and bool((constant.numpy() >= 0).all())

    for node in editor.each():
        kind, inputs = node.op_type, [x for x in node.inputs if x is not None]
        if kind == "Scan":
            steps = node.attributes["body"].as_graph().inputs
            of_values.update(steps)
            scanned = range(len(steps) - attribute(node, "num_scan_inputs"), len(steps))
            scans.update((steps[n], (node, n)) for n in scanned)
        if kind not in ("Shape", "Size") and of_values.intersection(inputs):
            of_values.update(node.outputs)
        signs = inputs[:1] if kind in _PICKING else inputs if kind in _KEEPING_SIGN else []
        if kind in (*_COUNTS, "TopK") or (signs and all(map(is_unsigned, signs))):
            unsigned.update(node.outputs[kind == "TopK" :])
        if kind not in _LOOKUPS or not _is_strict(node) or is_unsigned(ids := source(node, 1)):
            continue
        if ids in of_values or is_lookup(node):
            # A loop's ids are checked before it, where OpenVINO's and TensorRT's sessions can see them.
            _refuse(editor, *scans.get(_unmoved(ids), (node, 1)))


def one_hot(self: Any, num_classes: Any = -1) -> Any:
    """The translation. A comparison alone would give zeros for an id that is no class; a lookup fails."""
    op: Any = opset20
    if not isinstance(num_classes, int):
        count = op.Squeeze(num_classes)
    elif num_classes < 0:
        count = op.Add(op.ReduceMax(self, keepdims=0), 1)
    else:
        count = op.Constant(value_int=num_classes)
    classes = op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1))
    return op.Cast(op.Equal(op.Unsqueeze(op.Gather(classes, self), [-1]), classes), to=ir.DataType.INT64)


def _is_strict(node: ir.Node) -> bool:
    target = getattr(node.meta.get("node"), "target", None)
    return getattr(target, "overloadpacket", None) in _STRICT


def _unmoved(x: ir.Value) -> ir.Value:
    while (node := x.producer()) and node.op_type in _KEEPING_ALL:
        x = source(node)
    return x


def _refuse(editor: Editor, reader: ir.Node, place: int) -> None:
    editor.anchor, ids = reader, source(reader, place)
    zero, outside = (editor.op("CastLike", np.int64(number), ids) for number in (0, NEGATIVE_ID))
    checked = editor.op("Where", editor.op("Less", ids, zero), outside, ids)
    checked.type, checked.shape = ids.type, ids.shape
    reader.replace_input_with(place, checked)
