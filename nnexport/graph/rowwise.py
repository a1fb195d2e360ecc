"""Which operations compute each row of an axis from the same row of their inputs, and from no other."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import arguments, same, shape
from nnexport.graph.normalize import axis_order

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.baddbmm.default)
TO_THE_END = 2**62  # torch writes an open-ended slice with a bound above this

# An argument's position -> its axis that holds the rows. Arguments that are absent are read whole.
Reads = dict[int, int]

_POINTWISE_WITHOUT_TAG = {
    *(aten._to_copy, aten.__and__, aten.__or__, aten.where, aten.masked_fill, aten.rsub, aten.square),
    *(aten.gelu, aten.silu, aten.mish, aten.relu6, aten.elu, aten.leaky_relu, aten.softplus),
    *(aten.hardswish, aten.hardsigmoid, aten.hardtanh),
}


def reads(node: fx.Node, axis: int) -> Reads | None:
    """Where the rows along `axis` of this node's value come from; None if it mixes them, or is unknown."""
    if node.op != "call_function" or any(isinstance(arg, fx.Node) for arg in node.kwargs.values()):
        return None
    if node.target is operator.getitem:
        return {0: axis}
    if is_pointwise(node):
        return _broadcast(node, axis, range(len(node.args)))
    rule = _RULES.get(node.target)
    return rule(node, axis) if rule else None


def is_pointwise(node: fx.Node) -> bool:
    family = getattr(node.target, "overloadpacket", None)
    return family in _POINTWISE_WITHOUT_TAG or torch.Tag.pointwise in getattr(node.target, "tags", ())


def matching_axis(sizes: Sequence[Any], axis: int, reshaped: Sequence[Any]) -> int | None:
    """The axis of `reshaped` that is `axis` of `sizes`, neither merged with another nor split."""
    before = math.prod(sizes[:axis])
    for other, size in enumerate(reshaped):
        if same(size, sizes[axis]) and same(math.prod(reshaped[:other]), before):
            return other
    return None


def rank(node: Any) -> int:
    """Of its value; for a split, of each piece."""
    value = node.meta["val"]
    return (value[0] if isinstance(value, list | tuple) else value).ndim


def _broadcast(node: fx.Node, axis: int, positions: Sequence[int]) -> Reads:
    found = {}
    for position in positions:
        arg = node.args[position] if position < len(node.args) else None
        if isinstance(arg, fx.Node) and isinstance(arg.meta["val"], torch.Tensor):
            own = axis - rank(node) + rank(arg)
            if own >= 0 and not same(shape(arg)[own], 1):
                found[position] = own
    return found


def _linear(node: fx.Node, axis: int) -> Reads | None:
    return {0: axis} if axis < rank(node) - 1 else None


def _product(node: fx.Node, axis: int) -> Reads | None:
    *addend, left, right = range(3 if node.target is aten.baddbmm.default else 2)
    if min(rank(node.args[left]), rank(node.args[right])) < 2 or axis == rank(node) - 1:
        return None
    return _broadcast(node, axis, [*addend, left] if axis == rank(node) - 2 else [*addend, left, right])


def _attention(node: fx.Node, axis: int) -> Reads | None:
    """Query and mask. A causal mask is rebuilt from the keys' length, which must then be the queries'."""
    named = arguments(node)
    if axis != rank(node) - 2:
        return None
    if named["is_causal"] and (named["attn_mask"] or not same(shape(node)[-2], shape(named["key"])[-2])):
        return None
    return _broadcast(node, axis, (0, 3))


def _norm(node: fx.Node, axis: int) -> Reads | None:
    return {0: axis} if axis < rank(node) - len(arguments(node)["normalized_shape"]) else None


def _along_one_axis(node: fx.Node, axis: int) -> Reads | None:
    return {0: axis} if arguments(node)["dim"] % rank(node) != axis else None


def is_whole_slice(named: dict[str, Any]) -> bool:
    to_the_end = named["end"] is None or (isinstance(named["end"], int) and named["end"] >= TO_THE_END)
    return to_the_end and not named["start"] and named["step"] == 1


def _slice(node: fx.Node, axis: int) -> Reads | None:
    return {0: axis} if is_whole_slice(arguments(node)) else _along_one_axis(node, axis)


def _concatenation(node: fx.Node, axis: int) -> Reads | None:
    if any(rank(piece) != rank(node) for piece in arguments(node)["tensors"]):  # an empty vector is legal
        return None
    return _along_one_axis(node, axis)


def _reduction(node: fx.Node, axis: int) -> Reads | None:
    """Also what removes one axis by choosing along it."""
    dims, before = arguments(node)["dim"], rank(node.args[0])
    dims = [dims] if isinstance(dims, int) else dims or range(before)
    kept = [own for own in range(before) if own not in {dim % before for dim in dims}]
    if rank(node) < before:
        return {0: kept[axis]}
    return {0: axis} if axis in kept else None


def _new_axis(node: fx.Node, axis: int) -> Reads | None:
    dim = arguments(node)["dim"] % rank(node)
    return None if dim == axis else {0: axis - (dim < axis)}


def _permute(node: fx.Node, axis: int) -> Reads:
    return {0: axis_order(node)[axis]}


def _reshape(node: fx.Node, axis: int) -> Reads | None:
    own = matching_axis(shape(node), axis, shape(node.args[0]))
    return None if own is None else {0: own}


_RULES: dict[Any, Callable[[fx.Node, int], Reads | None]] = {
    aten.linear.default: _linear,
    ATTENTION: _attention,
    aten.slice.Tensor: _slice,
    aten.cat.default: _concatenation,
    aten.transpose.int: _permute,
    aten.permute.default: _permute,
    aten.reshape.default: _reshape,
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys((aten.layer_norm.default, aten.rms_norm.default), _norm),
    **dict.fromkeys((aten.unsqueeze.default, aten.stack.default), _new_axis),
    **dict.fromkeys(
        (
            *(aten.softmax.int, aten._softmax.default, aten.log_softmax.int, aten._log_softmax.default),
            *(aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.glu.default),
        ),
        _along_one_axis,
    ),
    **dict.fromkeys(
        (
            *(aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.linalg_vector_norm.default),
            *(aten.var.dim, aten.var.correction, aten.std.dim, aten.std.correction),
            *(aten.var_mean.dim, aten.var_mean.correction),
            *(aten.select.int, aten.unbind.int, aten.squeeze.dim),
        ),
        _reduction,
    ),
}
