"""Export the rewritten graph to ONNX, once. Each target then lowers copies of the result its own way."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import fx
from torch.export import ExportedProgram

from nnexport.errors import InputError, first_line
from nnexport.export import loops, translations
from nnexport.export.editing import clean_up
from nnexport.export.probes import Encoding
from nnexport.graph import axes, conditions, markers
from nnexport.graph.graph import Graph, owners, taps
from nnexport.graph.layers import Call, LayerInfo, Tap
from nnexport.tensors import TensorSpec

OPSET = 20  # the newest that TensorRT reads


@dataclass
class Exported:
    """A float ONNX model in which `Linear` and `Attention` are still single nodes of our own domain."""

    model: ir.Model
    layers: dict[Call, LayerInfo]
    taps: dict[str, list[Tap]]  # by the name of the value
    owners: dict[str, tuple[Call, ...]]  # by the name of the torch node; see `origin`
    encodings: dict[str, Encoding] = field(default_factory=dict)  # values that a rewrite has rescaled
    assumed: list[conditions.Condition] = field(default_factory=list)  # of sizes, by the exporter's own trace

    def owners_of(self, node: ir.Node) -> tuple[Call, ...]:
        return self.owners.get(origin(node), ())

    def copy(self) -> "Exported":
        """A copy to edit. It shares the weights' memory."""
        return dataclasses.replace(self, model=self.model.clone(), encodings=dict(self.encodings))


def origin(node: ir.Node) -> str:
    """The name of the node in the torch graph that this one came from; empty if unknown."""
    return node.metadata_props.get("origin", "")


def export(graph: Graph, extra: dict | None = None) -> Exported:
    """`extra` are the translations of further operators."""
    marked, tapped = _marked(graph)
    inputs = tuple(torch.tensor(graph.example[spec.name]) for spec in graph.inputs)
    with torch.no_grad():
        program = torch.export.export(marked, inputs, dynamic_shapes=axes.dynamic_shapes(graph.inputs))
    result = _to_onnx(program, translations.OURS | (extra or {}), optimize=False)
    model = result.model
    assert result.exported_program is not None
    _record_origins(model, result.exported_program)
    outputs = _detach_marks(model)
    clean_up(model)
    for node in model.graph:
        if (node.domain, node.op_type) in translations.SHIELDED:
            node.domain = ""
    exported = Exported(model, graph.layers, {}, {node.name: owners(node) for node in graph.nodes()})
    exported.assumed = conditions.recorded(conditions.traced_inputs(result.exported_program, graph.inputs))
    values = _remove_marks(model, outputs)
    _name_interface(model, graph.inputs, graph.outputs)
    _name_nodes(exported)
    for number, value in values:
        exported.taps.setdefault(str(value.name), []).extend(tapped[number])
    return exported


def export_stock(program: ExportedProgram, graph: Graph) -> ir.Model:
    """What `torch.onnx.export` makes of the model before our passes: the baseline for speed and size."""
    model = _to_onnx(program, translations.BOTH, optimize=True).model
    for value, spec in zip(model.graph.inputs, graph.inputs, strict=True):
        value.name = spec.name
    common.NameFixPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # stack traces are not the model's size
    return model


def _to_onnx(program: ExportedProgram, table: dict, *, optimize: bool) -> torch.onnx.ONNXProgram:
    table = table | loops.scans(program, lambda step: _to_onnx(step, table, optimize=False).model)
    try:
        result = torch.onnx.export(
            program, opset_version=OPSET, custom_translation_table=table, optimize=optimize, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        line = re.search(r"%\w+ .*target=(?:torch\.ops\.)?([\w.]+)", str(error.__cause__))
        raise InputError(
            f"ONNX cannot express {line[1] if line else 'an operation of this model'}: "
            f"{first_line(cause, 200)}\nSpell it with other operations, or move it out of forward."
        ) from error
    assert result is not None
    return result


def _marked(graph: Graph) -> tuple[fx.GraphModule, list[list[Tap]]]:
    """A copy in which each tapped value passes through a numbered mark, and each node knows its name."""
    body = copy.deepcopy(graph.module.graph)
    tapped: list[list[Tap]] = []
    first = next(node for node in body.nodes if node.op != "placeholder")
    for source, node in zip(graph.module.graph.nodes, list(body.nodes), strict=True):
        node.meta = {"custom": {"origin": source.name}}
        if taps(source) and isinstance(source.meta["val"], torch.Tensor):
            with body.inserting_before(first if node.op == "placeholder" else node.next):
                mark = body.call_function(markers.MARK, (node, len(tapped)))
            node.replace_all_uses_with(mark, delete_user_cb=lambda user, mark=mark: user is not mark)
            tapped.append(taps(source))
    return fx.GraphModule(graph.module, body), tapped


def _record_origins(model: ir.Model, program: ExportedProgram) -> None:
    """Keep each node's origin, and drop the exporter's notes: they hold the user's paths and source."""
    origins = {node.name: node.meta.get("custom", {}).get("origin", "") for node in program.graph.nodes}
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        made_by = re.match(r"%(\w+)", node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
        node.metadata_props.clear()
        if made_by and origins.get(made_by[1]):
            node.metadata_props["origin"] = origins[made_by[1]]
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                value.metadata_props.clear()
    model.graph.metadata_props.clear()


def _detach_marks(model: ir.Model) -> int:
    """Move marks out of the data's path, onto side branches that keep their values alive in clean-up."""
    count = len(model.graph.outputs)
    for node in model.graph:
        if node.op_type == "Mark":
            assert node.inputs[0] is not None
            node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
            model.graph.outputs.append(node.outputs[0])
    return count


def _remove_marks(model: ir.Model, outputs: int) -> list[tuple[int, ir.Value]]:
    while len(model.graph.outputs) > outputs:
        model.graph.outputs.pop()
    marks = [node for node in model.graph if node.op_type == "Mark"]
    values = [(node.attributes["number"].as_int(), node.inputs[0]) for node in marks]
    common.RemoveUnusedNodesPass()(model)
    return [(number, value) for number, value in values if value is not None]


def _name_interface(model: ir.Model, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> None:
    """Give inputs, outputs and dynamic axes the user's names."""
    graph = model.graph
    common.OutputFixPass()(model)
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    reserved = {*(spec.name for spec in inputs), *outputs}
    for value in inner:
        if value.name in reserved:
            value.name = f"{value.name}.inner"
    symbols = {}
    for value, spec in zip(graph.inputs, inputs, strict=True):
        assert value.shape is not None
        sizes = list(zip(value.shape, spec.shape, strict=True))
        symbols.update({str(dim): str(name) for dim, name in sizes if not isinstance(dim, int)})
        value.name, value.shape = (
            spec.name,
            ir.Shape([dim if isinstance(dim, int) else s for dim, s in sizes]),
        )
    for value, name in zip(graph.outputs, outputs, strict=True):
        value.name = name

    def renamed(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int) or dim.value is None:
            return dim if isinstance(dim, int) else None
        return symbols.get(dim.value) or re.sub(r"\bs\d+\b", lambda s: symbols.get(s[0], s[0]), dim.value)

    for value in inner:
        if value.shape is not None:
            value.shape = ir.Shape([renamed(dim) for dim in value.shape])


def _name_nodes(exported: Exported) -> None:
    """Name each node after its layer, which is then what profilers and runtimes' errors show."""
    for number, node in enumerate(exported.model.graph):
        calls = exported.owners_of(node)
        node.name = f"{calls[0].name if calls else ''}/{node.op_type}_{number}"
