"""Helpers that read, rewrite and instrument an ONNX graph."""

import itertools
import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common

DOMAIN = "nnexport"  # of the nodes that each target lowers its own way
MOVING = {  # these only rearrange the values that they read
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Slice", "Split", "Concat"),
    *("Pad", "Expand", "DepthToSpace", "SpaceToDepth"),
}
WEIGHTED = ("Linear", "Conv", "ConvTranspose")  # nodes whose second input is a weight
RECURRENT = ("LSTM", "GRU", "RNN")  # these have two: for the input, then for the state
NORMS = ("LayerNormalization", "InstanceNormalization")  # a GroupNorm is exported as the second
FED, EXACT, SEEN = ".fed", ".exact", ".seen"  # see `instrumented`

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_HIDDEN = "nnexport.hidden"


def array(value: ir.Value | None) -> np.ndarray | None:
    """A constant's contents, else None. Never write to them: copies of the model share the memory."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def source(node: ir.Node, index: int = 0) -> ir.Value:
    """A required input."""
    value = node.inputs[index]
    assert value is not None, node
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def worked_axes(node: ir.Node) -> list[int]:
    """The axes of its input that a reduction, a norm or a CumSum runs along; empty if they are unknown."""
    if not (count := rank(source(node))):
        return []
    if node.op_type in ("InstanceNormalization", "GlobalAveragePool"):
        return list(range(2, count))
    if node.op_type == "LayerNormalization":
        return list(range(attribute(node, "axis", -1) % count, count))
    given = operand(node, 1)
    if (axes := np.zeros(0) if given is None else array(given)) is None:
        return []
    if not axes.size and not attribute(node, "noop_with_empty_axes"):
        return list(range(count))
    return sorted(int(axis) % count for axis in axes.ravel())


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches of an `If`, or the body of a loop."""
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]


def is_lookup(node: ir.Node) -> bool:
    """An embedding: rows gathered from a constant table."""
    if node.op_type != "Gather" or attribute(node, "axis", 0) != 0:
        return False
    return source(node).is_initializer() and rank(source(node)) == 2


class Editor:
    """Adds nodes in front of the one being lowered, and in its name."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.anchor: ir.Node | None = None
        self.shared: dict[
            object, ir.Value
        ] = {}  # values that several nodes read, by what they were made from
        nodes = ir.traversal.RecursiveGraphIterator(model.graph)
        self._names = {value.name for node in nodes for value in node.outputs}
        self._names.update(model.graph.initializers, (value.name for value in model.graph.inputs))
        self._numbers = itertools.count()
        self._constants: dict[object, tuple[ir.Value, np.ndarray]] = {}

    def each(self, *op_types: str, domain: str | None = None) -> Iterator[ir.Node]:
        """Visit nodes in order, subgraphs included; those added meanwhile are passed over."""
        for node in list(ir.traversal.RecursiveGraphIterator(self.model.graph)):
            wanted = (not op_types or node.op_type in op_types) and domain in (None, node.domain)
            if wanted and node.graph is not None:
                self.anchor = node
                yield node

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node; `com.microsoft.X` names a domain too. Arrays among the inputs become initializers."""
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Node:
        assert self.anchor is not None and self.anchor.graph is not None
        domain, _, op_type = op_type.rpartition(".")
        if domain:
            self.model.opset_imports[domain] = 1
        node = ir.node(
            op_type,
            [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs],
            {name: value for name, value in attributes.items() if value is not None},
            domain=domain,
            outputs=[ir.Value(name=self.fresh("t")) for _ in range(outputs)],
            name=self.fresh(f"{str(self.anchor.name).rpartition('/')[0]}/{op_type}."),
            metadata_props=dict(self.anchor.metadata_props),
        )
        self.anchor.graph.insert_before(self.anchor, node)
        return node

    @contextmanager
    def branch(self) -> Iterator[ir.Graph]:
        """Within this block, nodes go into a branch for an `If`. Give it its outputs."""
        outer, end = self.anchor, ir.node("Identity", [], name="/branch/end")
        graph = ir.Graph([], [], nodes=[end], name=self.fresh("branch"))
        self.anchor = end
        yield graph
        graph.remove(end)
        self.anchor = outer

    def constant(self, data: Any) -> ir.Value:
        """An initializer. The same memory, or the same few numbers, is stored once."""
        data = np.asarray(data)
        content = data.tobytes() if data.size <= 16 else (data.ctypes.data, data.strides)
        key = (content, data.shape, data.dtype)
        if key not in self._constants:
            self._constants[key] = (self.initializer(_tensor(data)), data)
        return self._constants[key][0]

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        layer = str(self.anchor.name).rpartition("/")[0] if self.anchor and tensor.size > 16 else ""
        value = ir.val(self.fresh(f"{layer}.c"), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new`, a node's fresh output, takes over the name, the type and the users of `old`."""
        new.name, old.name = old.name, self.fresh("t")
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def finish(self) -> None:
        """Remove what is no longer used."""
        remove_unused(self.model)
        if not any(node.domain == DOMAIN for node in self.model.graph):
            self.model.opset_imports.pop(DOMAIN, None)

    def fresh(self, stem: str) -> str:
        return next(name for n in self._numbers if (name := f"{stem}{n}") not in self._names)


def remove_unused(model: ir.Model) -> None:
    """The library's pass alone keeps whatever the branches of a removed `If` have read."""
    for node in reversed(model.graph):
        if not any(y.uses() or y.is_graph_output() for y in node.outputs):
            for inner in (x for body in subgraphs(node) for x in ir.traversal.RecursiveGraphIterator(body)):
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)
            model.graph.remove(node, safe=True)
    common.RemoveUnusedNodesPass()(model)


def _tensor(data: np.ndarray) -> ir.TensorProtocol:
    """A transposed view is laid out only while it is being written, so it costs no second copy."""
    if data.flags.c_contiguous:
        return ir.tensor(data)
    dtype, shape = ir.DataType.from_numpy(data.dtype), ir.Shape(data.shape)
    return ir.LazyTensor(lambda: ir.tensor(laid_out(data)), dtype, shape)


def laid_out(view: np.ndarray) -> np.ndarray:
    """A copy in row-major order. torch transposes several times as fast as NumPy."""
    with warnings.catch_warnings(action="ignore"):  # the view may be read-only, and it is only read
        return torch.from_numpy(view).clone(memory_format=torch.contiguous_format).numpy()


def instrumented(model: ir.Model, tensors: Collection[str], *, cut: bool) -> ir.Model:
    """A copy that also returns each of `tensors`, under its name with `SEEN` added.

    With `cut`, whatever read such a tensor reads a new input instead, its name with `FED` added. Fed with
    the reference's values, each stretch of the model then shows only the error that it adds itself. What
    turns the tensor back into float is an input too, with `EXACT`: a float layer asked for no rounding.
    """
    copy = model.clone()
    graph = copy.graph
    values = ir.convenience.create_value_mapping(graph)
    for name in tensors:
        value = values[name]
        if cut and value.producer() is not None and value.uses() and value.type is not None:
            fed = ir.Value(name=name + FED, type=value.type, shape=value.shape)
            graph.inputs.append(fed)
            real = [node.outputs[0] for node in value.consumers() if node.op_type == "DequantizeLinear"]
            if real and real[0].type is not None:
                graph.inputs.append(ir.Value(name=name + EXACT, type=real[0].type, shape=value.shape))
            for x in (value, *(y for y in real if real[0].type is not None)):
                for node, index in list(x.uses()):
                    node.replace_input_with(index, fed if x is value else graph.inputs[-1])
        seen = ir.Value(name=name + SEEN, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[seen], name=name + SEEN))
        graph.outputs.append(seen)
    return copy


def extracted(model: ir.Model, tensors: Collection[str], given: Collection[str] = ()) -> ir.Model:
    """A copy that computes only `tensors`, and returns them as `instrumented` does.

    It does not compute the `given` tensors, but takes them as inputs, under their names with `FED` added.
    """
    copy = instrumented(model, tensors, cut=False)
    for _ in model.graph.outputs:
        copy.graph.outputs.pop(0)
    values = ir.convenience.create_value_mapping(copy.graph)
    for name in given:
        copy.graph.inputs.append(ir.Value(name=name + FED, type=values[name].type, shape=values[name].shape))
        values[name].replace_all_uses_with(copy.graph.inputs[-1])
    remove_unused(copy)
    return copy


def clean_up(model: ir.Model) -> None:
    """onnxscript's optimizer, without its rule that drops the 1e-8 from `x / (norm + 1e-8)`."""
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if not node.domain and _is_nearly_neutral(node):
            node.domain = _HIDDEN
    onnxscript.optimizer.optimize(model)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.domain == _HIDDEN:
            node.domain = ""


def _is_nearly_neutral(node: ir.Node) -> bool:
    if (neutral := _NEUTRAL.get(node.op_type)) is None:
        return False
    constants = (ir.convenience.get_const_tensor(value) for value in node.inputs if value is not None)
    numbers = (tensor.numpy().item() for tensor in constants if tensor is not None and tensor.size == 1)
    return any(x != neutral and math.isclose(x, neutral, rel_tol=1e-4, abs_tol=1e-7) for x in numbers)
