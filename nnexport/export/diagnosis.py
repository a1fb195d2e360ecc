"""Find the cause when the float export fails or differs from the original, down to the user's line."""

import bisect
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from nnexport.compare.closeness import difference, same
from nnexport.export import standard
from nnexport.export.editing import SEEN, instrumented
from nnexport.export.exporter import REWRITE, Exported, origin
from nnexport.graph.capture import source_line
from nnexport.graph.graph import Graph
from nnexport.graph.original import inference
from nnexport.tensors import Runner

Values = dict[fx.Node, Any]

_MATTERS = 0.1  # of the error of the outputs
_ROUNDING = 1e-5


def failing_line(graph: Graph, model: ir.Model, error: Exception) -> str:
    """The user's line behind the node that an error of ONNX Runtime names; empty if unknown."""
    named = (x for x in model.graph if re.search(rf"['(:]{re.escape(str(x.name))}[') ]", str(error)))
    origins = set(map(origin, named))
    return next((source_line(node) for node in graph.nodes() if node.name in origins), "")


def why_different(graph: Graph, exported: Exported, open_model: Callable[[ir.Model], Runner]) -> str:
    """The cause, and what to do about it. It is never the samples.

    torch finishes the work that the file has begun. The cause is the first operation after which that is too
    late. Its own error may be tiny, and the first wrong-looking value may come much later.
    """
    traced = _run(graph, {})
    expected = [traced[node] for node in graph.results()]
    if not same(list(graph.original(graph.sample).values()), expected):
        return (
            "The captured graph differs already. Remove code that acts differently in a trace, such as a "
            "branch on `torch.compiler.is_exporting()`; if there is none, --skip the passes that applied."
        )
    in_file = _in_the_file(graph, exported, open_model, traced)
    nodes = list(in_file)

    def finished(count: int) -> Values:
        return _run(graph, {node: in_file[node] for node in nodes[:count]})

    def error(count: int) -> float:
        try:
            values = finished(count)
        except Exception:  # a wrong shape or index
            return math.inf
        return difference(expected, [values[node] for node in graph.results()])

    if not (total := error(len(nodes))):
        return "No single operation explains that."
    limit = _MATTERS * min(total, 1)
    place = bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: error(count) > limit)
    node, cause = nodes[place], _doing_the_work(nodes[place], in_file)
    name = f"{cause.target}{source_line(cause)}"
    if same(finished(place)[node], in_file[node], _ROUNDING):
        return (
            f"ONNX Runtime rounds {name} differently from PyTorch, and what follows amplifies that. "
            "Compute that passage in float64, or in a form that is less sensitive."
        )
    return f"ONNX Runtime gives other values than PyTorch for {name}. {REWRITE}"


def _run(graph: Graph, given: Values) -> Values:
    """Every node's value for the sample. The `given` ones are not computed."""
    interpreter = fx.Interpreter(graph.module, garbage_collect_values=False)
    with inference():
        inputs = (torch.tensor(graph.sample[spec.name]) for spec in graph.inputs)
        interpreter.run(*inputs, initial_env=dict(given))
    return interpreter.env


def _in_the_file(
    graph: Graph, exported: Exported, open_model: Callable[[ir.Model], Runner], traced: Values
) -> Values:
    """In order, the tensors that have a value of their own in the file, each in the form that torch has."""
    last = {origin(node): node.outputs[0] for node in exported.model.graph if len(node.outputs) == 1}
    names = {
        x: str(last[x.name].name) for x in graph.nodes() if x.name in last and torch.is_tensor(traced[x])
    }
    seen = open_model(instrumented(standard.lowered(exported.model), names.values(), cut=False))(graph.sample)
    values = {}
    for node, name in names.items():
        value, like = torch.tensor(seen[name + SEEN]), traced[node]
        if like.is_complex() and value.shape == (*like.shape, 2):
            value = torch.view_as_complex(value)
        values[node] = (value.reshape(like.shape) if value.numel() == like.numel() else value).to(like.dtype)
    return values


def _doing_the_work(node: fx.Node, in_file: Values) -> fx.Node:
    """A view cannot be wrong. It only shows the result of an operation that has no value in the file."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        if (source := node.all_input_nodes[0]) in in_file or source.op != "call_function":
            break
        node = source
    return node
