"""Pack the gates of one step into as few matrix products as possible."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nnexport.graph.graph import Graph, arguments, layers_of, shape
from nnexport.graph.normalize import same_shape
from nnexport.graph.outcome import Applied, Outcome
from nnexport.passes.pack_gates.cycles import Loop
from nnexport.passes.pack_gates.steps import ancestors, put_in_order

aten = torch.ops.aten

_GATES = (aten.sigmoid.default, aten.tanh.default)
ACTIVATIONS = (*_GATES, aten.relu.default)
_PIECES = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)


class Packer:
    """The steps of an unrolled loop share their weights, so they also share the packed ones."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._packed: dict[tuple, tuple[Tensor, Tensor]] = {}

    def has_weights(self, node: fx.Node) -> bool:
        if node.target is not aten.linear.default or len(shape(node.args[1])) != 2:
            return False
        return all(x is None or (isinstance(x, fx.Node) and x.op == "get_attr") for x in node.args[1:])

    def weights(self, rows: Sequence[Sequence[fx.Node]]) -> tuple[Tensor, Tensor]:
        """One weight and one bias. The layers of a row are summed, and the rows are stacked."""
        key = tuple(tuple(x and x.target for layer in row for x in layer.args[1:]) for row in rows)  # type: ignore[union-attr]
        if key not in self._packed:
            value: Any = self.graph.constant
            weight = torch.cat([torch.cat([value(layer.args[1]) for layer in row], 1) for row in rows])
            zeros = [weight.new_zeros(shape(row[0])[-1]) for row in rows]
            biases = [[value(layer.args[2]) for layer in row if layer.args[2]] for row in rows]
            self._packed[key] = (
                weight,
                torch.cat([sum(b, zero) for b, zero in zip(biases, zeros, strict=True)]),
            )
        return self._packed[key]

    def share_out(self, packed: fx.Node, results: Sequence[fx.Node]) -> None:
        """Replace each of `results` by its features of `packed`."""
        pieces, start = [], 0
        for result in results:
            stop = start + shape(result)[-1]
            with self.graph.editing(self.graph.module.graph.output_node(), doing=[result]):
                pieces.append(
                    self.graph.call(aten.slice.Tensor, packed, -1, start, stop) if results[1:] else packed
                )
            start = stop
        for result, piece in zip(results, pieces, strict=True):
            self.graph.replace(result, piece)


def pack_step(graph: Graph, loop: Loop) -> bool:
    """Prepare a scan: one product for each value, with the sequence's share split off so it can be hoisted.

    Returns whether anything changed.
    """
    packer, by_input = Packer(graph), defaultdict(list)
    for node in filter(packer.has_weights, loop.body):
        by_input[node.args[0]].append(node)
    for x, layers in by_input.items():
        parts = _concatenated(x) if x in loop.body else [x]
        is_read = [part in loop.reads for part in parts]
        splits = any(is_read) and not all(is_read)
        if (len(layers) == 1 and not splits) or not all(
            layer in step for step in loop.steps for layer in layers
        ):
            continue
        weight, bias = packer.weights([[layer] for layer in layers])
        blocks = weight.split([shape(part)[-1] for part in parts], 1)
        sides = [[n for n, flag in enumerate(is_read) if flag == side] for side in (True, False) if splits]
        matrices = [torch.cat([blocks[n] for n in side], 1) for side in sides]
        for step in loop.steps:
            results = [step[layer] for layer in layers]
            if not results[0].users:  # the first step may share its nodes with another loop's
                continue
            with graph.editing(graph.module.graph.output_node(), doing=results):
                if splits:
                    own = _concatenated(results[0].all_input_nodes[0])
                    read, rest = (_joined(graph, [own[n] for n in side]) for side in sides)
                    from_x = graph.call(aten.linear.default, read, matrices[0], bias)
                    packed = graph.call(
                        aten.add.Tensor, from_x, graph.call(aten.linear.default, rest, matrices[1], None)
                    )
                else:
                    packed = graph.call(aten.linear.default, results[0].args[0], weight, bias)
            packer.share_out(packed, results)
        return True
    return False


def _concatenated(x: Any) -> list[fx.Node]:
    is_cat = x.target is aten.cat.default and (arguments(x)["dim"] + 1) % len(shape(x)) == 0
    return list(x.args[0]) if is_cat else [x]


def _joined(graph: Graph, parts: Sequence[fx.Node]) -> fx.Node:
    return graph.call(aten.cat.default, list(parts), -1) if parts[1:] else parts[0]


def pack_cells(graph: Graph) -> Iterator[Outcome]:
    """sigmoid(W1 x + U1 h), tanh(W2 x + U2 h), ...   become slices of one product with [x, h].

    This is for a cell outside any rolled loop: several gates that read the same two or more values.
    """
    packer, cells = Packer(graph), defaultdict(list)
    for gate in graph.nodes(*_GATES):
        layers = _layers_behind(packer, gate.all_input_nodes[0])
        values = frozenset(part for layer in layers for part in _concatenated(layer.args[0]))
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
    with graph.editing(graph.module.graph.output_node(), doing=layers):
        packed, start = graph.call(aten.linear.default, _joined(graph, values), *packer.weights(rows)), 0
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
        by_input[tuple(_concatenated(layer.args[0]))].append(layer)
    groups = [group for group in by_input.values() if len(group) > 1]
    for group in groups:
        with graph.editing(graph.module.graph.output_node(), doing=group):
            packed = graph.call(aten.linear.default, group[0].args[0], *packer.weights([[x] for x in group]))
        packer.share_out(packed, group)
    return bool(groups)
