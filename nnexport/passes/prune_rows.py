"""Never compute the rows that a later slice throws away."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from nnexport.graph import positions
from nnexport.graph.graph import Graph, arguments, layers_of, same, same_shape, shape, taps
from nnexport.graph.layers import Rows
from nnexport.graph.outcome import Applied, Outcome

aten = torch.ops.aten

_PICKS = (aten.slice.Tensor, aten.select.int)
_WORK = (aten.linear.default, positions.ATTENTION, *positions.PRODUCTS)


class _Span(NamedTuple):
    """The rows `start:stop`, of whichever axis holds them in a given value."""

    start: int
    stop: int | None

    @property
    def is_one_row(self) -> bool:
        return (self.stop or 0) == self.start + 1


class _Narrowing(NamedTuple):
    """How to compute only the wanted rows of one node."""

    axis: int
    reads: dict[int, int]  # the axis that holds the rows, by argument; the others are read whole
    sizes: list[Any] | None = None  # for a reshape: its new target


_Region = dict[fx.Node, _Narrowing]


def prune_rows(graph: Graph) -> Iterator[Outcome]:
    """mlp(attention(q, k, v))[:, 0]   becomes   mlp(attention(q[:, :1], k, v))[:, 0]

    The slice rises through every operation that treats rows separately, as long as all users of a value
    want the same rows. It moves only where that spares a matrix product.
    """
    while found := _next_region(graph):
        span, region = found
        names = layers_of(*(node for node in region if node.target in _WORK))
        _narrow(graph, region, span)
        rows = f"row {span.start}" if span.is_one_row else f"rows {span.start}:{span.stop or ''}"
        yield Applied(names, f"computed for {rows} alone, since nothing reads the others")


def _next_region(graph: Graph) -> tuple[_Span, _Region] | None:
    spans = dict.fromkeys(pick[1] for node in graph.nodes(*_PICKS) if (pick := _pick(node)))
    for span in spans:
        region = _plan(graph, span)
        if work := next((node for node in region if node.target in _WORK), None):
            linked = {work}
            while fresh := {x for x in region.keys() - linked if linked & {*x.all_input_nodes, *x.users}}:
                linked |= fresh
            return span, {node: region[node] for node in graph.nodes() if node in linked}
    return None


def _pick(node: fx.Node) -> tuple[int, _Span] | None:
    """The axis and the rows of a slice with constant bounds that keeps few of them."""
    if node.target not in _PICKS:
        return None
    named = arguments(node)
    if any(isinstance(value, fx.Node) for key, value in named.items() if key != "input"):
        return None
    if node.target is aten.select.int:
        start, stop = named["index"], named["index"] + 1 or None
    elif named["step"] == 1:
        start, stop = named["start"] or 0, named["end"]
        stop = None if stop is None or stop > positions.TO_THE_END else stop
    else:
        return None
    axis = named["dim"] % positions.rank(named["input"])
    size = shape(named["input"])[axis]
    if isinstance(size, int):
        few = 0 < len(range(size)[start:stop]) <= size / 2
    else:  # an input may be shorter than a longer span, but the exporter would write its length as a constant
        few = _Span(start, stop).is_one_row
    return (axis, _Span(start, stop)) if few else None


def _plan(graph: Graph, span: _Span) -> _Region:
    """Every node of which only `span` is read, and which can compute just that."""
    region: _Region = {}
    for node in reversed(list(graph.nodes())):
        wanted = {axis for user in node.users for axis in _wanted_axes(node, user, region, span)}
        if node not in region and len(wanted) == 1 and (axis := wanted.pop()) is not None:
            region |= _narrowings(node, axis, span)
    # One piece of a split can be narrow only if the split is.
    return {
        node: how
        for node, how in region.items()
        if node.target is not operator.getitem or node.args[0] in region
    }


def _wanted_axes(node: fx.Node, user: fx.Node, region: _Region, span: _Span) -> list[int | None]:
    """For each time that `user` reads `node`: the axis along which it needs only `span`, or None."""
    if user in region:
        return [
            region[user].reads.get(position)
            for position, arg in enumerate(user.args)
            if arg is node or (isinstance(arg, list | tuple) and node in arg)
        ]
    pick = _pick(user)
    return [pick[0] if pick and pick[1] == span else None]


def _reads(node: fx.Node, axis: int) -> dict[int, int] | None:
    """Where the rows along `axis` come from; None if the node mixes them. One row may be broadcast."""
    formula = positions.formula(node)
    if formula is None or not (sources := formula.sources(axis)):
        return None
    if not (positions.is_pointwise(node) or node.target in (positions.ATTENTION, *positions.PRODUCTS)):
        return sources
    return {n: own for n, own in sources.items() if not same(shape(node.args[n])[own], 1)}


def _narrowings(node: fx.Node, axis: int, span: _Span) -> _Region:
    reads = _reads(node, axis)
    if node.target is not aten.reshape.default:
        return {} if reads is None else {node: _Narrowing(axis, reads)}
    sizes, length = list(arguments(node)["shape"]), shape(node)[axis]
    sizes[axis] = len(range(length)[span.start : span.stop]) if isinstance(length, int) else 1
    return _unflattened(node, axis, sizes) if reads is None else {node: _Narrowing(axis, reads, sizes)}


def _unflattened(back: fx.Node, axis: int, sizes: list[Any]) -> _Region:
    """x.reshape(time * batch, K) -> linear -> reshape(time, batch, N), as in nn.MultiheadAttention.

    The rows are no slice of the flat values, so those are computed in the shape of the last.
    """
    linear = back.all_input_nodes[0]
    if linear.target is not aten.linear.default or not same(shape(linear)[-1], shape(back)[-1]):
        return {}
    flat = linear.all_input_nodes[0]
    if flat.target is not aten.reshape.default or any(taps(n) or len(n.users) > 1 for n in (flat, linear)):
        return {}
    features = shape(flat)[-1]
    own = positions.matching_axis((*shape(back)[:-1], features), axis, shape(flat.args[0]))
    sizes_come_later = any(isinstance(size, fx.Node) and size > flat for size in sizes)
    if own is None or axis == len(sizes) - 1 or not isinstance(features, int) or sizes_come_later:
        return {}
    return {
        back: _Narrowing(axis, {0: axis}, sizes),
        linear: _Narrowing(axis, {0: axis}),
        flat: _Narrowing(axis, {0: own}, [*sizes[:-1], features]),
    }


def _narrow(graph: Graph, region: _Region, span: _Span) -> None:
    """Build the narrow copy of each node, then hand the copies to the slices that ended the region."""
    picks = [(user, node) for node in region for user in node.users if user not in region]
    copies: dict[tuple[fx.Node, int], fx.Node] = {}

    def narrow(arg: Any, axis: int) -> Any:
        if isinstance(arg, list | tuple):
            return [narrow(item, axis) for item in arg]
        if (arg, axis) not in copies:
            copies[arg, axis] = graph.call(aten.slice.Tensor, arg, axis, *span)
        return copies[arg, axis]

    for node, how in region.items():
        with graph.editing(node):
            args = [narrow(arg, how.reads[i]) if i in how.reads else arg for i, arg in enumerate(node.args)]
            copy = copies[node, how.axis] = _narrow_copy(graph, node, how, args, span)
        _move_taps(node, copy, Rows(how.axis, *span))
    for pick, node in picks:
        axis = region[node].axis
        with graph.editing(pick):
            copy = copies[node, axis]
            new = graph.call(aten.select.int, copy, axis, 0) if pick.target is aten.select.int else copy
            graph.replace(pick, new)


def _narrow_copy(graph: Graph, node: fx.Node, how: _Narrowing, args: list[Any], span: _Span) -> fx.Node:
    assert callable(node.target)
    if how.sizes is not None:
        fake_sizes = tuple(size.meta["val"] if isinstance(size, fx.Node) else size for size in how.sizes)
        idle = same_shape(fake_sizes, shape(args[0]))
        return args[0] if idle else graph.call(node.target, args[0], how.sizes)
    if node.target is positions.ATTENTION and (named := arguments(node))["is_causal"]:
        mask = _causal_mask(graph, args[1], span)
        return graph.call(node.target, *args[:3], mask, scale=named["scale"], enable_gqa=named["enable_gqa"])
    return graph.call(node.target, *args, **node.kwargs)


def _causal_mask(graph: Graph, key: fx.Node, span: _Span) -> fx.Node | None:
    """`is_causal` would take the first remaining query for position 0. The last position sees every key."""
    if span == (-1, None):
        return None
    length = graph.size(key, positions.rank(key) - 2)
    keys = graph.call(aten.arange.default, length, device=key.meta["val"].device)
    queries = graph.call(aten.unsqueeze.default, graph.call(aten.slice.Tensor, keys, 0, *span), 1)
    return graph.call(aten.le.Tensor, keys, queries)


def _move_taps(old: fx.Node, new: fx.Node, rows: Rows) -> None:
    """A copy keeps all axes, so `rows` also addresses the tensor that the module saw."""
    new.meta["taps"] = taps(new) + [
        tap if tap.side == "absorbed" else dataclasses.replace(tap, rows=(*tap.rows, rows))
        for tap in old.meta.pop("taps", [])
    ]
