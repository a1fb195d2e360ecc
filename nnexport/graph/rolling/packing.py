"""Pack the gates of one step into as few matrix products as possible (Appleyard et al., 2016)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nnexport.graph.graph import Graph, shape
from nnexport.graph.rolling.detection import Loop
from nnexport.graph.rolling.sequences import concatenated, joined

aten = torch.ops.aten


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
            self._packed[key] = weight, torch.cat(list(map(sum, biases, zeros)))
        return self._packed[key]

    def share_out(self, packed: fx.Node, results: Sequence[fx.Node]) -> None:
        """Replace each of `results` by its features of `packed`."""
        pieces, start = [], 0
        for result in results:
            stop = start + shape(result)[-1]
            with self.graph.appending([result]):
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
        parts = concatenated(x) if x in loop.body else [x]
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
            with graph.appending(results):
                if splits:
                    own = concatenated(results[0].all_input_nodes[0])
                    read, rest = (joined(graph, [own[n] for n in side]) for side in sides)
                    from_x = graph.call(aten.linear.default, read, matrices[0], bias)
                    packed = graph.call(
                        aten.add.Tensor, from_x, graph.call(aten.linear.default, rest, matrices[1], None)
                    )
                else:
                    packed = graph.call(aten.linear.default, results[0].args[0], weight, bias)
            packer.share_out(packed, results)
        return True
    return False
