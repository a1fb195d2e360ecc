"""Small helpers for reading and rewriting an ONNX graph."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from nnexport.export.translations import DOMAIN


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


class Editor:
    """Adds nodes in front of the one being lowered, and in its name."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.anchor: ir.Node | None = None
        self._names = {value.name for node in model.graph for value in node.outputs}
        self._names.update(model.graph.initializers)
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

    def constant(self, data: Any) -> ir.Value:
        """An initializer. The same memory, or the same few numbers, is stored once."""
        data = np.asarray(data)
        content = data.tobytes() if data.size <= 16 else (data.ctypes.data, data.strides)
        key = (content, data.shape, data.dtype)
        if key not in self._constants:
            layer = str(self.anchor.name).rpartition("/")[0] if self.anchor and data.size > 16 else ""
            value = ir.val(self.fresh(f"{layer}.c"), const_value=_tensor(data))
            self.model.graph.register_initializer(value)
            self._constants[key] = (value, data)
        return self._constants[key][0]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new`, a node's fresh output, takes over the name, the type and the users of `old`."""
        new.name, old.name = old.name, self.fresh("t")
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def finish(self) -> None:
        """Remove what is no longer used."""
        common.RemoveUnusedNodesPass()(self.model)
        if not any(node.domain == DOMAIN for node in self.model.graph):
            self.model.opset_imports.pop(DOMAIN, None)

    def fresh(self, stem: str) -> str:
        return next(name for n in self._numbers if (name := f"{stem}{n}") not in self._names)


def _tensor(data: np.ndarray) -> ir.TensorProtocol:
    """A transposed view is laid out only while it is being written, so it costs no second copy."""
    if data.flags.c_contiguous:
        return ir.tensor(data)
    dtype, shape = ir.DataType.from_numpy(data.dtype), ir.Shape(data.shape)
    return ir.LazyTensor(lambda: ir.tensor(torch.tensor(data).contiguous().numpy()), dtype, shape)
