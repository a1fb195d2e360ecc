"""How the positions along an axis depend on each other.

Each operation has a `Formula`, which names the axes of its operands and its result as an einsum does. An axis
that keeps its name is computed position by position. One whose name is gone has been mixed or cut.

    linear(x[b, t, k]) -> y[b, t, new]          softmax(x[b, t, k], 1) -> y[b, new, k]

`prune_rows` reads formulas backwards, to find what one row needs. `skip_padding` reads them forwards, to
follow padded positions to the outputs. The cache asks whether an operation mixes the sequence at all.
"""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from nnexport.graph.graph import arguments, same, shape
from nnexport.graph.normalize import axis_order

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.baddbmm.default)
TO_THE_END = 2**62  # torch writes an open-ended slice with a bound above this
MASKED = -5000  # a mask hides a key if it lowers its score by this much

_NEW, _SUMMED = "new", "summed"

Labels = Sequence[Hashable]


class Formula(NamedTuple):
    """An operand that is not listed, such as a weight, is read whole."""

    operands: Sequence[Labels]
    result: Labels

    def destination(self, label: Hashable) -> int | None:
        """The result's axis that keeps this one's positions apart; None if they are mixed."""
        return self.result.index(label) if list(self.result).count(label) == 1 else None

    def sources(self, axis: int) -> dict[int, int]:
        """The axis that a result's axis comes from, in each operand that has it."""
        label = self.result[axis]
        return {n: labels.index(label) for n, labels in enumerate(self.operands) if label in labels}


def _axes(count: int) -> list[Hashable]:
    """Counted from the end, which is how operands broadcast."""
    return list(range(-count, 0))


def pointwise(ranks: Sequence[int], result: int) -> Formula:
    return Formula([_axes(count) for count in ranks], _axes(result))


def product(left: int, right: int) -> Formula:
    operands = [[*_axes(left)[:-1], _SUMMED], [*_axes(right)[:-2], _SUMMED, -1]]
    return Formula(operands, _axes(max(left, right)))


def permuted(order: Sequence[int]) -> Formula:
    return Formula([range(len(order))], order)


def along(axes: Collection[int], before: int, after: int, operands: int = 1) -> Formula:
    """An operation that mixes or cuts `axes`. As many new axes take their place as the ranks require."""
    worked = {axis % before for axis in axes}
    new = [_NEW] * ((after - before) // len(worked) + 1)
    result = [label for axis in range(before) for label in (new if axis in worked else [axis])]
    return Formula([range(before)] * operands, result)


def dependents(seeds: Iterable[Any], steps: Iterable[tuple[Iterable[Any], Iterable[Any]]]) -> set[Any]:
    """`seeds`, and every value that is made from them. Each step is what an operation reads and makes."""
    found = set(seeds)
    for reads, makes in steps:
        if not found.isdisjoint(reads):
            found.update(makes)
    return found


# The formulas of torch's operations. Those of ONNX are in `targets/cpu/padding_proof.py`.

_POINTWISE_WITHOUT_TAG = {
    *(aten._to_copy, aten.__and__, aten.__or__, aten.where, aten.masked_fill, aten.rsub, aten.square),
    *(aten.gelu, aten.silu, aten.mish, aten.relu6, aten.elu, aten.leaky_relu, aten.softplus),
    *(aten.hardswish, aten.hardsigmoid, aten.hardtanh),
}
_ALONG_DIM = {
    *(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.glu, aten.flip, aten.roll),
    *(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp),
    *(aten.mean, aten.sum, aten.amax, aten.amin, aten.linalg_vector_norm, aten.var, aten.std, aten.var_mean),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, aten.cat),
}


def formula(node: fx.Node) -> Formula | None:
    """None for an operation that is not known. A list of tensors counts as one operand."""
    if node.op != "call_function" or any(isinstance(arg, fx.Node) for arg in node.kwargs.values()):
        return None
    if node.target is operator.getitem or is_pointwise(node):
        return pointwise([rank(arg) for arg in node.args], rank(node))
    if getattr(node.target, "overloadpacket", None) in _ALONG_DIM or node.target is aten.squeeze.dim:
        return _along_dim(node)
    rule = _RULES.get(node.target)
    return rule(node) if rule else None


def is_pointwise(node: fx.Node) -> bool:
    family = getattr(node.target, "overloadpacket", None)
    return family in _POINTWISE_WITHOUT_TAG or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_whole_slice(named: dict[str, Any]) -> bool:
    to_the_end = named["end"] is None or (isinstance(named["end"], int) and named["end"] >= TO_THE_END)
    return to_the_end and not named["start"] and named["step"] == 1


def matching_axis(sizes: Sequence[Any], axis: int, reshaped: Sequence[Any]) -> int | None:
    """The axis of `reshaped` that is `axis` of `sizes`, neither merged with another nor split."""
    before = math.prod(sizes[:axis])
    for other, size in enumerate(reshaped):
        if same(size, sizes[axis]) and same(math.prod(reshaped[:other]), before):
            return other
    return None


def rank(arg: Any) -> int:
    """Of a tensor, or of the first of several; 0 for anything else."""
    if isinstance(arg, list | tuple):
        return rank(arg[0]) if arg else 0
    return rank(arg.meta["val"]) if isinstance(arg, fx.Node) else getattr(arg, "ndim", 0)


def _along_dim(node: fx.Node) -> Formula | None:
    named, before = arguments(node), rank(node.args[0])
    if not before or any(rank(piece) != before for piece in named.get("tensors", ())):
        return None  # `cat` also takes an empty vector
    if node.target is aten.slice.Tensor and is_whole_slice(named):
        return pointwise([before], before)
    dims = named.get("dim", named.get("dims"))
    return along([dims] if isinstance(dims, int) else dims or range(before), before, rank(node))


def _over_features(node: fx.Node) -> Formula:
    count = len(arguments(node).get("normalized_shape", [-1]))
    return along(range(-count, 0), rank(node.args[0]), rank(node))


def _padded(node: fx.Node) -> Formula:
    axes = [-1 - place // 2 for place, amount in enumerate(arguments(node)["pad"]) if amount != 0]
    return along(axes or [-1], rank(node), rank(node))


def _product(node: fx.Node) -> Formula | None:
    *addend, left, right = map(rank, node.args[: 3 if node.target is aten.baddbmm.default else 2])
    if min(left, right) < 2:
        return None
    operands, result = product(left, right)
    return Formula([*map(_axes, addend), *operands], result)


def _attention(node: fx.Node) -> Formula | None:
    """Only the queries' positions stay apart. A causal mask has to be square, so that it can be rebuilt."""
    named = arguments(node)
    if named["is_causal"] and (named["attn_mask"] or not same(shape(node)[-2], shape(named["key"])[-2])):
        return None
    result = [-2 if axis == -2 else _NEW for axis in _axes(rank(node))]
    return Formula([_axes(rank(node.args[0])), [], [], _axes(rank(named["attn_mask"]))], result)


def _new_axis(node: fx.Node) -> Formula:
    own, dim = range(rank(node) - 1), arguments(node)["dim"] % rank(node)
    return Formula([own], [*own[:dim], _NEW, *own[dim:]])


def _reshape(node: fx.Node) -> Formula:
    found = (matching_axis(shape(node), axis, shape(node.args[0])) for axis in range(rank(node)))
    return Formula([range(rank(node.args[0]))], [_NEW if axis is None else axis for axis in found])


_RULES: dict[Any, Callable[[fx.Node], Formula | None]] = {
    ATTENTION: _attention,
    aten.reshape.default: _reshape,
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys((aten.linear.default, aten.layer_norm.default, aten.rms_norm.default), _over_features),
    **dict.fromkeys((aten.pad.default, aten.constant_pad_nd.default), _padded),
    **dict.fromkeys((aten.transpose.int, aten.permute.default), lambda node: permuted(axis_order(node))),
    **dict.fromkeys((aten.unsqueeze.default, aten.stack.default), _new_axis),
}
