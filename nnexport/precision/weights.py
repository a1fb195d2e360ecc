"""The weights that could be quantized, each with the nodes that use it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import RECURRENT, WEIGHTED, array, attribute, is_lookup, operand, source
from nnexport.export.exporter import Exported
from nnexport.graph.layers import Call, lineage, matches
from nnexport.graph.outcome import Refused
from nnexport.precision.bounds import normalized_values, raw_values
from nnexport.precision.plan import Kernels

_UNEQUAL = 8  # by this factor, the weights of one input channel may be smaller than those of another


@dataclass(eq=False)
class Weight:
    """All users of one weight get the same precision, so that a shared or tied weight is stored once."""

    value: ir.Value
    nodes: list[ir.Node] = field(default_factory=list)  # linear layers, or convolutions
    lookups: list[ir.Node] = field(default_factory=list)
    owners: tuple[Call, ...] = ()
    recurrent: bool = False  # it is used in every step of a loop
    normalized: bool = False  # the size of its input does not depend on what the model is fed
    unfit: str | None = None  # why it can have no fixed range

    @property
    def name(self) -> str:
        return str(self.value.name)

    @property
    def array(self) -> np.ndarray:
        return _contents(self.value)

    @property
    def state_array(self) -> np.ndarray:
        """The second weight of an LSTM, GRU or RNN node."""
        return _contents(source(self.nodes[0], 2))

    @property
    def op(self) -> str:
        return self.nodes[0].op_type if self.nodes else "Gather"

    @property
    def groups(self) -> int:
        return attribute(self.nodes[0], "group", 1) if self.nodes else 1

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(call.name for call in self.owners))


def _contents(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def find_weights(
    exported: Exported, kernels: Kernels, *, calibrated: bool = True
) -> Iterator[Weight | Refused]:
    graph = exported.model.graph
    raw, normalized = raw_values(graph), normalized_values(graph)
    at_each_position = normalized_values(graph, each_position=True)
    for node in graph:  # a step reads what its loop is given
        if node.op_type == "Scan":
            body = node.attributes["body"].as_graph()
            raw |= raw_values(body, (y for x, y in zip(node.inputs, body.inputs, strict=True) if x in raw))
    for found in (*_outside_loops(exported), *_inside_loops(exported)):
        if isinstance(found, Refused):
            yield found
            continue
        inputs = [source(node) for node in found.nodes]
        found.normalized = (at_each_position if found.op == "Conv" else normalized).issuperset(inputs)
        reason = _obstacle(found, kernels)
        reason = reason or (_unsafe_on_raw_input(found, calibrated) if raw.intersection(inputs) else None)
        yield Refused(found.layers, reason) if reason else found


def _unsafe_on_raw_input(weight: Weight, calibrated: bool) -> str | None:
    """A linear layer can even out its columns by smoothing. A convolution's small ones would be lost."""
    if not calibrated:
        return "it reads the raw input, whose units are unknown without --data"
    if weight.op == "Conv":
        sizes = np.sqrt(np.square(weight.array).swapaxes(0, 1).reshape(weight.array.shape[1], -1).mean(1))
        if _UNEQUAL * sizes[sizes > 0].min(initial=np.inf) < sizes.max():
            return "it reads the raw input, and its weights show that the channels have very different units"
    return None


def kept_float(exported: Exported, owners: Sequence[Call], patterns: Sequence[str]) -> str | None:
    """A pattern keeps a module in float together with everything inside it, and whatever is fused with it."""
    names = set()
    for owner in owners:
        call: Call | None = owner
        while call is not None and call in exported.layers:
            names.update(lineage(call.name))
            call = exported.layers[call].parent
    matching = (pattern for pattern in patterns if any(matches(name, pattern) for name in names))
    return next((f"kept in float by --keep-float {pattern}" for pattern in matching), None)


def _outside_loops(exported: Exported) -> Iterator[Weight | Refused]:
    weights: dict[ir.Value, Weight] = {}
    for node in exported.model.graph:
        if node.op_type not in WEIGHTED and not is_lookup(node):
            continue
        value = source(node, 0 if node.op_type == "Gather" else 1)
        owners = exported.owners_of(node)
        if any(x is not None and array(x) is None for x in (value, operand(node, 2))):
            yield Refused([call.name for call in owners], "its weight or bias is computed from the input")
        elif value.dtype == ir.DataType.FLOAT:
            weight = weights.setdefault(value, Weight(value))
            (weight.lookups if node.op_type == "Gather" else weight.nodes).append(node)
            weight.owners += owners
    yield from weights.values()


def _inside_loops(exported: Exported) -> Iterator[Weight]:
    """Those of an LSTM, GRU or RNN node, and of a Scan's step."""
    weights: dict[ir.Value, Weight] = {}
    for outer in exported.model.graph:
        inner = outer.attributes["body"].as_graph() if outer.op_type == "Scan" else ()
        for node in [outer] if outer.op_type in RECURRENT else [n for n in inner if n.op_type == "Linear"]:
            values = [value for value in node.inputs[1:4] if value is not None]
            if all((known := array(value)) is not None and known.dtype == np.float32 for value in values):
                weight = weights.setdefault(values[0], Weight(values[0], recurrent=True))
                weight.nodes.append(node)
                weight.owners += exported.owners_of(outer)
    yield from weights.values()


def _obstacle(weight: Weight, kernels: Kernels) -> str | None:
    if any(user not in weight.nodes and user not in weight.lookups for user in weight.value.consumers()):
        return "other operations need its weight in float, so int8 would store it twice"
    if len({(node.op_type, attribute(node, "group")) for node in weight.nodes}) > 1:
        return "different kinds of layer share its weight"
    if not weight.array.size or not np.isfinite(weight.array).all():
        return "its weight is empty or not finite"
    if weight.recurrent and not kernels.recurrences:
        return "this target has no integer form of a recurrence"
    if weight.op in RECURRENT and len({source(node, 2) for node in weight.nodes}) > 1:
        return "recurrences that differ share its input weights"
    if weight.op in RECURRENT and not np.isfinite(weight.state_array).all():
        return "its weight is not finite"
    return None
