"""Fold BatchNorm into the convolution or linear layer in front of it."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from nnexport.graph.affine import BATCH_NORM, batch_norm_terms, outputs_first
from nnexport.graph.graph import Graph, arguments, layers_of, shape
from nnexport.graph.outcome import Applied, Outcome, Refused

aten = torch.ops.aten

_PER_BATCH = (aten._native_batch_norm_legit.no_stats, aten.native_batch_norm.default)
_LAYERS = (aten.convolution.default, aten.linear.default)


def fold_batchnorm(graph: Graph) -> Iterator[Outcome]:
    """conv(x, W, b) -> batch_norm   becomes   conv(x, s*W, s*(b - mean) + beta)

    with s = gamma / sqrt(var + eps) per output channel, computed in float64.
    """
    for norm in graph.nodes(BATCH_NORM, *_PER_BATCH):
        layer = norm.all_input_nodes[0]
        names = layers_of(layer, norm) if layer.target in _LAYERS else layers_of(norm)
        if reason := _obstacle(graph, layer, norm):
            yield Refused(names, reason)
            continue
        (result,) = norm.users
        with graph.editing(result, doing=[layer, norm]):
            weight, bias = _folded(graph, layer, norm)
            assert callable(layer.target)
            graph.replace(result, graph.call(layer.target, layer.args[0], weight, bias, *layer.args[3:]))
        yield Applied(names, "folded into the layer's weight and bias")


def _obstacle(graph: Graph, layer: fx.Node, norm: fx.Node) -> str | None:
    if norm.target is not BATCH_NORM:
        return "it normalizes by each batch's own statistics (track_running_stats=False or training=True)"
    if layer.target not in _LAYERS:
        return "it does not directly follow a convolution or a linear layer"
    if len(layer.users) > 1:
        return "the layer's output is also used without normalization"
    if layer.target is aten.linear.default and len(shape(layer)) != 2:
        return "it normalizes axis 1, while the linear layer's features are on the last axis"
    if any(user.target is not operator.getitem or user.args[1] for user in norm.users) or len(norm.users) > 1:
        return "its statistics are used elsewhere"
    parameters = [arg for arg in (*layer.args[1:3], *norm.args[1:5]) if arg is not None]
    if any(graph.constant(arg) is None for arg in parameters):
        return "a weight or a statistic is computed from the input"
    if not all(tensor.isfinite().all() for tensor in _folded(graph, layer, norm)):
        return "the folded weights would not be finite"
    return None


def _folded(graph: Graph, layer: fx.Node, norm: fx.Node) -> tuple[torch.Tensor, torch.Tensor]:
    named = arguments(layer)
    weight, bias = (graph.constant(named[key]) for key in ("weight", "bias"))
    assert weight is not None
    scale, mean, shift = batch_norm_terms(graph, norm)
    layout = named.get("transposed", False), named.get("groups", 1)
    rows = outputs_first(weight, *layout).double()
    scaled = outputs_first((rows.flatten(1) * scale[:, None]).reshape(rows.shape), *layout)
    bias = scale * ((0 if bias is None else bias.double()) - mean) + shift
    dtype = layer.meta["val"].dtype
    return scaled.to(dtype), bias.to(dtype)
