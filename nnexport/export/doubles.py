"""Where the file computes in float64: as the model does, but for the kernels that ONNX Runtime lacks."""

import math
import operator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from nnexport.export.editing import Editor, array

_FLOAT32_ONLY = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Erf"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Selu"),
    *("Softplus", "Softsign", "ThresholdedRelu"),
    *("Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "Resize"),
    *("Det", "GridSample", "InstanceNormalization"),
)
_ON_SIZES = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.truediv: "Div"}
_ROUNDING = (math.floor, math.ceil, math.trunc)
_WIDENED = "widened"


def widen_sizes(model: ir.Model) -> None:
    """Python makes 62 of `int(90 * 0.7)`. The exporter works in float32, which makes it 63."""
    editor = Editor(model)
    values = {y.name: y for node in editor.each() for y in node.outputs}
    inexact: list[float] = []

    def wide(x: Any) -> Any:
        if not isinstance(x, fx.Node):
            inexact.extend([x] * (float(np.float32(x)) != x))
            return np.array(x, np.float64)
        if x.target is torch.sym_float:
            return wide(x.args[0])
        if x.target in _ON_SIZES and isinstance(x.meta["val"], torch.SymFloat):
            y = editor.op(_ON_SIZES[x.target], *map(wide, x.args))
        else:
            y = editor.op("Cast", values[x.name], to=ir.DataType.DOUBLE)
        y.producer().metadata_props[_WIDENED] = "1"  # type: ignore[union-attr]
        return y

    for node in editor.each():
        rounding: Any = node.meta.get("node")
        if (
            getattr(rounding, "target", None) in _ROUNDING
            and values.get(rounding.args[0].name) in node.inputs
        ):
            inexact.clear()
            y = wide(rounding.args[0])
            if inexact:  # else float32 is exact too, and the new nodes go unused
                node.replace_input_with(0, y)


def narrow_sizes(model: ir.Model) -> None:
    """Undo `widen_sizes`, for a runtime without float64."""
    editor = Editor(model)
    for node in editor.each():
        if node.metadata_props.get(_WIDENED):
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
            for index, x in enumerate(node.inputs):
                if (number := array(x)) is not None and number.dtype == np.float64:
                    node.replace_input_with(index, editor.constant(number.astype(np.float32)))
            rounded = (x.outputs[0] for x in node.successors() if x.op_type in ("Floor", "Ceil"))
            for y in (node.outputs[0], *rounded):
                y.dtype = ir.DataType.FLOAT


def narrow_doubles(model: ir.Model) -> None:
    """Those operations run in float32, between casts. The rest of a float64 computation keeps its digits."""
    editor = Editor(model)
    for node in editor.each(*_FLOAT32_ONLY):
        if any(x is not None and x.dtype == ir.DataType.DOUBLE for x in node.inputs):
            inputs = [
                editor.op("Cast", x, to=ir.DataType.FLOAT) if x and x.dtype == ir.DataType.DOUBLE else x
                for x in node.inputs
            ]
            narrow = editor.op(node.op_type, *inputs, **node.attributes)
            editor.replace(node.outputs[0], editor.op("Cast", narrow, to=ir.DataType.DOUBLE))
            assert node.graph is not None
            node.graph.remove(node, safe=True)
