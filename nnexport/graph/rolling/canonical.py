"""The canonical form of taking a step from a sequence, and of collecting the steps again.

Afterwards a step is read by `select` with a positive axis and index, steps are collected by one `stack` or
`cat`, and whatever each step computes anew from the same values is one node.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, same, same_shape, same_type, shape
from nnexport.graph.positions import is_whole_slice
from nnexport.graph.rolling.sequences import MIN_STEPS, read, signature

aten = torch.ops.aten

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.unsafe_split.Tensor)
_COMPARISONS: dict[Any, Any] = {
    op.Scalar: op.Tensor for op in (aten.gt, aten.ge, aten.lt, aten.le, aten.eq, aten.ne)
}


def canonicalize(graph: Graph) -> None:
    for rule in (_simpler, _buffer_as_stack):
        _apply(graph, rule)
    merge_duplicates(graph)
    _slices_as_reads(graph)
    _counters_as_reads(graph)
    _apply(graph, _without_idle_axis)
    merge_duplicates(graph)


def _apply(graph: Graph, rule: Any) -> None:
    for node in graph.nodes():
        with graph.editing(node):
            if node.users and (new := rule(graph, node)):
                graph.replace(node, new)


def _simpler(graph: Graph, node: Any) -> fx.Node | None:
    if node.target is operator.getitem:
        return _piece(graph, node.args[0], node.args[1], node)
    if node.target is aten.select.int:
        return _selected(graph, node)
    if node.target is aten.slice.Tensor:
        return node.args[0] if is_whole_slice(arguments(node)) else None
    if node.target is aten.slice_scatter.default:
        return _written_slice(graph, arguments(node))
    if node.target is aten.copy.default:
        target, value = node.args[:2]
        return value if same_type(target, value) else None
    if node.target is aten.cat.default:
        return _flat_cat(graph, node)
    if node.target in (aten.matmul.default, aten.mm.default, aten.addmm.default) and not node.kwargs:
        *addend, x, matrix = node.args  # `normalize` leaves the first product of a constant state alone
        if (weight := graph.constant(matrix)) is not None and weight.ndim == 2:
            if addend and same_shape(shape(addend[0]), weight.shape[1:]):
                return graph.call(aten.linear.default, x, weight.t(), addend[0])
            product = graph.call(aten.linear.default, x, weight.t(), None)
            return graph.call(aten.add.Tensor, product, addend[0]) if addend else product
    return None


def _piece(graph: Graph, parts: Any, index: int, node: fx.Node) -> fx.Node | None:
    if parts.target is not aten.unbind.int and parts.target not in _SPLITS:
        return None
    x = parts.args[0]
    axis = arguments(parts)["dim"] % len(shape(x))
    if parts.target is aten.unbind.int:
        return graph.call(aten.select.int, x, axis, index)
    sizes = [piece.shape[axis] for piece in parts.meta["val"][: index + 1]]
    if not all(isinstance(size, int) for size in sizes):
        return None
    return graph.call(aten.slice.Tensor, x, axis, sum(sizes[:-1]), sum(sizes))


def _selected(graph: Graph, node: Any) -> fx.Node | None:
    """Also looks through writes to a buffer, to the value that was written."""
    x, axis, index = node.args
    axis %= len(shape(x))
    if not isinstance(index, int) or not isinstance(size := shape(x)[axis], int):
        return None
    while (write := _write(x)) and write[0] == axis:
        if write[1] == index % size:
            return x.args[1]
        x = x.args[0]
    return (
        None if (x, axis, index % size) == node.args else graph.call(aten.select.int, x, axis, index % size)
    )


def _write(node: Any) -> tuple[int, int] | None:
    """The axis and the index, if `node` is `buffer[..., index] = value`."""
    if node.target is not aten.select_scatter.default:
        return None
    _, value, axis, index = node.args
    size = shape(node)[axis]
    is_plain = isinstance(size, int) and isinstance(index, int)
    fits = value.meta["val"].dtype == node.meta["val"].dtype
    return (axis % len(shape(node)), index % size) if is_plain and fits else None


def _written_slice(graph: Graph, named: dict[str, Any]) -> fx.Node | None:
    if is_whole_slice(named):
        return named["src"] if same_type(named["input"], named["src"]) else None
    if not isinstance(named["start"], int) or not same(shape(named["src"])[named["dim"]], 1):
        return None
    value = graph.call(aten.squeeze.dim, named["src"], named["dim"])
    return graph.call(aten.select_scatter.default, named["input"], value, named["dim"], named["start"])


def _flat_cat(graph: Graph, node: fx.Node) -> fx.Node | None:
    """A result that grows by `cat` in each step becomes one `cat`."""
    named, rank = arguments(node), len(shape(node))
    axis, parts = named["dim"] % rank, []
    for part in named["tensors"]:
        if part.target is aten.cat.default and len(part.users) == 1 and arguments(part)["dim"] % rank == axis:
            parts += part.args[0]
        elif len(shape(part)) == rank and not same(shape(part)[axis], 0):
            parts.append(part)
    if (
        not parts
        or parts == list(named["tensors"])
        or not all(p.meta["val"].dtype == node.meta["val"].dtype for p in parts)
    ):
        return None
    return graph.call(aten.cat.default, parts, axis)


def _buffer_as_stack(graph: Graph, node: Any) -> fx.Node | None:
    write = _write(node)
    if not write or all(_write(user) and user.args[0] is node for user in node.users):
        return None
    axis, written, buffer = write[0], {}, node  # type: ignore[var-annotated]
    while (write := _write(buffer)) and write[0] == axis:
        written.setdefault(write[1], buffer.args[1])
        buffer = buffer.args[0]
    if len(written) < MIN_STEPS:
        return None
    steps = [written.get(t) or graph.call(aten.select.int, buffer, axis, t) for t in range(shape(node)[axis])]
    return graph.call(aten.stack.default, steps, axis)


def _slices_as_reads(graph: Graph) -> None:
    """x[:, t:t+1]   becomes   x[:, t].unsqueeze(1)"""
    found = defaultdict(list)
    for node in graph.nodes(aten.slice.Tensor):
        named = arguments(node)
        x, axis, start = named["input"], named["dim"] % len(shape(node)), named["start"] or 0
        if same(shape(node)[axis], 1) and isinstance(start, int) and start >= 0:
            found[x, axis].append((node, start))
    for (_, axis), slices in found.items():
        for node, start in slices if len(slices) > MIN_STEPS else ():
            with graph.editing(node):
                step = graph.call(aten.select.int, node.args[0], axis, start)
                graph.replace(node, graph.call(aten.unsqueeze.default, step, axis))


def _counters_as_reads(graph: Graph) -> None:
    """t < lengths   becomes   arange(time)[t] < lengths"""
    found = defaultdict(list)
    for node in graph.nodes(*_COMPARISONS):
        if isinstance(node.args[1], int):
            found[node.target, node.args[0]].append((node.args[1], node))
    for (target, _), tests in found.items():
        values = sorted(value for value, _ in tests)
        if len(values) >= MIN_STEPS and values == list(range(values[0], values[-1] + 1)):
            with graph.editing(tests[0][1]):
                counter = graph.call(aten.arange.start, values[0], values[-1] + 1)
            for value, node in tests:
                with graph.editing(node):
                    step = graph.call(aten.select.int, counter, 0, value - values[0])
                    graph.replace(node, graph.call(_COMPARISONS[target], node.args[0], step))


def _without_idle_axis(_graph: Graph, node: Any) -> fx.Node | None:
    """x.unsqueeze(1).squeeze(1)   becomes   x"""
    if node.target not in (aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default, aten.reshape.default):
        return None
    inner = node.args[0]
    is_idle = (
        inner.target is aten.unsqueeze.default and read(inner.args[0]) and same_type(node, inner.args[0])
    )
    return inner.args[0] if is_idle else None


def merge_duplicates(graph: Graph) -> None:
    """Common subexpression elimination, which also keeps one of each equal weight."""
    weights: dict[tuple, list[tuple[fx.Node, torch.Tensor]]] = defaultdict(list)
    for node in graph.module.graph.find_nodes(op="get_attr"):
        if (value := graph.constant(node)) is not None:
            others = weights[value.dtype, value.shape]
            if equal := next((other for other, tensor in others if torch.equal(tensor, value)), None):
                graph.replace(node, equal)
            else:
                others.append((node, value))
    seen: dict[tuple, fx.Node] = {}
    for node in graph.nodes():
        if node.users and (first := seen.setdefault(signature(node), node)) is not node:
            graph.replace(node, first)
