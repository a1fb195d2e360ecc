"""onnxscript's optimizer, kept from dropping arithmetic that is nearly neutral."""

import math

import onnx_ir as ir
import onnxscript.optimizer

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_HIDDEN = "nnexport.hidden"


def clean_up(model: ir.Model) -> None:
    """Its rules take `x + 1e-8` for `x + 0`, and `x / (norm + 1e-8)` then gives NaN for a row of zeros."""
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if not node.domain and _is_nearly_neutral(node):
            node.domain = _HIDDEN
    onnxscript.optimizer.optimize(model)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.domain == _HIDDEN:
            node.domain = ""


def _is_nearly_neutral(node: ir.Node) -> bool:
    if (neutral := _NEUTRAL.get(node.op_type)) is None:
        return False
    constants = (ir.convenience.get_const_tensor(value) for value in node.inputs if value is not None)
    numbers = (tensor.numpy().item() for tensor in constants if tensor is not None and tensor.size == 1)
    return any(x != neutral and math.isclose(x, neutral, rel_tol=1e-4, abs_tol=1e-7) for x in numbers)
