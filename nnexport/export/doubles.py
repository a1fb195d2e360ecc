"""ONNX Runtime has float64 kernels for arithmetic, but not for convolutions and many functions."""

import onnx_ir as ir

from nnexport.export.editing import Editor

_FLOAT32_ONLY = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Erf"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Selu"),
    *("Softplus", "Softsign", "ThresholdedRelu"),
    *("Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "Resize"),
    *("Det", "GridSample", "InstanceNormalization"),
)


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
