"""Loop fission: do for all steps at once whatever does not depend on the state.

f(x[0]), f(x[1]), ...   becomes   f(x)[0], f(x)[1], ...
stack(y[0], y[1], ...)  becomes   y
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, same, shape
from nnexport.graph.rolling.sequences import (
    MIN_STEPS,
    become_reads,
    joined,
    operands,
    read,
    sequence,
    signature,
    stride,
)

aten = torch.ops.aten

# Operations that only look at their operand's last axes.
_TRAILING = {aten.linear, aten.layer_norm, aten.rms_norm, aten.one_hot, aten._to_copy, aten.gelu}
_TRAILING |= {aten.zeros_like, aten.ones_like, aten.full_like, aten.hardswish}
# Operations that treat each row of their first operand by itself.
_BY_ROW = {aten.convolution, aten._native_batch_norm_legit_no_training, aten.group_norm}
_BY_ROW |= {aten.max_pool1d, aten.max_pool2d, aten.avg_pool1d, aten.avg_pool2d, aten.adaptive_avg_pool2d}
# Operations that work along the axes that their arguments name.
_ALONG = {aten.slice, aten.select, aten.squeeze, aten.unsqueeze, aten.transpose, aten.cat, aten.stack}
_ALONG |= {aten.softmax, aten.log_softmax, aten.sum, aten.mean, aten.amax}


def stateless_families(graph: Graph) -> Iterator[list[fx.Node]]:
    """Families whose operands are all either reads or the same in every step, earliest first."""
    groups = defaultdict(list)
    for node in graph.nodes():
        if node.target is not operator.getitem and any(map(read, node.all_input_nodes)):
            groups[signature(node, lambda x: r[:2] if (r := read(x)) else x)].append(node)
    for group in groups.values():
        family = sorted(group, key=lambda node: [r.step for r in map(read, operands(node)) if r])
        if len(family) >= MIN_STEPS and all(stride(column) is not None for column in columns(family)):
            yield family


def columns(family: Sequence[fx.Node]) -> list[tuple[fx.Node, ...]]:
    """For each operand, what it is in every step."""
    return list(zip(*map(operands, family), strict=True))


def can_hoist(family: Sequence[fx.Node]) -> bool:
    node, varies = family[0], [bool(stride(column)) for column in columns(family)]
    kind = getattr(node.target, "overloadpacket", None)
    if kind in (aten.cat, aten.stack):
        return all(varies)
    if kind in _ALONG:
        named = arguments(node)
        has_axes = named.get("dim", named.get("dim0")) not in (None, [])
        return has_axes and not any(varies[1:]) and bool(shape(operands(node)[0]) or kind is aten.unsqueeze)
    if kind in _BY_ROW:
        return not any(varies[1:]) and len(shape(operands(node)[0])) >= 2
    if kind in _TRAILING or node.target is aten.reshape.default:
        return not any(varies[1:])
    if kind is aten.embedding:
        return not varies[0]
    is_single = isinstance(node.meta["val"], torch.Tensor)
    return is_single and torch.Tag.pointwise in getattr(node.target, "tags", ()) and _keeps_type(node, varies)


def _keeps_type(node: fx.Node, varies: Sequence[bool]) -> bool:
    """A scalar has no say in the result's type, but a sequence of scalars has."""
    values = [x.meta["val"] for x, v in zip(operands(node), varies, strict=True) if v and not shape(x)]
    dtype = node.meta["val"].dtype
    return dtype == torch.bool or all(torch.promote_types(x.dtype, dtype) == dtype for x in values)


def hoist(graph: Graph, family: Sequence[fx.Node]) -> None:
    node: Any = family[0]
    kind = node.target.overloadpacket
    with graph.appending(family):
        wholes = [sequence(graph, c) if stride(c) else c[0] for c in columns(family)]
        if kind in _BY_ROW:
            return _hoist_by_row(graph, family, wholes[0])
        if kind not in (*_TRAILING, *_ALONG, aten.reshape, aten.embedding):  # pointwise: line up the ranks
            for place, column in enumerate(columns(family)):
                while stride(column) and len(shape(wholes[place])) <= len(shape(node)):
                    wholes[place] = graph.call(aten.unsqueeze.default, wholes[place], 1)
        remaining = iter(wholes)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: next(remaining))
        if kind in _ALONG:
            args, kwargs = _one_axis_later(node.target, args, kwargs)
        elif kind is aten.reshape:
            args = (args[0], [len(family), *args[1]])
        become_reads(graph, family, graph.call(node.target, *args, **kwargs))


def _one_axis_later(target: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    named = fx.operator_schemas.normalize_function(target, args, kwargs, normalize_to_only_use_kwargs=True)
    assert named is not None
    shifted = {
        key: fx.node.map_aggregate(value, lambda n: n + (n >= 0)) if key.startswith("dim") else value  # type: ignore[operator]
        for key, value in named.kwargs.items()
    }
    keywords = {key: shifted.pop(key) for key in ("dtype",) if key in shifted}
    return tuple(shifted.values()), keywords


def _hoist_by_row(graph: Graph, family: Sequence[fx.Node], x: Any) -> None:
    """Time joins the batch, as for a convolution of each frame of a video."""
    node: Any = family[0]
    rows = x.args[0] if x.target is aten.unflatten.int else graph.call(aten.flatten.using_ints, x, 0, 1)
    y = graph.call(node.target, rows, *node.args[1:], **node.kwargs)
    if isinstance(y.meta["val"], tuple):  # BatchNorm, whose other results are empty
        y, family = graph.call(operator.getitem, y, 0), [next(iter(member.users)) for member in family]
    become_reads(graph, family, graph.call(aten.unflatten.int, y, 0, [len(family), -1]))


def gather(graph: Graph) -> bool:
    """Replace each run of reads that a `stack` or a `cat` collects. Returns whether there was one."""
    changed = False
    for node in graph.nodes(aten.stack.default, aten.cat.default):
        named = arguments(node)
        runs, axis = _runs(named["tensors"]), named["dim"] % len(shape(node))
        if len(runs) < len(named["tensors"]):
            with graph.editing(node):
                parts = [_part(graph, run, axis, node.target is aten.stack.default) for run in runs]
                graph.replace(node, joined(graph, parts, axis))
            changed = True
    return changed


def _runs(items: Sequence[fx.Node]) -> list[Sequence[fx.Node]]:
    runs, start = [], 0
    while start < len(items):
        stop = start + MIN_STEPS
        while stop <= len(items) and stride(items[start:stop]):
            stop += 1
        stop = stop - 1 if stop > start + MIN_STEPS else start + 1
        runs.append(items[start:stop])
        start = stop
    return runs


def _part(graph: Graph, run: Sequence[fx.Node], axis: int, is_stack: bool) -> fx.Node:
    if len(run) == 1:
        return graph.call(aten.unsqueeze.default, run[0], axis) if is_stack else run[0]
    whole = sequence(graph, run, axis)
    if is_stack:
        return whole
    if same(shape(run[0])[axis], 1):
        return graph.call(aten.squeeze.dim, whole, axis + 1)
    return graph.call(aten.flatten.using_ints, whole, axis, axis + 1)
