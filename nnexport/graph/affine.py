"""A constant scale and shift of each channel, as both BatchNorm folding and linear merging read it."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, same_type, shape

aten = torch.ops.aten

# From the operand that varies (0 or 1), the other operand and `alpha` to a scale and a shift.
_Rule = Callable[[torch.Tensor, float], tuple[Any, Any]]
_ARITHMETIC: dict[Any, dict[int, _Rule]] = {
    aten.mul: {0: lambda c, _: (c, None), 1: lambda c, _: (c, None)},
    aten.div: {0: lambda c, _: (1 / c, None)},
    aten.add: {0: lambda c, alpha: (None, alpha * c), 1: lambda c, alpha: (alpha, c)},
    aten.sub: {0: lambda c, alpha: (None, -alpha * c), 1: lambda c, alpha: (-alpha, c)},
    aten.rsub: {0: lambda c, alpha: (-alpha, c), 1: lambda c, alpha: (None, -alpha * c)},
}
_NORM_AXES: dict[Any, int] = {
    aten.layer_norm.default: -1,
    aten.rms_norm.default: -1,
    aten.group_norm.default: 1,
    aten.instance_norm.default: 1,
}
BATCH_NORM = aten._native_batch_norm_legit_no_training.default


@dataclass(eq=False)
class Affine:
    """node = x * scale + shift, with float64 vectors along `axis`, or with single numbers if that is None."""

    node: fx.Node
    slot: int  # which argument is x
    axis: int | None
    scale: torch.Tensor | None
    shift: torch.Tensor | None

    def __post_init__(self) -> None:
        if self.scale is not None and (self.scale == 1).all():
            self.scale = None

    @property
    def x(self) -> fx.Node:
        x = self.node.args[self.slot]
        assert isinstance(x, fx.Node)
        return x

    def key(self) -> Hashable:
        return tuple(None if part is None else part.numpy().tobytes() for part in (self.scale, self.shift))

    def remainder(self, graph: Graph) -> fx.Node:
        """The value without the scale and the shift."""
        return self.x


class BatchNorm(Affine):
    """With running statistics, the whole of it is a scale and a shift. `node` picks its first result."""

    @property
    def x(self) -> fx.Node:
        return self.node.all_input_nodes[0].all_input_nodes[0]


class NormAffine(Affine):
    """The weight and bias that a norm applies after normalizing."""

    def remainder(self, graph: Graph) -> fx.Node:
        named = arguments(self.node)
        assert callable(self.node.target)
        with graph.editing(self.node):
            args = [None if name in ("weight", "bias") else value for name, value in named.items()]
            return graph.call(self.node.target, *args)


def read_affine(graph: Graph, node: fx.Node, varies: Callable[[Any], bool]) -> Affine | None:
    if node.target is aten.neg.default:
        return Affine(node, 0, None, _constant(graph, -1), None)
    if node.target in _NORM_AXES:
        return _norm(graph, node, varies)
    if node.target is operator.getitem and node.all_input_nodes[0].target is BATCH_NORM:
        return _batch_norm(graph, node, varies)
    slots = [slot for slot, arg in enumerate(node.args) if varies(arg)]
    if node.target is aten.addcmul.default:
        if slots not in ([1], [2]) or node.kwargs or (axes := _channel_axes(node, slots[0])) is None:
            return None
        factor, addend = _constant(graph, node.args[3 - slots[0]]), _constant(graph, node.args[0])
        return Affine(node, slots[0], min(axes, default=None), factor, addend)
    rules = _ARITHMETIC.get(getattr(node.target, "overloadpacket", None))
    if not rules or len(slots) != 1 or slots[0] not in rules or node.kwargs.get("rounding_mode"):
        return None
    axes, alpha = _channel_axes(node, slots[0]), (*node.args[2:], node.kwargs.get("alpha", 1))[0]
    if axes is None or not isinstance(alpha, int | float):
        return None
    parts = rules[slots[0]](_constant(graph, node.args[1 - slots[0]]), alpha)
    scale, shift = (None if part is None else _constant(graph, part) for part in parts)
    return Affine(node, slots[0], min(axes, default=None), scale, shift)


def _channel_axes(node: fx.Node, slot: int) -> set[int] | None:
    """The one axis, if any, along which the constants vary; None unless the result is shaped like x."""
    x: Any = node.args[slot]
    axes = {
        len(shape(node)) + axis
        for arg in node.all_input_nodes
        if arg is not x
        for axis, size in enumerate(shape(arg), -len(shape(arg)))
        if size != 1
    }
    return axes if len(axes) <= 1 and same_type(x, node) else None


def _norm(graph: Graph, node: fx.Node, varies: Callable[[Any], bool]) -> Affine | None:
    named = arguments(node)
    parts = [named["weight"], named.get("bias")]
    if parts == [None, None] or any(map(varies, parts)) or len(named.get("normalized_shape", [0])) != 1:
        return None
    scale, shift = (None if part is None else _constant(graph, part) for part in parts)
    return NormAffine(node, 0, _NORM_AXES[node.target] % len(shape(node)), scale, shift)


def _batch_norm(graph: Graph, node: fx.Node, varies: Callable[[Any], bool]) -> Affine | None:
    norm = node.all_input_nodes[0]
    if node.args[1] != 0 or len(norm.users) > 1 or any(map(varies, norm.args[1:])):
        return None
    scale, mean, bias = batch_norm_terms(graph, norm)
    return BatchNorm(node, 0, 1, scale, bias - mean * scale)


def batch_norm_terms(graph: Graph, norm: fx.Node) -> tuple[torch.Tensor, ...]:
    """The float64 `scale`, `mean` and `bias` of `scale * (x - mean) + bias`."""
    weight, bias, mean, variance, _, eps = norm.args[1:]
    scale = _constant(graph, weight or 1) / (_constant(graph, variance) + _constant(graph, eps)).sqrt()
    return scale, _constant(graph, mean), _constant(graph, bias or 0)


def outputs_first(weight: torch.Tensor, transposed: bool, groups: int) -> torch.Tensor:
    """A transposed convolution stores (input, output / groups, ...). This function is its own inverse."""
    if not transposed:
        return weight
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()


def _constant(graph: Graph, arg: Any) -> torch.Tensor:
    value = graph.constant(arg) if isinstance(arg, fx.Node) else arg
    return torch.as_tensor(value, dtype=torch.float64).flatten()
