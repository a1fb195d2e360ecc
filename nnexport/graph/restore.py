"""Give the rewritten graph back the calling convention of the user's model."""

import dataclasses
import inspect
import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch
from torch import fx

from nnexport import structure, torch_private
from nnexport.graph.conditions import OPERATIONS, Operation, Term
from nnexport.graph.graph import Graph


def restored(graph: Graph) -> fx.GraphModule:
    """A module that takes `forward`'s tensor arguments, and returns results nested like the original's.

    It shares no weight with the caller's model, so moving or casting it leaves that model alone.
    """
    body = fx.Graph()
    paths = graph.original.binding.paths
    parameters = inspect.signature(graph.original.module.forward).parameters
    arguments, inputs = {}, []
    for spec in graph.inputs:
        path = paths[spec.name]
        variadic = path[0] in parameters and parameters[str(path[0])].kind in _VARIADIC
        name, *keys = (spec.name, *path[2:]) if variadic else path
        if name not in arguments:
            arguments[name] = body.placeholder(str(name))
        inputs.append((arguments[name], keys))
    nodes = [
        reduce(lambda x, key: body.call_function(operator.getitem, (x, key)), keys, x) for x, keys in inputs
    ]
    _check_sizes(body, graph, {spec.name: node for spec, node in zip(graph.inputs, nodes, strict=True)})
    copies = dict(zip(graph.module.graph.find_nodes(op="placeholder"), nodes, strict=True))
    results: Any = body.graph_copy(graph.module.graph, copies)
    body.output(_nested(body, graph.original.call(graph.example), iter(results)))
    for node in body.nodes:
        node.meta.clear()  # fake tensors, which can be neither copied nor pickled
    module = fx.GraphModule(graph.module, body)
    theirs = {
        x.untyped_storage().data_ptr()
        for x in graph.original.module.state_dict().values()
        if torch.is_tensor(x) and x.layout == torch.strided
    }
    for name, weight in module.named_buffers():
        if weight.untyped_storage().data_ptr() in theirs:
            setattr(module, name, weight.clone())
    return module.eval()


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _check_sizes(body: fx.Graph, graph: Graph, inputs: Mapping[str, fx.Node]) -> None:
    """The module fails where the ONNX file does: outside the graph's conditions."""

    def computed(term: Term) -> Any:
        if isinstance(term, Operation):
            return body.call_function(OPERATIONS[term.name], tuple(map(computed, term.operands)))
        return body.call_method("size", (inputs[term[0]], term[1])) if isinstance(term, tuple) else term

    for condition in graph.conditions:
        message = f"The model was captured only for {condition.text(graph.inputs)}."
        body.call_function(torch_private.traceable_assert(), (computed(condition.term), message))


def _nested(body: fx.Graph, like: Any, results: Iterator[fx.Node]) -> Any:
    if isinstance(like, torch.Tensor):
        return (
            body.call_function(torch.view_as_complex, (next(results),))
            if like.is_complex()
            else next(results)
        )
    items = structure.children(like)
    if items is None:
        return like if isinstance(like, int | float | str) else None
    built = {key: _nested(body, item, results) for key, item in items}
    if dataclasses.is_dataclass(like) or hasattr(like, "_fields"):
        return body.call_function(type(like), (), built)
    return built if isinstance(like, Mapping) else (list if isinstance(like, list) else tuple)(built.values())
