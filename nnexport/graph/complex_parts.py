"""The ONNX exporter can multiply complex tensors, such as spectra, but hardly rearrange them."""

import operator
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments

aten = torch.ops.aten

# These move, pick or add up elements, so they treat the real and the imaginary part alike.
_PARTWISE = (
    *(aten.unsqueeze, aten.squeeze, aten.expand, aten.repeat, aten.flip, aten.roll, aten.clone),
    *(aten.index, aten.index_select, aten.gather, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.slice_scatter, aten.select_scatter, aten.index_put, aten.zeros_like, aten.empty_like),
    *(aten.sum, aten.mean, aten.cumsum, aten.where, aten.masked_fill, aten.pad, aten.constant_pad_nd),
)


def split_complex(graph: Graph) -> None:
    """f(z)   becomes   complex(f(z.real), f(z.imag)), for each `f` of which that holds."""
    for node in graph.nodes():
        if getattr(node.target, "overloadpacket", None) not in _PARTWISE or not _is_partwise(node):
            continue
        with graph.editing(node):
            parts = [_on_part(graph, node, part) for part in (0, 1)]
            if isinstance(node.meta["val"], torch.Tensor):
                graph.replace(node, graph.call(aten.complex.default, *parts))
                continue
            for item in list(node.users):
                picked = [graph.call(operator.getitem, part, item.args[1]) for part in parts]
                graph.replace(item, graph.call(aten.complex.default, *picked))


def _is_complex(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_complex()


def _is_partwise(node: fx.Node) -> bool:
    """A number or a real tensor among the values would go into both parts, unless it is zero."""
    if not any(map(_is_complex, node.all_input_nodes)):
        return False
    named = arguments(node)
    values = (named.get(name) for name in ("input", "self", "other", "value", "values", "src"))
    return not named.get("dtype") and all(_is_complex(x) if isinstance(x, fx.Node) else not x for x in values)


def _on_part(graph: Graph, node: Any, part: int) -> fx.Node:
    def taken(x: fx.Node) -> fx.Node:
        if not _is_complex(x):
            return x
        return graph.call(aten.select.int, graph.call(aten.view_as_real.default, x), -1, part)

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), taken)
    return graph.call(node.target, *args, **kwargs)
