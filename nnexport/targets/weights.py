"""What every target does alike with an int8 weight: look rows up, expand it, and smooth its input."""

import numpy as np
import onnx_ir as ir

from nnexport.drift.probes import Encoding
from nnexport.export.editing import Editor, array, attribute, operand, rank, source
from nnexport.export.layer_map import Moved
from nnexport.targets.plan import Choice, Plan


def is_lookup(node: ir.Node) -> bool:
    """An embedding: rows gathered from a constant table."""
    if node.op_type != "Gather" or attribute(node, "axis", 0) != 0:
        return False
    return source(node).is_initializer() and rank(source(node)) == 2


def lower_lookups(editor: Editor, plan: Plan) -> None:
    """Only the rows that are read are expanded. A tied table is the very one that the linear layer uses."""
    for node in editor.each("Gather"):
        if is_lookup(node) and (choice := plan.choices.get(str(source(node).name))):
            rows = editor.op("Cast", editor.op("Gather", choice.values, node.inputs[1]), to=ir.DataType.FLOAT)
            rows = editor.op("Mul", rows, editor.op("Gather", choice.row_scale(), node.inputs[1]))
            if choice.smoothing is not None:
                rows = editor.op("Div", rows, choice.smoothing)
            editor.replace(node.outputs[0], rows)


def lower_weight_only(editor: Editor, plan: Plan) -> None:
    """Cast and Mul, which a runtime folds on loading; DequantizeLinear would run on every call."""
    expanded: dict[Choice, ir.Value] = {}
    for node in editor.each("Linear", "Conv", "ConvTranspose"):
        if plan.kind_of(node) == "weight-only":
            choice = plan.choices[str(source(node, 1).name)]
            if choice not in expanded:
                floats = editor.op("Cast", choice.values, to=ir.DataType.FLOAT)
                expanded[choice] = editor.op("Mul", floats, choice.row_scale())
            node.replace_input_with(1, expanded[choice])
            if choice.correction is not None:
                node.resize_inputs(3)
                node.replace_input_with(2, editor.constant(choice.bias(array(node.inputs[2]))))


def feeding_norm(node: ir.Node) -> ir.Node | None:
    """The LayerNorm that feeds this node alone, whose weight and bias can then do the smoothing for free."""
    x = source(node)
    norm = x.producer()
    if norm is None or norm.op_type != "LayerNormalization" or len(x.uses()) > 1 or x.is_graph_output():
        return None
    constants = [array(value) for value in norm.inputs[1:] if value is not None]
    return norm if all(known is not None and known.ndim == 1 for known in constants) else None


def smoothed_input(editor: Editor, node: ir.Node, choice: Choice, moved: Moved) -> ir.Value:
    """(x - shift) / smoothing"""
    x = source(node)
    if choice.smoothing is None:
        return x
    if norm := feeding_norm(node):
        weight, bias = array(norm.inputs[1]), array(operand(norm, 2))
        offset = sum(sign * part for sign, part in ((1, bias), (-1, choice.shift)) if part is not None)
        constants = (weight / choice.smoothing, np.float32(offset / choice.smoothing))
        result = editor.op("LayerNormalization", norm.inputs[0], *constants, **norm.attributes)
        result.type, result.shape = x.type, x.shape
        moved[str(x.name)] = (str(result.name), Encoding(scale=choice.smoothing, shift=choice.shift))
        return result
    centred = x if choice.shift is None else editor.op("Sub", x, choice.shift)
    return editor.op("Mul", centred, 1 / choice.smoothing)
