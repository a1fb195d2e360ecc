"""Keep ONNX Runtime from moving the borders between int8 and float when it loads the file.

    DequantizeLinear -> Conv -> QuantizeLinear   becomes   DequantizeLinear -> Sum -> Conv -> QuantizeLinear
    MaxPool -> QuantizeLinear                    becomes   MaxPool -> Sum -> QuantizeLinear

It would round the weight of that float layer by itself, with one scale and in pairs that saturate without
VNNI. And it would pool integers in a layout that takes several times as long. A `Sum` of one value is a plain
copy, through which it does not look.
"""

import onnx_ir as ir

from nnexport.export.editing import WEIGHTED, Editor, source

# ONNX Runtime moves a conversion across these.
_TRANSPARENT = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Identity")


def seal_borders(editor: Editor) -> None:
    for node in list(editor.model.graph):
        if node.op_type == "QuantizeLinear" and _comes_from_pool(source(node)):
            _copy_input(editor, node, 0)
        elif node.op_type == "DequantizeLinear":
            for reader, index in list(node.outputs[0].uses()):
                if reader.graph is node.graph and _leads_to_weight(reader):
                    _copy_input(editor, reader, index)


def _copy_input(editor: Editor, node: ir.Node, index: int) -> None:
    editor.anchor, value = node, source(node, index)
    copy = editor.op("Sum", value)
    copy.type, copy.shape = value.type, value.shape
    node.replace_input_with(index, copy)


def _comes_from_pool(value: ir.Value) -> bool:
    maker = value.producer()
    if maker is None or maker.op_type not in _TRANSPARENT:
        return False
    return maker.op_type == "MaxPool" or _comes_from_pool(source(maker))


def _leads_to_weight(node: ir.Node) -> bool:
    """Whether it is a layer that is still in float, or passes its input on to one."""
    if node.op_type in _TRANSPARENT:
        return any(map(_leads_to_weight, node.outputs[0].consumers()))
    return node.op_type in WEIGHTED
