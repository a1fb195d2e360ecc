"""Linear layers on ONNX Runtime's integer kernels.

No form here lets one row's result depend on another. `DynamicQuantizeMatMul` would, since it finds one
range for the whole batch, so we do not use it.
"""

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import Editor, array, operand, source
from nnexport.export.layer_map import Moved
from nnexport.export.translations import DOMAIN
from nnexport.targets.plan import Choice, Grid, Plan
from nnexport.targets.weights import is_lookup, smoothed_input


def lower_linears(editor: Editor, plan: Plan) -> Moved:
    moved: Moved = {}
    for node in editor.each("Linear", domain=DOMAIN):
        if plan.kind_of(node) in (None, "weight-only"):
            continue
        choice = plan.choices[str(source(node, 1).name)]
        x, bias = smoothed_input(editor, node, choice, moved), choice.bias(array(operand(node, 2)))
        if choice.kind == "blockwise":
            y = _blockwise(editor, x, choice, bias)
        else:
            tied = any(map(is_lookup, source(node, 1).consumers()))
            matrix = editor.op("Transpose", choice.values, perm=[1, 0]) if tied else choice.values.T
            y = (_static if choice.kind == "static" else _dynamic)(editor, x, matrix, choice, bias)
        editor.replace(node.outputs[0], y)
    return moved


def _static(editor: Editor, x: ir.Value, matrix: object, choice: Choice, bias: np.ndarray | None) -> ir.Value:
    assert choice.grid is not None
    step, zero = choice.grid.operands()
    integers = editor.op("QuantizeLinear", x, step, zero)
    return editor.op(
        "com.microsoft.MatMulIntegerToFloat", integers, matrix, step, choice.scale, zero, None, bias
    )


def _dynamic(
    editor: Editor, x: ir.Value, matrix: object, choice: Choice, bias: np.ndarray | None
) -> ir.Value:
    """Each row is divided by the smallest step that fits it on the grid, and its result multiplied again."""
    assert choice.grid is not None
    op, zero = editor.op, choice.grid.zero
    above = op("Mul", op("ReduceMax", x, [-1]), np.float32(1 / (255 - zero)))
    below = op("Mul", op("ReduceMin", x, [-1]), np.float32(-1 / zero))
    step = op("Max", above, below, np.float32(1e-30))
    one, zero_point = Grid(1.0, zero).operands()
    integers = op("QuantizeLinear", op("Mul", x, op("Reciprocal", step)), one, zero_point)
    y = op(
        "Mul", op("com.microsoft.MatMulIntegerToFloat", integers, matrix, one, choice.scale, zero_point), step
    )
    return y if bias is None else op("Add", y, bias)


def _blockwise(editor: Editor, x: ir.Value, choice: Choice, bias: np.ndarray | None) -> ir.Value:
    """The kernel wants unsigned weights in whole blocks, and a scale for each; both are made on loading."""
    op = editor.op
    rows, columns = choice.values.shape
    block = choice.block
    blocks = -(-columns // block)
    unsigned = op("Cast", op("Add", op("Cast", choice.values, to=ir.DataType.INT32), np.int32(128)), to=2)
    padded = op("Pad", unsigned, [0, 0, 0, blocks * block - columns], np.uint8(128))
    return op(
        "com.microsoft.MatMulNBits",
        x,
        op("Reshape", padded, [rows, blocks, block]),
        op("Expand", choice.row_scale(), [rows, blocks]),
        None,
        None,
        bias,
        K=columns,
        N=rows,
        bits=8,
        block_size=block,
        accuracy_level=4,  # quantize the activations too
    )
