"""What the graph says of each output: the operation that it ends in, and where its classes would be."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, same, shape
from nnexport.results.records import Ending
from nnexport.tensors import BATCH

Endings = dict[str, tuple[int | None, Ending]]

_SOFTMAX: dict[str, Ending] = {"softmax": "softmax", "_softmax": "softmax"}
_SOFTMAX |= {"log_softmax": "log_softmax", "_log_softmax": "log_softmax"}
_ACTIVATIONS = {"sigmoid", "tanh", "relu", "softplus", "clamp"}
_NORMS = {"layer_norm", "native_layer_norm", "rms_norm"}
_KEEPS_CLASSES = {"reshape", "squeeze", "unsqueeze", "select", "slice", "mean", "_to_copy", "getitem"}
_KEEPS_CLASSES |= {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "_native_batch_norm_legit_no_training"}
_MOVES_CLASSES = {"transpose", "permute"}
_COMBINING = {"add", "sub", "mul", "div", "masked_fill", "where"}
_WEIGHTED = {"linear", "convolution", "matmul", "mm", "bmm", "embedding"}


def find_endings(graph: Graph) -> Endings:
    computed: set[fx.Node] = set()
    for node in graph.nodes():
        value = node.meta.get("val")
        is_float = isinstance(value, tuple) or (isinstance(value, torch.Tensor) and value.is_floating_point())
        if _kind(node) in _WEIGHTED or (is_float and computed.intersection(node.all_input_nodes)):
            computed.add(node)
    results = zip(graph.outputs, graph.results(), strict=True)
    return {name: _ending(graph, node, computed) for name, node in results}


def _ending(graph: Graph, node: fx.Node, computed: set[fx.Node]) -> tuple[int | None, Ending]:
    sizes = shape(node)
    if not node.meta["val"].is_floating_point():
        return None, "integers"
    head, axis, alone = _head(graph, node, computed)
    kind = _kind(head)
    layer = _head(graph, head.all_input_nodes[0], computed)[0] if kind in _ACTIVATIONS else head
    spatial = _kind(layer) == "convolution" or _kind(layer).startswith("upsample")
    if axis is None and sizes:
        fixed = [n for n, size in enumerate(sizes) if isinstance(size, int) and n]
        axis = 1 if spatial and len(sizes) > 1 else fixed[0] if len(fixed) == 1 else len(sizes) - 1
        if spatial and 2 < len(sizes) < len(shape(layer)) and same(shape(layer)[1], 1):
            axis = None  # its one channel was squeezed away
    if axis is not None and any(same(sizes[axis], size) for size in _batch_sizes(graph)):
        axis = None  # as in the similarities of texts to pictures
    if kind in _SOFTMAX:
        return axis, _SOFTMAX[kind] if alone else "mixture" if _SOFTMAX[kind] == "softmax" else "layer"
    if alone and (kind == "sigmoid" or kind in _NORMS):
        return axis, "sigmoid" if kind == "sigmoid" else "norm"
    is_layer = axis is not None and isinstance(sizes[axis], int) and len(sizes) > 1
    return axis, "layer" if is_layer and (
        kind == "linear" or (layer is head and spatial and len(sizes) == 2)
    ) else "other"


def _batch_sizes(graph: Graph) -> Iterator[Any]:
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    for spec, node in zip(graph.inputs, placeholders, strict=True):
        if BATCH in spec.shape:
            yield shape(node)[spec.shape.index(BATCH)]


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _head(graph: Graph, output: fx.Node, computed: set[fx.Node]) -> tuple[fx.Node, int | None, bool]:
    """The last operation that does more than rearrange, rescale, mask or add, and the axis of its classes.

    Also whether it alone makes the output. `computed` are the floats that come from a layer with weights.
    """
    node, moved, alone = output, False, True
    while (kind := _kind(node)) in _KEEPS_CLASSES | _MOVES_CLASSES | _COMBINING:
        variable = [arg for arg in node.all_input_nodes if graph.constant(arg) is None]
        if kind in _COMBINING:
            alone &= len(variable) == 1
            variable = [arg for arg in variable if arg in computed] or variable
        if not variable or (kind in ("mul", "div") and variable[1:]):
            break
        node, moved = variable[0], moved or kind in _MOVES_CLASSES
    if _kind(node) not in (*_SOFTMAX, "linear"):
        return node, None, alone
    axis = arguments(node).get("dim", -1) % len(shape(node))
    if not moved and str(shape(node)) == str(shape(output)):
        return node, axis, alone
    matching = [n for n, size in enumerate(shape(output)) if str(size) == str(shape(node)[axis])]
    return node, matching[-1] if matching else None, alone
