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

from nnexport import torch_private
from nnexport.errors import InputError, first_line
from nnexport.export import loops, portable, stable, translations
from nnexport.export.doubles import narrow_doubles, widen_sizes
from nnexport.export.editing import clean_up
from nnexport.export.negative_ids import refuse_negative_ids
from nnexport.export.not_finite import keep_missing_values
from nnexport.export.ordering import mark_stable_sorts
from nnexport.export.probes import Encoding
from nnexport.export.rules import LONG, rules_for, stock_rules, with_capture_rules
from nnexport.export.solving import MOST_ROWS, SOLVING
from nnexport.graph import axes, conditions, markers
from nnexport.graph.capture import plain_capture, source_line
from nnexport.graph.graph import Graph, owners, taps
from nnexport.graph.layers import Call, LayerInfo, Tap
from nnexport.tensors import Batch, TensorSpec

aten = torch.ops.aten

OPSET = 20
REWRITE = "Write that step with other operations, or move it out of forward."


@dataclass
class Exported:
    """A float ONNX model in which `Linear` and `Attention` are still single nodes of our own domain."""

    model: ir.Model
    layers: dict[Call, LayerInfo]
    taps: dict[str, list[Tap]]  # by the name of the value
    owners: dict[str, tuple[Call, ...]]  # by the name of the torch node; see `origin`
    encodings: dict[str, Encoding] = field(default_factory=dict)  # values that a rewrite has rescaled
    assumed: list[conditions.Condition] = field(default_factory=list)  # of sizes, by the exporter's own trace
    kept: str | None = None  # where padding is skipped, the value that says which tokens are computed

    def owners_of(self, node: ir.Node) -> tuple[Call, ...]:
        return self.owners.get(origin(node), ())

    def copy(self) -> "Exported":
        """A copy to edit. It shares the weights' memory."""
        return dataclasses.replace(self, model=self.model.clone(), encodings=dict(self.encodings))


def origin(node: ir.Node) -> str:
    """The name of the node in the torch graph that this one came from; empty if unknown."""
    return node.metadata_props.get("origin", "")


class _Inexpressible(InputError):
    node: fx.Node | None = None


def export(graph: Graph, extra: dict | None = None) -> Exported:
    """An operation that ONNX lacks is computed now, if it depends on weights alone.

    `extra` are the translations of further operators.
    """
    for node in graph.nodes(*LONG):
        _fold(graph, node)
    while True:
        try:
            return _export(graph, translations.OURS | (extra or {}))
        except _Inexpressible as error:
            if error.node is None or not _fold(graph, error.node):
                raise


def _fold(graph: Graph, node: fx.Node) -> bool:
    results = list(node.users) if isinstance(node.meta["val"], tuple | list) else [node]
    values = [value for value in map(graph.constant, results) if value is not None]
    if len(values) < len(results):
        return False
    for result, value in zip(results, values, strict=True):
        with graph.editing(result):
            graph.replace(result, graph.weight(value))
    graph.tidy()
    return True


def _export(graph: Graph, table: dict) -> Exported:
    marked, tapped = _marked(graph)
    rules = rules_for(graph, table, OPSET)
    is_plain = not torch_private.needs_decomposing(marked.graph, rules)
    program = torch_private.program_of(marked) if is_plain else _traced(marked, graph)
    result = _to_onnx(program, table, rules, graph, optimize=False)
    model = result.model
    assert result.exported_program is not None
    _record_origins(model, result.exported_program)
    widen_sizes(model)
    outputs = _detach_marks(model)
    refuse_negative_ids(model)
    clean_up(model)
    for node in model.graph:
        if (node.domain, node.op_type) in translations.SHIELDED:
            node.domain = ""
    exported = Exported(model, graph.layers, {}, {node.name: owners(node) for node in graph.nodes()})
    exported.assumed = conditions.recorded(conditions.traced_inputs(result.exported_program, graph.inputs))
    values = _remove_marks(model, outputs)
    _name_interface(model, graph.inputs, graph.outputs)
    for number, value in values:  # by name from here on, since a rewrite hands that to the new value
        exported.taps.setdefault(str(value.name), []).extend(tapped[number])
    narrow_doubles(model)
    stable.exact_sigmoids(model)
    stable.flush_subnormal_weights(model)
    portable.centre_norms(model, portable.norms_of_offset_values(graph))
    mark_stable_sorts(model, graph)
    keep_missing_values(model)
    portable.compare_wide_integers(model)
    portable.count_only_real_values(model)
    _name_nodes(exported)
    return exported


def _traced(module: fx.GraphModule, graph: Graph) -> ExportedProgram:
    """A program that torch can decompose, which one that was only put together is not."""
    inputs = tuple(torch.tensor(graph.example[spec.name]) for spec in graph.inputs)
    with torch.no_grad():
        return torch.export.export(module, inputs, dynamic_shapes=axes.dynamic_shapes(graph.inputs))


def export_stock(graph: Graph, sample: Batch) -> ir.Model:
    """What `torch.onnx.export` makes of the user's model at these sizes: the baseline for speed and size."""
    rules = stock_rules(translations.BOTH, OPSET)
    program = plain_capture(graph.original, sample, graph.inputs, rules | torch_private.aliasing_composites())
    model = _to_onnx(program, translations.BOTH, rules, graph, optimize=True).model
    for value, spec in zip(model.graph.inputs, graph.inputs, strict=True):
        value.name = spec.name
    common.NameFixPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # stack traces are not the model's size
    return model


def _to_onnx(
    program: ExportedProgram, table: dict, rules: dict, graph: Graph, *, optimize: bool
) -> torch.onnx.ONNXProgram:
    table = table | loops.scans(
        program, lambda step: _to_onnx(step, table, rules, graph, optimize=False).model
    )
    try:
        with torch_private.quick_onnx_export(rules, with_capture_rules(rules), OPSET):
            result = torch.onnx.export(
                program, opset_version=OPSET, custom_translation_table=table, optimize=optimize, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise _cannot_express(error, graph) from error
    assert result is not None
    return result


def _cannot_express(error: Exception, graph: Graph) -> InputError:
    """The exporter names an operation after it has decomposed the user's, so we look for that one."""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    failed = torch_private.failing_node(error)
    made_by = failed.meta.get("custom", {}).get("origin") if failed else None
    node = next((node for node in graph.nodes() if node.name == made_by), None)
    named = re.search(r"%\w+ .*target=(?:torch\.ops\.)?([\w.]+)", str(error.__cause__))
    what = (
        f"{node.target}{source_line(node)}" if node else named[1] if named else "an operation of this model"
    )
    why = "the exporter has no translation" if "No ONNX function" in str(cause) else first_line(cause, 200)
    if failed is not None and failed.target in SOLVING:
        why = f"it is written out only for real matrices of up to {MOST_ROWS} rows"
    refusal = _Inexpressible(f"ONNX cannot express {what}: {why.rstrip('.')}.\n{REWRITE}")
    refusal.node = node
    return refusal


def _marked(graph: Graph) -> tuple[fx.GraphModule, list[list[Tap]]]:
    """A copy in which each tapped value passes through a numbered mark, and each node knows its name."""
    body = copy.deepcopy(graph.module.graph)
    tapped: list[list[Tap]] = []
    first = next(node for node in body.nodes if node.op != "placeholder")
    for source, node in zip(graph.module.graph.nodes, list(body.nodes), strict=True):
        node.meta = {"custom": {"origin": source.name}, "val": source.meta.get("val"), "nn_module_stack": {}}
        _to_translated_form(node)
        if taps(source) and isinstance(source.meta["val"], torch.Tensor):
            with body.inserting_before(first if node.op == "placeholder" else node.next):
                mark = body.call_function(markers.MARK, (node, len(tapped)))
            mark.meta.update(val=source.meta["val"], nn_module_stack={})
            node.replace_all_uses_with(mark, delete_user_cb=lambda user, mark=mark: user is not mark)
            tapped.append(taps(source))
    return fx.GraphModule(graph.module, body), tapped


def _to_translated_form(node: fx.Node) -> None:
    """Common operators that the exporter would trace the whole graph again to decompose."""
    if node.target in (aten.__and__.Tensor, aten.__or__.Tensor):
        node.target = (
            aten.bitwise_and.Tensor if node.target is aten.__and__.Tensor else aten.bitwise_or.Tensor
        )
    elif node.target is aten.adaptive_avg_pool2d.default and node.args[1] == [1, 1]:
        node.target, node.args = aten.mean.dim, (node.args[0], [-1, -2], True)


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
