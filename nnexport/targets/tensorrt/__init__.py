"""TensorRT: standard ONNX, with int8 spelled as QuantizeLinear and DequantizeLinear (Q/DQ)."""

import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import Editor
from nnexport.export.exporter import Exported
from nnexport.export.layer_map import attach_layer_map
from nnexport.targets.backend import Backend
from nnexport.targets.cpu import layouts
from nnexport.targets.plan import Plan
from nnexport.targets.tensorrt.qdq import insert_qdq


def lower(exported: Exported, plan: Plan) -> ir.Model:
    """A runnable copy of the model, with the precisions of `plan`."""
    editor = Editor(exported.model.clone())
    moved = insert_qdq(editor, plan)
    standard.lower_remaining(editor)
    attach_layer_map(exported, editor.model, moved)
    return editor.model


# A plain ONNX Runtime session fuses Q/DQ into its integer kernels, so the weights keep those kernels' limits.
BACKEND = Backend(lower, ("static",), layouts.neighbours, signed=True, timed=False, transposed=True)
