"""The work around int8 convolutions, for the cost model: conversions, and what lies between them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from nnexport.export.editing import source
from nnexport.precision import regions
from nnexport.precision.plan import Counts, Work

Size = Callable[[ir.Value], int]


@dataclass(eq=False)
class Junction:
    """Values that pools, sums and activations join, and the convolutions that write or read them.

    Which of these values are int8 depends on those convolutions alone.
    """

    values: set[ir.Value]
    nodes: list[ir.Node]  # in order, with the convolutions
    fused: set[ir.Node]  # activations that cost nothing, in either arithmetic
    convolutions: set[ir.Node]
    size: Size

    def work(self, convolutions: Collection[ir.Node]) -> Iterator[Work]:
        """If these of its convolutions compute in int8."""
        integer = dict(regions.integer_nodes(self.nodes, set(convolutions)))
        made = {value for node in integer for value, _ in regions.results_of(node)}
        rounded = {value for inputs in integer.values() for value in inputs} - made
        expanded = {
            y for y in made if y.is_graph_output() or any(_in_float(x, integer) for x in y.consumers())
        }
        borders = (rounded | expanded) & self.values
        yield "border", Counts(len(borders), values=sum(map(self.size, borders)))
        for node in self.nodes:
            if node.op_type != "Conv" and node not in self.fused:
                kernel = "int8 operation" if node in integer else "float operation"
                yield kernel, Counts(1, values=max(self.size(source(node)), self.size(node.outputs[0])))


def junctions(graph: ir.Graph, convolutions: Collection[ir.Node], size: Size) -> Iterator[Junction]:
    joined: dict[ir.Value, frozenset[ir.Value]] = {}
    touching: dict[ir.Node, set[ir.Value]] = {}
    integer = dict(regions.integer_nodes(graph, set(convolutions)))
    for node, inputs in integer.items():
        results = [value for value, _ in regions.results_of(node)]
        for values in (inputs, results) if node in convolutions else (inputs + results,):
            group = frozenset(values).union(*(joined.get(value, ()) for value in values))
            joined |= dict.fromkeys(group, group)
        touching[node] = {*inputs, *results}
        for value in results:
            touching.setdefault(value.producer() or node, {value})
    for group in dict.fromkeys(joined[value] for values in touching.values() for value in _by_name(values)):
        nodes = [node for node, values in touching.items() if not group.isdisjoint(values)]
        yield Junction(
            set(group), nodes, set(nodes) - integer.keys(), set(convolutions).intersection(nodes), size
        )


def _by_name(values: Collection[ir.Value]) -> list[ir.Value]:
    """A fixed order, so that times are added alike on every run."""
    return sorted(values, key=lambda value: str(value.name))


def _in_float(reader: ir.Node, integer: Collection[ir.Node]) -> bool:
    """The sigmoid of a SiLU is part of the product that follows it."""
    gates = reader.op_type == "Sigmoid" and any(x in integer for x in reader.outputs[0].consumers())
    return reader not in integer and not gates and reader.op_type not in ("Shape", "Size")
