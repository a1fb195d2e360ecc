"""The stretches of a convolutional network that can stay in int8 from one convolution to the next."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import array, attribute, operand, rank, source, subgraphs, worked_axes

Clip = tuple[float | None, float | None]

IN_FLOAT = "keep_float"  # marks a node of a layer that the user keeps in float

_STRETCH = "stretch"  # marks the nodes that one guard covers, with its number
_SIZES = ("Shape", "Size")

# These only move values about, so their result has their input's scale.
SELECTING = {"MaxPool", "Pad", "Resize", "Split", "Slice"}
UNARY = {"Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "LeakyRelu", "AveragePool", "ReduceMean"}
_PICKING = {
    "ReduceMax",
    "ReduceMin",
    "ReduceLogSumExp",
    "ArgMax",
    "ArgMin",
    "TopK",
    "MaxPool",
    "GlobalMaxPool",
}
_FLAT = 7.0  # beyond it, a sigmoid is within 0.001 of its limit, and SiLU within 0.007 of zero


class FusedResult(NamedTuple):
    """Where a node's work ends. A ReLU or clip that is its only user costs nothing: quantizing clips.

    Nor is any range spent where the activation that follows is flat, which is half of it before a SiLU.
    """

    value: ir.Value
    clip: Clip | None = None


def result_of(node: ir.Node) -> FusedResult:
    value = node.outputs[0]
    users = value.consumers()
    if node.op_type not in ("Conv", "Add") or value.is_graph_output():
        return FusedResult(value)
    if len(users) == 1 and (clip := clip_of(users[0])) is not None:
        return FusedResult(users[0].outputs[0], clip)
    return FusedResult(value, _flat_beyond(value))


def _flat_beyond(value: ir.Value) -> Clip | None:
    """The bounds outside which the activation that alone reads `value` no longer changes."""
    users = sorted(value.consumers(), key=lambda user: user.op_type)
    match [user.op_type for user in users]:
        case ["HardSwish"]:
            return -3.0, None
        case ["Sigmoid"]:
            return -_FLAT, _FLAT
        case ["Mul", "Sigmoid"] if silu_input(users[0]) is value:
            return -_FLAT, None
    return None


def results_of(node: ir.Node) -> list[FusedResult]:
    return [result_of(node), *map(FusedResult, node.outputs[1:])]


def silu_input(node: ir.Node) -> ir.Value | None:
    """`x`, if this is x * sigmoid(x), and nothing else reads that sigmoid."""
    for gate, x in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
        sigmoid = gate and gate.producer()
        if gate and sigmoid and sigmoid.op_type == "Sigmoid" and source(sigmoid) is x:
            return x if len(gate.uses()) == 1 and not gate.is_graph_output() else None
    return None


def clip_of(node: ir.Node) -> Clip | None:
    """The bounds of a ReLU or a clip, if they are constant and have zero between them."""
    if node.op_type != "Clip":
        return (0.0, None) if node.op_type == "Relu" else None
    bounds = [operand(node, n) for n in (1, 2)]
    if any(bound is not None and array(bound) is None for bound in bounds):
        return None
    low, high = (None if (known := array(bound)) is None else known.item() for bound in bounds)
    return (low, high) if (low or 0) <= 0 <= (high or 0) and (low, high) != (None, None) else None


def bounds_of(value: ir.Value) -> tuple[float, float]:
    """The range that the activation which makes this value enforces, or that the next one tells apart."""
    node = value.producer()
    if node is not None and node.op_type == "HardSigmoid":
        return 0, 1
    low, high = (node and (clip_of(node) or result_of(node).clip)) or (None, None)
    return -np.inf if low is None else low, np.inf if high is None else high


class Addend(NamedTuple):
    """A value that only a sum reads, behind which an activation flattens all that lies below `floor`."""

    others: tuple[str, ...]  # what is added to it
    floor: float


def flattened_addends(graph: ir.Graph, names: Collection[str]) -> dict[str, Addend]:
    """Among the values of these names. Such an addend needs no range below what the others can make up for:

        relu(a + b)   is   relu(max(a, -relu(b)) + b)

    A sum that feeds another hands its floor on.
    """
    found: dict[str, Addend] = {}
    for node in (node for node in reversed(graph) if node.op_type == "Add"):
        total, clip = result_of(node)
        later, floor = found.get(str(total.name), ((), None)) if clip is None else ((), clip[0])
        if floor is None or any(x.name not in names for x in (total, source(node), source(node, 1))):
            continue
        for own, other in ((source(node), source(node, 1)), (source(node, 1), source(node))):
            readers = [use for use in own.uses() if use.node.op_type not in _SIZES]
            if len(readers) == 1 and not own.is_graph_output():
                found[str(own.name)] = Addend((*later, str(other.name)), floor)
    return found


def before_a_maximum(graph: ir.Graph) -> set[str]:
    """The values that lead to a maximum over positions. One peak that clips there changes the answer."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node in found or _picks_a_position(node):
            found.update(node.predecessors() if node.op_type not in _SIZES else ())
    return {str(y.name) for node in found for y in node.outputs}


def _picks_a_position(node: ir.Node) -> bool:
    if node.op_type not in _PICKING or (shape := source(node).shape) is None or len(shape) < 3:
        return False
    if node.op_type.endswith("Pool"):
        return all(size == 1 for size in (node.outputs[0].shape or shape)[2:])
    axes = worked_axes(node) if node.op_type.startswith("Reduce") else [attribute(node, "axis", -1)]
    return any(axis % len(shape) > 1 or not isinstance(shape[axis], int) for axis in axes)


def integer_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that must be int8 for this node, not a convolution, to run in int8; empty if it cannot."""
    if IN_FLOAT in node.metadata_props:
        return []
    if (
        node.domain
        or (node.outputs[1:] and node.op_type != "Split")
        or node.outputs[0].dtype != ir.DataType.FLOAT
    ):
        return []
    if (x := silu_input(node)) is not None:
        return [x]
    if rows_of(source(node)) != rows_of(node.outputs[0]):  # a sample's range is tested by its row
        return []
    if node.op_type in ("Add", "Mul", "Concat"):
        inputs = [source(node, n) for n in range(len(node.inputs))]
        alike = len({(rank(x), rows_of(x)) for x in (*inputs, node.outputs[0])}) == 1
        return inputs if alike and all(array(x) is None for x in inputs) else []
    return [source(node)] if node.op_type in SELECTING | UNARY and _has_integer_form(node) else []


def _has_integer_form(node: ir.Node) -> bool:
    match node.op_type:
        case "Sigmoid":
            return not any(map(silu_input, node.outputs[0].consumers()))
        case "Clip":
            return clip_of(node) is not None
        case "Resize":
            return attribute(node, "mode", "nearest") == "nearest"
        case "Pad":
            fill = operand(node, 2)
            return fill is None or (array(fill) is not None and not np.any(array(fill)))
        case "MaxPool":
            return rank(source(node)) == 4
        case "AveragePool":
            return set(attribute(node, "dilations", [1])) == {1} and not attribute(node, "ceil_mode")
        case "ReduceMean":
            axes, dims = array(operand(node, 1)), rank(source(node)) or 0
            return axes is not None and dims > 2 and sorted(axes % dims) == list(range(2, dims))
    return True


def integer_nodes(
    graph: Iterable[ir.Node], convolutions: set[ir.Node]
) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """The nodes that run in int8 if `convolutions` do, in order, each with its int8 inputs.

    Another node joins when it reads something that was computed in int8, and its other inputs are
    quantized anyway.
    """
    computed: set[ir.Value] = set()
    quantized = {source(node) for node in convolutions}
    for node in list(graph):
        inputs = [source(node)] if node in convolutions else integer_inputs(node)
        if node.outputs[0] in computed:  # an activation that is fused into the node before it
            continue
        if node in convolutions or (computed.intersection(inputs) and all(x in quantized for x in inputs)):
            for values in (computed, quantized):
                values.update(value for value, _ in results_of(node))
            yield node, inputs


class Stretch(NamedTuple):
    """The integer nodes that work on the same rows, with all that lies between them."""

    nodes: list[ir.Node]
    rows: int | str | None  # the size of a convolution's first axis

    @property
    def inputs(self) -> list[ir.Value]:
        own = set(self.nodes)
        read = (x for node in self.nodes for x in node.inputs if x is not None and array(x) is None)
        return [x for x in dict.fromkeys(read) if x.producer() not in own]

    @property
    def results(self) -> dict[ir.Value, int | None]:
        """Each with its axis of rows, or None if that is unknown. Sizes, which have none, are left out."""
        made = (y for node in self.nodes for y in node.outputs if y.is_graph_output() or self.readers(y))
        found = {y: self._axis(y) for y in made}
        return {y: axis for y, axis in found.items() if axis is not None or y.dtype != ir.DataType.INT64}

    def readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """Those outside the stretch."""
        return [x for x in value.uses() if x.node not in self.nodes and x.node.op_type not in _SIZES]

    def _axis(self, value: ir.Value) -> int | None:
        if value.shape is None or value.dtype not in (ir.DataType.FLOAT, ir.DataType.INT64):
            return None
        axes = [n for n, size in enumerate(value.shape) if _named(size) == self.rows]
        return 0 if self.rows == 1 or 0 in axes else axes[0] if len(axes) == 1 else None


def rows_of(value: ir.Value) -> int | str | None:
    return _named(value.shape[0]) if value.shape else None


def _named(size: int | ir.SymbolicDim) -> int | str | None:
    return size if isinstance(size, int) else size.value


def mark_stretches(graph: ir.Graph, convolutions: set[ir.Node]) -> set[ir.Node]:
    """Mark the stretches in which a guard can tell each row's results apart. Returns their convolutions."""
    by_rows: dict[int | str | None, set[ir.Node]] = {}
    for node, _ in integer_nodes(graph, convolutions):
        ends = (value.producer() or node for value, _ in results_of(node))
        by_rows.setdefault(rows_of(node.outputs[0]), set()).update((node, *ends))
    covered: set[ir.Node] = set()
    for number, (rows, members) in enumerate(by_rows.items()):
        stretch = Stretch(_between(graph, members), rows)
        has_body = any(map(subgraphs, stretch.nodes))
        overlaps = any(n in covered or (n in convolutions and n not in members) for n in stretch.nodes)
        if rows is not None and not has_body and not overlaps and None not in stretch.results.values():
            covered.update(stretch.nodes)
            for node in stretch.nodes:
                node.metadata_props[_STRETCH] = str(number)
    return covered & convolutions


def stretches(graph: ir.Graph) -> list[Stretch]:
    """Those that `mark_stretches` has marked."""
    found: dict[str, list[ir.Node]] = {}
    for node in graph:
        if _STRETCH in node.metadata_props:
            found.setdefault(node.metadata_props[_STRETCH], []).append(node)
    firsts = [next(node for node in nodes if node.op_type.startswith("Conv")) for nodes in found.values()]
    return [Stretch(nodes, rows_of(x.outputs[0])) for nodes, x in zip(found.values(), firsts, strict=True)]


def _between(graph: ir.Graph, members: set[ir.Node]) -> list[ir.Node]:
    """`members`, and the nodes on any path from one of them to another."""
    after, before = set(members), set(members)
    for node in graph:
        after.update([node] if after.intersection(_makers(node)) else ())
    for node in reversed(graph):
        before.update(_makers(node) if node in before else ())
    return [node for node in graph if node in after and node in before]


def _makers(node: ir.Node) -> Iterable[ir.Node]:
    """The nodes whose results it reads, also inside its body."""
    bodies = subgraphs(node)
    readers = [node, *(inner for body in bodies for inner in ir.traversal.RecursiveGraphIterator(body))]
    return [maker for reader in readers for maker in reader.predecessors()]
