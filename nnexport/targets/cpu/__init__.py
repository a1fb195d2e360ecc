"""The default target: ONNX Runtime on a CPU."""

from collections.abc import Collection
from typing import get_args

import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import Editor
from nnexport.export.exporter import Exported
from nnexport.export.layer_map import attach_layer_map
from nnexport.targets import weights
from nnexport.targets.backend import Backend
from nnexport.targets.cpu import fusions, layouts
from nnexport.targets.cpu.convolutions import lower_convolutions
from nnexport.targets.cpu.linears import lower_linears
from nnexport.targets.cpu.recurrent import drop_zero_states, lower_recurrent
from nnexport.targets.plan import Kind, Plan

ATTENTION = "attention as one node"
NORMS = "additions kept apart from LayerNorm"
STEM = "the stem on 2x2 blocks of pixels"
FUSIONS = (ATTENTION, NORMS, STEM)


def lower(exported: Exported, plan: Plan, using: Collection[str] = FUSIONS) -> ir.Model:
    """A runnable copy of the model, with the precisions of `plan` and the respellings in `using`."""
    editor = Editor(exported.model.clone())
    moved = lower_convolutions(editor, plan, exported.encodings, fast_stem=STEM in using)
    moved |= lower_linears(editor, plan)
    lower_recurrent(editor, plan)
    drop_zero_states(editor)
    weights.lower_lookups(editor, plan)
    weights.lower_weight_only(editor, plan)
    if ATTENTION in using:
        fusions.fuse_attention(editor)
    standard.lower_remaining(editor)
    if NORMS in using:
        fusions.separate_norms(editor)
    attach_layer_map(exported, editor.model, moved)
    return editor.model


BACKEND = Backend(lower, get_args(Kind), layouts.neighbours, signed=False, timed=True)


def applicable(exported: Exported, plan: Plan) -> dict[str, list[ir.Node]]:
    """The respellings that would change this model, each with the nodes concerned."""
    graph = exported.model.graph
    found = {
        ATTENTION: [node for node in graph if node.op_type == "Attention" and fusions.can_fuse(node)],
        NORMS: fusions.residual_norms(graph),
        STEM: [n for n in graph if plan.kind_of(n) == "static" and layouts.space_to_depth(n) is not None],
    }
    return {name: nodes for name, nodes in found.items() if nodes}
