"""Why a node cannot run in fp16, whatever the budget."""

from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import operand
from nnexport.passes.half.convert import floats, has_half_form
from nnexport.targets.plan import RECURRENT

_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # later samples may be this much louder than those that were seen
# Their running totals appear in no tensor, so neither calibration nor the simulation would see them overflow.
_ACCUMULATING = {"CumSum", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare"}
# They turn an operand that was rounded to zero into infinity, as in 1 / sqrt(variance + 1e-12).
_STEEP_AT_ZERO = {"Sqrt": 0, "Reciprocal": 0, "Log": 0, "Pow": 0, "Div": 1}


def obstacle(node: ir.Node, largest: Mapping[str, float], kept: Container[ir.Node]) -> str | None:
    """`largest` holds each value's greatest finite magnitude; `kept`, the earlier nodes that stay in fp32."""
    if not has_half_form(node):
        return f"its {node.op_type} is not converted to fp16"
    if node.op_type in RECURRENT and operand(node, 4) is not None:
        return "TensorRT's parser takes a recurrence with sequence lengths only in fp32"
    for value in floats(node):
        size = largest[str(value.name)]
        if size > _LARGEST / (1 if value.is_initializer() else _HEADROOM):
            return f"its {node.op_type} reaches {size:.3g}, and fp16 overflows at {_LARGEST:.0f}"
        if 0 < size < _SMALLEST:
            return f"its {node.op_type} has a tensor that stays below {size:.3g}, too small for fp16"
    if node.op_type in _ACCUMULATING:
        return f"the running total of its {node.op_type} could overflow fp16"
    steep = node.inputs[_STEEP_AT_ZERO[node.op_type]] if node.op_type in _STEEP_AT_ZERO else None
    if steep is not None and steep.producer() in kept:
        return f"its {node.op_type} reads an fp32 value that fp16 could round to zero"
    return None
