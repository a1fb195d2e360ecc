"""Pack the gates of a cell that is in no rolled loop into one matrix product."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, ancestors, layers_of, put_in_order, same_shape, shape
from nnexport.graph.outcome import Applied, Outcome
from nnexport.graph.rolling.packing import Packer
from nnexport.graph.rolling.sequences import concatenated, joined

aten = torch.ops.aten

_GATES = (aten.sigmoid.default, aten.tanh.default)
_PIECES = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)


def pack_gates(graph: Graph) -> Iterator[Outcome]:
    """sigmoid(W1 x + U1 h), tanh(W2 x + U2 h), ...   become slices of one product with [x, h].

    A cell is several gates that read the same two or more values.
    """
    packer, cells = Packer(graph), defaultdict(list)
    for gate in graph.nodes(*_GATES):
        layers = _layers_behind(packer, gate.all_input_nodes[0])
        values = frozenset(part for layer in layers for part in concatenated(layer.args[0]))
        if len(values) > 1:
            cells[values].append(layers)
    packed: dict[tuple, None] = {}
    for gates in cells.values():
        layers = [layer for layer in dict.fromkeys(layer for gate in gates for layer in gate) if layer.users]
        names = tuple(layers_of(*layers))
        if len(gates) > 1 and (_pack_sums(packer, layers) or _pack_siblings(packer, layers)):
            packed[names] = None
    if packed:
        put_in_order(graph)
    for names in packed:
        yield Applied(list(names), "the cell's gates are packed into one product")


def _layers_behind(packer: Packer, total: fx.Node) -> list[fx.Node]:
    """The linear layers whose results a gate adds up, a GRU's reset one included."""

    def passes(node: Any) -> bool:
        is_piece = node.target in _PIECES or any(x.target in _PIECES[1:] for x in node.all_input_nodes)
        is_reset = node.target is aten.mul.Tensor and any(x.target in _GATES for x in node.all_input_nodes)
        return node.target is aten.add.Tensor or is_piece or (is_reset and total in node.users)

    inner = ancestors([total], lambda node: not passes(node))
    found = [total, *(x for node in inner for x in node.all_input_nodes)]
    return list(filter(packer.has_weights, dict.fromkeys(found)))


def _pack_sums(packer: Packer, layers: Sequence[fx.Node]) -> bool:
    """One product for everything, if each gate adds up a product with each of the same values."""
    graph, sums = packer.graph, defaultdict(list)
    for layer in layers:
        total = layer
        while len(total.users) == 1 and _is_plain_sum(user := next(iter(total.users))):
            total = user
        sums[total].append(layer)
    values = list(dict.fromkeys(layer.all_input_nodes[0] for layer in layers))
    rows = [sorted(row, key=lambda layer: values.index(layer.all_input_nodes[0])) for row in sums.values()]
    if len(values) < 2 or any([layer.args[0] for layer in row] != values for row in rows):
        return False
    others = [_other_terms(total, row) for total, row in sums.items()]
    alike = all(same_shape(shape(x)[:-1], shape(values[0])[:-1]) for x in values)
    alike &= all(same_shape(shape(layer), shape(total)) for total, row in sums.items() for layer in row)
    if not alike or not all(
        graph.constant(x) is not None or not isinstance(x, fx.Node) for terms in others for x in terms
    ):
        return False
    with graph.appending(layers):
        packed, start = graph.call(aten.linear.default, joined(graph, values), *packer.weights(rows)), 0
        for total, terms in zip(sums, others, strict=True):
            stop = start + shape(total)[-1]
            result = graph.call(aten.slice.Tensor, packed, -1, start, stop) if len(sums) > 1 else packed
            for term in terms:
                result = graph.call(aten.add.Tensor, result, term)
            graph.replace(total, result)
            start = stop
    return True


def _is_plain_sum(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and not node.kwargs and node.args[0] is not node.args[1]


def _other_terms(total: Any, layers: Sequence[fx.Node]) -> list[Any]:
    if total in layers:
        return []
    if isinstance(total, fx.Node) and _is_plain_sum(total):
        return [term for x in total.args for term in _other_terms(x, layers)]
    return [total]


def _pack_siblings(packer: Packer, layers: Sequence[fx.Node]) -> bool:
    """One product for each value."""
    graph, by_input = packer.graph, defaultdict(list)
    for layer in layers:
        by_input[tuple(concatenated(layer.args[0]))].append(layer)
    groups = [group for group in by_input.values() if len(group) > 1]
    for group in groups:
        with graph.appending(group):
            packed = graph.call(aten.linear.default, group[0].args[0], *packer.weights([[x] for x in group]))
        packer.share_out(packed, group)
    return bool(groups)
