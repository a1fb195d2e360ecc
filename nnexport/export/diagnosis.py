"""Find the cause when the float export fails or differs from the original, down to the user's line."""

import re
from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import fx

from nnexport.compare.closeness import same
from nnexport.export import standard
from nnexport.export.editing import SEEN, instrumented
from nnexport.export.exporter import REWRITE, Exported, origin
from nnexport.graph.capture import source_line
from nnexport.graph.graph import Graph
from nnexport.graph.original import inference
from nnexport.tensors import Runner


def failing_line(graph: Graph, model: ir.Model, error: Exception) -> str:
    """The user's line behind the node that an error of ONNX Runtime names; empty if unknown."""
    named = (x for x in model.graph if re.search(rf"['(:]{re.escape(str(x.name))}[') ]", str(error)))
    origins = set(map(origin, named))
    return next((source_line(node) for node in graph.nodes() if node.name in origins), "")


def why_different(graph: Graph, exported: Exported, open_model: Callable[[ir.Model], Runner]) -> str:
    """The cause, and what to do about it. It is never the samples."""
    interpreter = fx.Interpreter(graph.module, garbage_collect_values=False)
    with inference():
        traced = interpreter.run(*(torch.tensor(graph.sample[spec.name]) for spec in graph.inputs))
    if not same(list(graph.original(graph.sample).values()), list(traced)):
        return (
            "The captured graph differs already. Remove code that acts differently in a trace, such as a "
            "branch on `torch.compiler.is_exporting()`; if there is none, --skip the passes that applied."
        )
    last = {origin(node): node.outputs[0] for node in exported.model.graph if len(node.outputs) == 1}
    values = {node: y for node, y in interpreter.env.items() if torch.is_tensor(y) and not y.is_complex()}
    nodes = [node for node in graph.nodes() if node.name in last and node in values]
    names = {node: str(last[node.name].name) for node in nodes}
    seen = open_model(instrumented(standard.lowered(exported.model), names.values(), cut=False))(graph.sample)
    wrong = {node: not same(values[node], seen[name + SEEN]) for node, name in names.items()}
    if (node := _first_wrong(graph.module.graph.output_node(), wrong)).op == "output":
        return "No single operation explains that: the model may amplify float32 rounding."
    return f"ONNX Runtime gives other values than PyTorch for {node.target}{source_line(node)}. {REWRITE}"


def _first_wrong(node: fx.Node, wrong: dict[fx.Node, bool]) -> fx.Node:
    """Follow wrong values upstream, past the nodes that have no value of their own in the file."""
    pending, visited = list(node.all_input_nodes), set()
    while pending:
        if (source := pending.pop()) in visited:
            continue
        visited.add(source)
        if wrong.get(source):
            node, pending = source, list(source.all_input_nodes)
        elif source not in wrong:
            pending += source.all_input_nodes
    return node
