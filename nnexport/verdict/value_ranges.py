"""The least and the greatest value that an output can take, whatever the layers before it give."""

import math
from collections.abc import Callable

import torch
from torch import fx

from nnexport.graph.graph import Graph, ancestors, arguments, kind_of, shape

Ends = tuple[float, float]

_ANY: Ends = (-math.inf, math.inf)
_POINTS = (-1e30, -1e3, -30, -3, -1.5, -1, -0.75, -1e-30, 0, 1e-30, 0.75, 1, 1.5, 3, 30, 1e3, 1e30)
# The results of these lie among their operands' values.
_AMONG = {"reshape", "view", "squeeze", "unsqueeze", "permute", "transpose", "select", "slice", "expand"}
_AMONG |= {"cat", "stack", "getitem", "_to_copy", "flip", "gather", "index", "where", "masked_fill"}
_AMONG |= {"constant_pad_nd", "mean", "amax", "amin", "max", "min"}
_AVERAGES = ("adaptive_avg_pool", "avg_pool", "max_pool", "upsample_nearest", "upsample_bilinear")
_FIXED: dict[str, Ends] = {
    "softmax": (0, 1),
    "_softmax": (0, 1),
    "argmax": (0, math.inf),
    "argmin": (0, math.inf),
}
_FIXED |= dict.fromkeys(("log_softmax", "_log_softmax"), (-math.inf, 0))


def value_range(graph: Graph, output: fx.Node, is_layer: Callable[[fx.Node], bool]) -> Ends:
    known: dict[fx.Node, Ends] = {}
    for node in ancestors([output], lambda x: is_layer(x) or x.op == "placeholder"):
        known[node] = _range(graph, node, lambda x: known.get(x, _ANY))
    return known.get(output, _ANY)


def _range(graph: Graph, node: fx.Node, of: Callable[[fx.Node], Ends]) -> Ends:
    kind, value = kind_of(node), node.meta.get("val")
    floats = [x for x in node.all_input_nodes if _holds_floats(x)]
    if (constant := graph.constant(node)) is not None and constant.numel() and not constant.is_complex():
        return float(constant.min()), float(constant.max())
    if kind in _FIXED or getattr(value, "dtype", None) == torch.bool:
        return _FIXED.get(kind, (0, 1))
    if kind in _AMONG or kind.startswith(_AVERAGES):
        ends = [x for operand in floats or node.all_input_nodes[:1] for x in of(operand)]
        ends += [
            x for x in node.args[2:] if kind in ("masked_fill", "constant_pad_nd") and isinstance(x, float)
        ]
        return (min(ends), max(ends)) if ends else _ANY
    if kind == "sum" and floats:
        sizes = shape(floats[0])
        terms = math.prod(sizes[n] for n in arguments(node).get("dim") or range(len(sizes)))
        low, high = of(floats[0])
        return (low * terms, high * terms) if isinstance(terms, int) else _ANY
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or kind in ("log_sigmoid",)
    has_one_result = isinstance(node.meta.get("val"), torch.Tensor)
    return _tried(node, of) if is_pointwise and has_one_result and len(node.all_input_nodes) <= 3 else _ANY


def _holds_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, tuple | list) or (isinstance(value, torch.Tensor) and value.is_floating_point())


def _tried(node: fx.Node, of: Callable[[fx.Node], Ends]) -> Ends:
    """An elementwise operation, on all combinations of its operands' ends and of some points between."""
    operands = node.all_input_nodes
    points = [torch.tensor([*of(x), *_POINTS], dtype=torch.float64).clamp(*of(x)) for x in operands]
    grids = dict(zip(operands, torch.meshgrid(points, indexing="ij"), strict=True))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), grids.__getitem__)
    try:
        results = node.target(*args, **kwargs)  # type: ignore[operator]
        results = results[~results.isnan()]
        return float(results.min()), float(results.max())
    except (RuntimeError, TypeError):  # it takes no floats
        return _ANY
