"""What the graph says of each output: the operation that it ends in, and where its classes would be."""

import math
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, kind_of, same, shape
from nnexport.results.records import Ending
from nnexport.tensors import BATCH
from nnexport.verdict.value_ranges import value_range

Endings = dict[str, tuple[int | None, Ending]]

_SOFTMAX: dict[str, Ending] = {"softmax": "softmax", "_softmax": "softmax"}
_SOFTMAX |= {"log_softmax": "log_softmax", "_log_softmax": "log_softmax"}
_ACTIVATIONS = {"sigmoid", "tanh", "relu", "softplus", "clamp"}
_NORMS = {"layer_norm", "native_layer_norm", "rms_norm"}
_KEEPS_CLASSES = {"reshape", "squeeze", "unsqueeze", "select", "slice", "mean", "_to_copy", "getitem"}
_KEEPS_CLASSES |= {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "_native_batch_norm_legit_no_training"}
_KEEPS_CLASSES |= {"transpose", "permute"}
_COMBINING = {"add", "sub", "mul", "div", "masked_fill", "where"}
_WEIGHTED = {"linear", "convolution", "matmul", "mm", "bmm", "embedding"}
_DROPPING = {"select", "squeeze", "sum", "mean", "amax", "amin", "max", "min", "logsumexp"}
_GONE, _LOST = -1, -2  # in place of an axis: it was dropped, or it was merged with others or split
_ROUNDING = 1e-6


def find_endings(graph: Graph) -> Endings:
    axes: dict[fx.Node, int] = {}  # for each float that comes from a layer with weights: the layer's features
    for node in graph.nodes():
        value = node.meta.get("val")
        is_float = isinstance(value, tuple) or (isinstance(value, torch.Tensor) and value.is_floating_point())
        sources = [x for x in node.all_input_nodes if x in axes]
        if kind_of(node) in _SOFTMAX:
            axes[node] = arguments(node)["dim"] % max(len(shape(node)), 1)
        elif kind_of(node) in _WEIGHTED:
            axes[node] = 1 if kind_of(node) == "convolution" else max(len(shape(node)) - 1, _GONE)
        elif is_float and sources:
            followed = (_followed(node, x, axes[x]) for x in sources)
            axes[node] = max(
                followed, key=lambda axis: (axis >= 0 and not same(_sizes(node)[axis], 1), axis != _LOST)
            )
    results = zip(graph.outputs, graph.results(), strict=True)
    return {name: _ending(graph, node, axes) for name, node in results}


def _sizes(node: fx.Node) -> tuple[Any, ...]:
    """Of its first result, if it has several."""
    value = node.meta["val"]
    return tuple(getattr(value[0], "shape", ())) if isinstance(value, tuple) else shape(node)


def _followed(node: fx.Node, source: fx.Node, axis: int) -> int:
    """Where an axis of an operand is in the result."""
    kind, before, after = kind_of(node), _sizes(source), _sizes(node)
    if axis < 0:
        return axis
    if kind == "permute":
        return [n % len(before) for n in arguments(node)["dims"]].index(axis)
    if kind == "transpose":
        first, second = (arguments(node)[name] % len(before) for name in ("dim0", "dim1"))
        return {first: second, second: first}.get(axis, axis)
    if kind == "stack":
        return axis + (arguments(node)["dim"] % len(after) <= axis)
    if kind in _DROPPING and len(after) < len(before) and (dims := arguments(node).get("dim")) is not None:
        dropped = [n % len(before) for n in ([dims] if isinstance(dims, int) else dims)]
        dropped = [n for n in dropped if kind != "squeeze" or same(before[n], 1)]
        return _GONE if axis in dropped or not after else axis - sum(n < axis for n in dropped)
    if kind in ("reshape", "view", "squeeze", "unsqueeze"):
        inner = math.prod(before[axis + 1 :])
        kept = (
            n
            for n, size in enumerate(after)
            if same(size, before[axis]) and same(math.prod(after[n + 1 :]), inner)
        )
        return next(kept, _GONE if same(before[axis], 1) else _LOST)
    if len(after) == len(before) or (len(after) > len(before) and kind in _COMBINING | {"expand"}):
        return axis + len(after) - len(before)
    matching = [n for n, size in enumerate(after) if same(size, before[axis])]
    return matching[0] if len(matching) == 1 else _LOST


def _ending(graph: Graph, node: fx.Node, axes: dict[fx.Node, int]) -> tuple[int | None, Ending]:
    sizes = shape(node)
    if not node.meta["val"].is_floating_point():
        return None, "integers"
    head, alone = _head(graph, node, axes)
    kind = kind_of(head)
    layer = _head(graph, head.all_input_nodes[0], axes)[0] if kind in _ACTIVATIONS else head
    spatial = kind_of(layer) == "convolution" or kind_of(layer).startswith("upsample")
    found, fixed = (
        axes.get(node, _LOST),
        [n for n, x in enumerate(sizes) if isinstance(x, int) and x > 1 and n],
    )
    axis = found if found >= 0 else fixed[0] if len(fixed) == 1 else len(sizes) - 1 if sizes else None
    if found == _GONE and len(sizes) > 2 and (spatial or len(fixed) != 1):
        axis = None  # a mask of one channel
    if axis is not None and any(same(sizes[axis], size) for size in _batch_sizes(graph)):
        axis = None  # as in the similarities of texts to pictures
    if alone and kind in _NORMS:
        return axis, "norm"
    if found == _LOST and node in axes and len(fixed) > 1:
        return axis, "reshaped"
    if kind in _SOFTMAX:
        return axis, _SOFTMAX[kind] if alone else "mixture" if _SOFTMAX[kind] == "softmax" else "layer"
    low, high = value_range(graph, node, lambda x: kind_of(x) in _WEIGHTED)
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return axis, "sigmoid" if alone and kind == "sigmoid" else "probability"
    if low >= 0 or high <= 0:
        return axis, "one_sign"
    is_layer = axis is not None and isinstance(sizes[axis], int) and len(sizes) > 1
    is_layer &= kind == "linear" or (layer is head and spatial and len(sizes) == 2)
    return axis, "layer" if is_layer else "other"


def _batch_sizes(graph: Graph) -> Iterator[Any]:
    placeholders = graph.module.graph.find_nodes(op="placeholder")
    for spec, node in zip(graph.inputs, placeholders, strict=True):
        if BATCH in spec.shape:
            yield shape(node)[spec.shape.index(BATCH)]


def _head(graph: Graph, output: fx.Node, computed: Container[fx.Node]) -> tuple[fx.Node, bool]:
    """The last operation that does more than rearrange, rescale, mask or add, and whether it alone makes the
    output. `computed` are the floats that come from a layer with weights.
    """
    node, alone = output, True
    while (kind := kind_of(node)) in _KEEPS_CLASSES | _COMBINING:
        variable = [arg for arg in node.all_input_nodes if graph.constant(arg) is None]
        if kind in _COMBINING:
            alone &= len(variable) == 1
            variable = [arg for arg in variable if arg in computed] or variable
        if not variable or (kind in ("mul", "div") and variable[1:]):
            break
        node = variable[0]
    return node, alone
