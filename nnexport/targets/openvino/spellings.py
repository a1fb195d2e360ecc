"""Operations that OpenVINO 2026.5 reads otherwise than ONNX defines them: respelled, or else refused."""

import itertools

import numpy as np
import onnx_ir as ir

from nnexport.errors import InputError
from nnexport.export.editing import RECURRENT, Editor, attribute, operand, source
from nnexport.export.exporter import Exported


def respelled(exported: Exported) -> Exported:
    result = exported.copy()
    editor = Editor(result.model)
    for node in editor.each(*RECURRENT):
        if operand(node, 4) is not None:
            raise _refusal(result, node, "it ignores the lengths of a packed sequence")
    for node in editor.each("MaxPool", "AveragePool"):
        if attribute(node, "ceil_mode", 0):
            _without_ceil_mode(editor, node, result)
    for node in editor.each("Mod"):
        if node.outputs[0].dtype == ir.DataType.FLOAT:
            _exact_fmod(editor, node)
    return result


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
